"""A problem, traced for states of one shape. This is the utility as compiled code receives it."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from doqjax.checks import USE_FLOAT64
from doqjax.engine import products, scalars
from doqjax.engine.black_box import black_box
from doqjax.engine.factors import Factors, factorise
from doqjax.engine.hardware import PLAIN, compiled, hardware
from doqjax.engine.layout import Layout
from doqjax.engine.program import Program, trace
from doqjax.engine.scoring import Cells, Pairs, Rows, per_row, per_state_fenced
from doqjax.problem import Problem
from doqjax.spaces import Box, Finite, Integers, Product, Reals
from doqjax.trees import Tree, as_arrays, describe, is_concrete, pytree, replace, shapes, static, working_dtype

Flat = Float[Array, " dim"]
"""One decision as a vector of real numbers."""


class Traits(NamedTuple):
    """What the utility's equations say about it as a function of the decision."""

    log: bool  # A score is the utility's logarithm, and otherwise the utility.
    black_box: bool
    differentiable: bool
    smooth: bool  # It has a gradient, and neither it nor the space has an operation that could make it jump.
    kinked: bool  # Its gradient could jump.
    groups: tuple[int, ...]  # A decision's numbers share a step size within a group.


@pytree
class Model:
    """The problem's functions. Each program takes the problem's numbers first, so new numbers need no new trace."""

    numbers: list[Any]
    programs: dict[str, Program]
    factors: Factors | None
    state: Layout = static()
    decision: Layout = static()
    optimum_is: str | None = static()  # "decision", "value", or "either" until the states show which.
    traits: Traits = static()

    def features(self, g: Tree) -> Tree:
        return self.programs["features"](self.numbers, g)

    def plain_score(self, x: Tree, features: Tree) -> Array:
        """The score as the user wrote it, for derivatives by anything."""
        return self.programs["score"](self.numbers, x, features)

    def score(self, z: Flat, features: Tree) -> Array:
        return self.plain_score(self.decision.unravel(z), features)

    def prepared(self, block: Tree) -> Tree:
        """What `pairs` needs to know of a block of states."""
        if not self.factors:
            return per_state_fenced(self.features, block)
        return per_row(lambda g: self.factors.of_state(self.numbers, self.features(g)), block)  # type: ignore[union-attr]

    @property
    def pairs(self) -> Pairs:
        """`score` in the form that scores many decisions on many states. A black box is spared a tile's padding."""
        tile = 1 if self.traits.black_box else hardware().product_tile if self.factors else None
        long = not self.factors and self.dimension > scalars.LARGEST and hardware() is not PLAIN
        long = long and scalars.is_plain(self.programs["score"].graph.operations)
        return Pairs(self._combine, self._split, self._multiply, tile, long)

    def fresh_pairs(self, size: int) -> Pairs:
        """`pairs` for `size` decisions and a block that was prepared just now from a user's array."""
        if not self.is_one_product(size):
            return self.pairs
        multiply = functools.partial(self._multiply, product=products.products_with_rows)
        return self.pairs._replace(multiply=multiply, at_once=size > hardware().product_tile)

    def is_one_product(self, size: int) -> bool:
        """Whether so many decisions are too few to be worth turning a block's states from rows into columns."""
        return self.factors is not None and not any(self.factors.distances) and size <= hardware().few

    def _split(self, z: Flat) -> tuple[list[Array], Array]:
        if not self.factors:
            return [], z
        factors, rest = self.factors.of_decision(self.numbers, self.decision.unravel(z))
        return factors, self.factors.rest.ravel(rest)

    def _multiply(
        self, factors: list[Array], block: Tree, cells: Cells | None = None, product: Any = products.products
    ) -> list[Array]:
        operands = zip(factors, block[0], self.factors.distances, strict=True) if self.factors else []
        if cells is not None:
            return [products.with_own(a, b, cells, distance) for a, b, distance in operands]
        return [(products.distances if distance else product)(a, b) for a, b, distance in operands]

    def _combine(self, rest: Array, own: list[Array], prepared: Tree) -> Array:
        if not self.factors:
            return self.plain_score(self.decision.unravel(rest), prepared)
        return self.factors.combine(self.numbers, own, self.factors.rest.unravel(rest), prepared[1])

    def project(self, z: Flat) -> Flat:
        """The nearest feasible decision."""
        return self.decision.ravel(self.programs["project"](self.numbers, self.decision.unravel(z)))

    def sample(self, key: Array) -> Flat:
        return self.decision.ravel(self.programs["sample"](self.numbers, jax.random.key_data(key)))

    def closed_form(self, g: Tree) -> Array:
        """What the problem's `optimum` returns: a score, or a flat decision."""
        found = self.programs["optimum"](self.numbers, g)
        return found.reshape(()) if self.optimum_is == "value" else self.decision.ravel(found)

    def measure(self, function: Callable[[Tree, Tree], Any], name: str) -> Program:
        """Trace a user's further function of one decision and one state."""
        if not callable(function):
            raise ValueError(f"{name} must be a function of a decision and a state, got {function!r}")
        return trace(lambda x, g: _one_number(function(x, g), name), self.decision.tree, self.state.tree)

    def utility(self, score: Array) -> Array:
        return jnp.exp(score) if self.traits.log else score

    @property
    def dimension(self) -> int:
        """The length of a flat decision."""
        return sum(self.decision.sizes)

    @property
    def effort(self) -> float:
        """Roughly what one score costs, in units of a small utility's."""
        if not self.factors:
            return 1 + self.dimension / 8
        sizes = [a.size * b.shape[2] for a, b in zip(*self._factor_shapes, strict=True)]
        return 1 + sum(sizes) / 64  # A matrix product does about that many terms in the same time.

    @property
    def _factor_shapes(self) -> tuple[list[Any], list[Any]]:
        assert self.factors
        return self.factors.of_decision.graph.output[0], self.factors.of_state.graph.output[0]

    def block(self, slots: int = 1, dense: bool = False) -> int:
        """States to score at once with so many decisions. If `dense`, a score is held for every pair."""
        scorer = self.factors.combine if self.factors else self.programs["score"]
        at_once = slots if dense and self.factors else min(max(slots, 8), self.pairs.tile or hardware().tile)
        held = max(at_once * max(4 if self.factors else 8, scorer.graph.widest), sum(self.state.sizes), slots * dense)
        return 2 ** max(8 if self.factors else 6, int(math.log2(hardware().values / held)))


def model_of(problem: Problem, state: Layout) -> Model:
    """Trace a problem for states of this layout. Integers become floats, unless the utility needs them whole."""
    numbers, structure = jax.tree.flatten(problem)
    for number in filter(is_concrete, numbers):
        if number.dtype.kind == "f" and 0 < (size := np.max(np.abs(number), initial=0)) < jnp.finfo(number.dtype).tiny:
            raise ValueError(f"a parameter of size {size:g} is read as 0 in {number.dtype}: {USE_FLOAT64}")
    tracer = _kept_trace if problem.definition.recipe else _trace  # A built-in problem reads no globals.
    readings = [state.in_floats(but) for but in (None, *range(len(state.leaves)))]
    *preferred, last = dict.fromkeys([state] if problem.definition.black_box else [*readings, state])
    for reading in preferred:
        try:
            return replace(tracer(structure, Layout.of(numbers), reading, working_dtype()), numbers=numbers)
        except ValueError:
            continue
    return replace(tracer(structure, Layout.of(numbers), last, working_dtype()), numbers=numbers)


def _trace(structure: Any, numbers: Layout, state: Layout, dtype: Any) -> Model:
    def traced(function: Callable[..., Tree], *args: Tree) -> Program:
        return trace(lambda values, *rest: function(structure.unflatten(values), *rest), numbers.tree, *args)

    definition, g = structure.unflatten(numbers.tree).definition, state.tree
    groups: list[int] = []
    spaces: list[type] = []

    def sample(problem: Problem, seed: Array) -> Tree:
        space = problem.space_for(g)
        x = space.sample(jax.random.wrap_key_data(seed, impl="threefry2x32"))
        groups[:], spaces[:] = _groups(space, x), [type(space)]
        return jax.tree.map(lambda leaf: leaf if jnp.iscomplexobj(leaf) else jnp.asarray(leaf, dtype), x)

    def score(problem: Problem, x: Tree, features: Tree) -> Array:
        if definition.black_box:
            return black_box(definition)(problem, x, features)
        return _one_number(problem.bind(definition.utility)(x, features), "it")

    programs = {"sample": traced(sample, jax.ShapeDtypeStruct((2,), np.uint32))}
    x = shapes(programs["sample"].graph.output)
    programs["project"] = traced(lambda problem, x: problem.space_for(g).project(x), x)
    try:
        programs["features"] = traced(Problem.features, g)
        programs["score"] = traced(score, x, features := programs["features"].graph.output)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise ValueError(
            "JAX cannot trace the utility: write it with jax.numpy and jnp.where, or pass black_box=True"
        ) from error
    except (TypeError, ValueError, IndexError) as error:
        raise ValueError(
            f"the utility fails on one decision of shape {describe(x)} and one state of shape {describe(g)} "
            f"(samples go on axis 0): {error}"
        ) from error

    optimum_is = None
    if definition.optimum:
        try:
            programs["optimum"] = traced(_closed_form, g)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            raise ValueError(
                "JAX cannot trace optimum: write it with jax.numpy, or solve the states yourself and pass "
                "their best decisions to design and evaluate as optima="
            ) from error
        optimum_is = _reading(definition.optimum_is, describe(programs["optimum"].graph.output), describe(x))

    reach = programs["score"].reach(x, features, source=0)
    discrete = programs["project"].graph.operations & {"round", "floor", "ceil", "argmin"}
    differentiable = not reach.opaque and spaces != [Finite]
    smooth = differentiable and not (reach.jumps or discrete)
    traits = Traits(definition.log, definition.black_box, differentiable, smooth, reach.kinks, tuple(groups))
    factors = factorise(programs["score"], numbers.tree, x, features)
    return Model([], programs, factors, state, Layout.of(x), optimum_is, traits)


_kept_trace = functools.lru_cache(256)(_trace)


def _closed_form(problem: Problem, g: Tree) -> Tree:
    assert problem.definition.optimum
    return as_arrays(problem.bind(problem.definition.optimum)(g), lambda leaf: jnp.asarray(leaf) * 1.0)


def _reading(stated: str | None, returned: str, decision: str) -> str:
    """What `optimum` returns, as far as its shape tells."""
    fits = {"decision": returned == decision or (returned, decision) == ("()", "(1,)"), "value": returned == "()"}
    readings = [name for name, fit in fits.items() if fit and stated in (None, name)]
    if not readings:
        raise ValueError(
            f"optimum must return a decision of shape {decision} or its utility, and returned shape {returned}"
        )
    return readings[0] if len(readings) == 1 else "either"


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
    return list(range(first, first + size)) if isinstance(space, Box | Integers | Reals) else [first] * size


@compiled
def feasible(model: Model, decisions: Rows) -> Rows:
    return jax.vmap(model.project)(decisions)
