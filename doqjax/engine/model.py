"""A problem, traced for states of one shape. This is what compiled code receives."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from doqjax.engine.black_box import black_box
from doqjax.engine.blocks import tiling
from doqjax.engine.program import Program, trace
from doqjax.problem import Problem
from doqjax.spaces import Box, Finite, Product, Reals
from doqjax.trees import Tree, as_arrays, describe, pytree, shapes, static, working_dtype


class Layout(NamedTuple):
    """The structure, shapes and types of a pytree, in a form that can be hashed."""

    structure: Any
    leaves: tuple[jax.ShapeDtypeStruct, ...]

    @staticmethod
    def of(tree: Tree, skip: int = 0) -> "Layout":
        leaves, structure = jax.tree.flatten(shapes(tree, skip))
        return Layout(structure, tuple(leaves))

    @property
    def tree(self) -> Tree:
        return self.structure.unflatten(self.leaves)

    @property
    def sizes(self) -> list[int]:
        """How many real numbers each leaf holds."""
        return [leaf.size * (2 if leaf.dtype.kind == "c" else 1) for leaf in self.leaves]

    def ravel(self, tree: Tree, xp: Any = jnp) -> Any:
        """One real vector for each tree; leading axes are kept. Solvers work on these."""
        parts = []
        for leaf, shape in zip(self.structure.flatten_up_to(tree), self.leaves, strict=True):
            flat = leaf.reshape(*leaf.shape[: max(0, leaf.ndim - shape.ndim)], shape.size)
            parts += [flat.real, flat.imag] if shape.dtype.kind == "c" else [flat.real]
        return xp.concatenate(parts, -1).astype(working_dtype())

    def unravel(self, vector: Any) -> Tree:
        leaves, start = [], 0
        for shape, size in zip(self.leaves, self.sizes, strict=True):
            flat, start = vector[..., start : start + size], start + size
            if shape.dtype.kind == "c":
                real, imaginary = flat[..., : shape.size], flat[..., shape.size :]
                flat = real + 1j * imaginary if isinstance(flat, np.ndarray) else lax.complex(real, imaginary)
            leaves.append(flat.reshape((*vector.shape[:-1], *shape.shape)))
        return self.structure.unflatten(leaves)


@pytree
class Trace:
    """A problem's functions. Each takes the problem's numbers first, so new numbers need no new trace."""

    features: Program
    score: Program
    project: Program
    sample: Program
    optimum: Program | None
    state: Layout = static()
    decision: Layout = static()
    optimum_returns: str | None = static()  # "decision", "value", or "either" for a scalar decision.
    log: bool = static()
    black_box: bool = static()
    smooth: bool = static()  # It has a gradient, and no operation that could make it jump.
    differentiable: bool = static()
    groups: tuple[int, ...] = static()  # A decision's numbers share a step size within a group.


@pytree
class Model:
    """The functions of one decision and one state. A score is the utility, or its logarithm if `log`."""

    trace: Trace
    numbers: list[Any]

    def features(self, g: Tree) -> Tree:
        return self.trace.features(self.numbers, g)

    def score(self, x: Tree, features: Tree) -> Array:
        return self.trace.score(self.numbers, x, features)

    def flat_score(self, z: Array, features: Tree) -> Array:
        return self.score(self.trace.decision.unravel(z), features)

    def project(self, z: Array) -> Array:
        """The feasible decision nearest to a flat one."""
        layout = self.trace.decision
        return layout.ravel(self.trace.project(self.numbers, layout.unravel(z)))

    def sample(self, key: Array) -> Array:
        """A random flat decision."""
        return self.trace.decision.ravel(self.trace.sample(self.numbers, jax.random.key_data(key)))

    def closed_form(self, g: Tree) -> Tree:
        assert self.trace.optimum
        return self.trace.optimum(self.numbers, g)

    def measure(self, function: Callable[[Tree, Tree], Any], name: str) -> Program:
        """Trace a user's further function of one decision and one state."""
        if not callable(function):
            raise ValueError(f"{name} must be a function of a decision and a state, got {function!r}")
        x, g = self.trace.decision.tree, self.trace.state.tree
        return trace(lambda x, g: _one_number(function(x, g), name), x, g)

    def utility(self, score: Any) -> Array:
        return jnp.exp(score) if self.trace.log else score

    @property
    def dimension(self) -> int:
        """The length of a flat decision."""
        return sum(self.trace.decision.sizes)

    @property
    def tile(self) -> int:
        """Decisions to score at once. A black box is spared the padding."""
        return 1 if self.trace.black_box else tiling().decisions

    @property
    def block(self) -> int:
        """States to score at once."""
        widest = max(8, self.trace.score.code.widest, *(leaf.size for leaf in self.trace.state.leaves))
        return 2 ** max(6, int(math.log2(tiling().values / (tiling().decisions * widest))))


def model_of(problem: Problem, state: Layout) -> Model:
    """Trace a problem for states of this layout, and check what its functions return."""
    numbers, structure = jax.tree.flatten(problem)
    # A built-in problem reads no globals, so its trace can be kept.
    tracer = _kept_trace if problem.definition.recipe else _trace
    return Model(tracer(structure, Layout.of(numbers), state, working_dtype()), numbers)


def _trace(structure: Any, numbers: Layout, state: Layout, dtype: Any) -> Trace:
    def traced(function: Callable[..., Tree], *args: Tree) -> Program:
        return trace(lambda values, *rest: function(structure.unflatten(values), *rest), numbers.tree, *args)

    blank = structure.unflatten(numbers.tree)
    definition, g = blank.definition, state.tree
    groups: list[int] = []

    def sample(problem: Problem, seed: Array) -> Tree:
        space = problem.space_for(g)
        x = space.sample(jax.random.wrap_key_data(seed, impl="threefry2x32"))
        groups[:] = _groups(space, x)
        return jax.tree.map(lambda leaf: leaf if jnp.iscomplexobj(leaf) else jnp.asarray(leaf, dtype), x)

    def score(problem: Problem, x: Tree, features: Tree) -> Array:
        if definition.black_box:
            return black_box(definition)(problem, x, features)
        return _one_number(problem.bind(definition.utility)(x, features), "it")

    def closed_form(problem: Problem, g: Tree) -> Tree:
        return as_arrays(problem.bind(definition.optimum)(g), lambda leaf: jnp.asarray(leaf) * 1.0)

    sampler = traced(sample, jax.ShapeDtypeStruct((2,), np.uint32))
    x = shapes(sampler.code.output)
    try:
        features = traced(Problem.features, g)
        scorer = traced(score, x, features.code.output)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise ValueError(
            "JAX cannot trace the utility: write it with jax.numpy and jnp.where, or pass black_box=True"
        ) from error
    except (TypeError, ValueError, IndexError) as error:
        raise ValueError(
            f"the utility fails on one decision of shape {describe(x)} and one state of shape {describe(g)} "
            f"(samples go on axis 0): {error}"
        ) from error

    optimum = traced(closed_form, g) if definition.optimum else None
    returns = None
    if optimum:
        readings = {describe(x): "decision", "()": "either" if describe(x) in ("()", "(1,)") else "value"}
        if not (returns := readings.get(describe(optimum.code.output))):
            raise ValueError(
                f"optimum must return a decision of shape {describe(x)} or its utility, "
                f"and returned shape {describe(optimum.code.output)}"
            )
    project = traced(lambda problem, x: problem.space_for(g).project(x), x)
    differentiable = scorer.code.differentiable and not isinstance(blank.fixed_space, Finite)
    jumps = scorer.reach(numbers.tree, x, features.code.output, source=1).jumps or project.code.rounds
    return Trace(
        features, scorer, project, sampler, optimum, state, Layout.of(x), returns, definition.log,
        definition.black_box, differentiable and not jumps, differentiable, tuple(groups),
    )  # fmt: skip


_kept_trace = functools.lru_cache(256)(_trace)


def _one_number(value: Any, name: str) -> Array:
    value = jnp.asarray(value)
    if value.size != 1:
        raise ValueError(f"{name} must return one number, and returned shape {value.shape}")
    if jnp.iscomplexobj(value):
        raise ValueError(f"{name} returned a complex number; if it takes power gains, pass abs(h) ** 2")
    return value.reshape(()).astype(float)


def _groups(space: Any, x: Tree, first: int = 0) -> list[int]:
    """Entries that are projected separately may each have their own step size; the others must share one."""
    if isinstance(space, Product):
        groups: list[int] = []
        for name in sorted(space.parts):
            groups += _groups(space.parts[name], x[name], first + len(groups))
        return groups
    size = sum(Layout.of(x).sizes)
    return list(range(first, first + size)) if isinstance(space, Box | Reals) else [first] * size


@jax.jit
def feasible(model: Model, decisions: Array) -> Array:
    """Project flat decisions, in rows."""
    return jax.vmap(model.project)(decisions)
