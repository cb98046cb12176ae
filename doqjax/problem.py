"""What is being decided: a utility, and the decisions that are allowed."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from doqjax.checks import USE_FLOAT64
from doqjax.spaces import Finite, Space, as_space, fit_decisions, stacked
from doqjax.trees import Tree, as_arrays, as_numbers, is_concrete, pytree, replace, static, working_dtype

Function = Callable[..., Any]


@dataclasses.dataclass(frozen=True, eq=False)
class Definition:
    """The part of a problem that is not numbers."""

    utility: Function
    space: Function | None
    optimum: Function | None
    features: Function | None
    check: Function | None
    check_params: Function | None
    log: bool
    black_box: bool
    state_shape: tuple[int, ...] | None
    optimum_is: str | None
    labels: tuple[tuple[str, Any], ...]
    settings: tuple[tuple[str, Any], ...]
    # A built-in problem's name and dimensions. They identify it, in a saved file and in JAX's caches.
    recipe: tuple[str, tuple[tuple[str, Any], ...]] | None = None

    def _identity(self) -> Any:
        return (self.recipe, self.optimum is None) if self.recipe else tuple(vars(self).values())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Definition) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())


@pytree
class Problem:
    """A utility u(x; g) to maximise over a space of decisions.

    Each function below receives, by keyword, the parameters that its signature names.

    Args:
        utility: `utility(x, g, **params)`, a JAX function of one decision and one state that returns a
            real number.
        space: A space, a dict of spaces, or a function of parameters that returns one. That function may
            also name `g`, the shape and type of a state, which is None until states are seen.
        params: Numbers and arrays that may change without compiling again, and can be differentiated.
        optimum: `optimum(g, **params)`, a closed form of the best decision or of its utility U(g).
            Without it both are found numerically.
        optimum_is: "decision" or "value", for an `optimum` whose one number could be either.
        features: `features(g, **params)`, computed once per state. `utility` receives it in place of g.
        check: `check(states)`, of many states on axis 0, returns a dict from a complaint to a mask of the
            states or entries that deserve it.
        check_params: `check_params(**params)` raises ValueError for parameters that make no sense.
        log: Whether `utility` returns ln u, which keeps utilities apart that would underflow.
        black_box: Whether `utility` is plain NumPy or Python code, which JAX cannot trace.
        state_shape: The shape of one state, where there is only one that fits.
        labels: Names for the plots' axes, under "state" and "decision": one name, or a tuple with one for each entry.

    Example:
        >>> def rate(power, gain, noise):
        ...     return jnp.log1p(power * gain / noise).sum()
        >>> mine = doq.Problem(rate, doq.spaces.Budget(2, total=5.0), params={"noise": 1.0})
        >>> mine.replace(noise=0.5)
        Problem(rate, noise=0.5)
    """

    definition: Definition = static()
    params: dict[str, Any]
    fixed_space: Space | None

    def __init__(
        self,
        utility: Function,
        space: Any,
        *,
        params: dict[str, Any] | None = None,
        optimum: Function | None = None,
        optimum_is: str | None = None,
        features: Function | None = None,
        check: Function | None = None,
        check_params: Function | None = None,
        log: bool = False,
        black_box: bool = False,
        state_shape: tuple[int, ...] | None = None,
        labels: dict[str, str | tuple[str, ...]] | None = None,
    ) -> None:
        if not callable(utility):
            raise ValueError(f"utility must be a function of a decision and a state, got {utility!r}")
        if optimum_is not in (None, "decision", "value"):
            raise ValueError(f'optimum_is must be "decision" or "value", got {optimum_is!r}')
        if (labels or {}).keys() - {"state", "decision"}:
            raise ValueError(f'labels name the "state" and the "decision", got {labels!r}')
        named = tuple((key, name if isinstance(name, str) else tuple(name)) for key, name in (labels or {}).items())
        builder = space if callable(space) and not hasattr(space, "project") else None
        shape = None if state_shape is None else tuple(state_shape)
        definition = Definition(
            utility,
            builder,
            optimum,
            features,
            check,
            check_params,
            log,
            black_box,
            shape,
            optimum_is,
            named,
            settings=(),
        )
        vars(self).update(definition=definition, fixed_space=None if builder else as_space(space))
        functions = [f for f in (utility, builder, optimum, features, check, check_params) if f]
        taken = {name for function in functions for name in _taken(function, params or {})}
        if unused := [name for name in params or {} if name not in taken]:
            raise ValueError(f"neither the utility nor any other function takes the parameters {unused}")
        vars(self).update(vars(self._with(dict(params or {}))))

    def _with(self, params: dict[str, Any]) -> "Problem":
        settings = {k: v for k, v in params.items() if _is_setting(v)}
        problem = replace(
            self,
            definition=dataclasses.replace(self.definition, settings=tuple(sorted(settings.items()))),
            params={k: as_arrays(v, _as_parameter) for k, v in params.items() if k not in settings},
        )
        if self.definition.check_params:
            problem.bind(self.definition.check_params)()
        return problem

    def replace(self, **params: Any) -> "Problem":
        """The same problem with other values of its parameters."""
        known = self.params | dict(self.definition.settings)
        if unknown := params.keys() - known.keys():
            raise ValueError(f"unknown parameters {sorted(unknown)}; this problem has {sorted(known)}")
        return self._with(known | params)

    def restrict(self, decisions: Tree) -> "Problem":
        """The same utility over a finite set of decisions, stacked on axis 0."""
        definition = dataclasses.replace(self.definition, optimum=None)
        return replace(self, definition=definition, fixed_space=Finite(fit_decisions(self.space, stacked(decisions))))

    @property
    def space(self) -> Space:
        """The feasible decisions."""
        return self.space_for(None)

    @property
    def labels(self) -> dict[str, str | tuple[str, ...]]:
        """Names for the plots' axes."""
        return dict(self.definition.labels)

    @property
    def members(self) -> Tree | None:
        """The decisions of a finite space, or None."""
        return self.space.decisions if isinstance(self.space, Finite) else None

    def space_for(self, g: Tree) -> Space:
        """The feasible decisions for states of this shape and type."""
        if self.fixed_space is not None:
            return self.fixed_space
        assert self.definition.space
        extra = {"g": g} if "g" in inspect.signature(self.definition.space).parameters else {}
        return as_space(self.bind(self.definition.space)(**extra))

    def bind(self, function: Function) -> Function:
        """One of the problem's functions, with the parameters that it names filled in."""
        params = self.params | dict(self.definition.settings)
        return functools.partial(function, **_taken(function, params))

    def features(self, g: Tree) -> Tree:
        """What the utility needs to know of one state."""
        return self.bind(self.definition.features)(g) if self.definition.features else g

    def utility(self, x: Tree, g: Tree, **params: Any) -> Array:
        """u(x; g) for one decision and one state, optionally with other parameters."""
        problem = self.replace(**params) if params else self
        value = problem.bind(self.definition.utility)(x, problem.features(g))
        return jnp.exp(value) if self.definition.log else value

    def __repr__(self) -> str:
        name, dimensions = self.definition.recipe or (getattr(self.definition.utility, "__name__", "u"), ())
        shown = [*dimensions, *((k, v) for k, v in self.params.items() if getattr(v, "shape", None) == ())]
        return f"Problem({name}{''.join(f', {key}={value}' for key, value in shown)})"


def _taken(function: Function, params: dict[str, Any]) -> dict[str, Any]:
    """The parameters that a function's signature takes."""
    if not params:
        return {}
    named = inspect.signature(function).parameters
    everything = any(parameter.kind is parameter.VAR_KEYWORD for parameter in named.values())
    return {name: value for name, value in params.items() if everything or name in named}


def _is_setting(value: Any) -> bool:
    return isinstance(value, str | bool) or (callable(value) and jax.tree_util.all_leaves([value]))


def _as_parameter(value: Any) -> Any:
    # Integer arrays may be indices. A bare 2 stands for 2.0, so that it compiles and differentiates alike.
    whole = getattr(value, "ndim", 0) and value.dtype.kind in "iub"
    with np.errstate(over="ignore"):
        converted = value.astype(working_dtype(value.dtype)) if whole else as_numbers(value)
    if is_concrete(value, converted) and np.size(value):
        largest, kept = (abs(np.asarray(each).astype(complex)).max() for each in (value, converted))
        if 0 < largest < np.inf and not abs(kept / largest - 1) < 1e-3:
            raise ValueError(f"{converted.dtype} cannot hold a parameter of size {largest:g}: {USE_FLOAT64}")
    return converted
