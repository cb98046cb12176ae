"""The tables of a code in parts, and the decision that one entry from each stands for.

Every kind of code adds its entries to a centre, which gives a point. The entries of a product or a rule are 0
outside their own part of the point. The point is projected, and a rule then makes a decision of it.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from doqjax.engine.layout import Layout
from doqjax.engine.program import Program, trace
from doqjax.engine.scoring import spread
from doqjax.spaces import Space
from doqjax.trees import Tree, pytree, static, working_dtype

Point = Float[Array, " dim"]
Points = Float[Array, "dim states"]
Entries = Float[Array, "parts slots dim"]
"""Each part's table. One with fewer entries than the largest leaves its last slots unused."""
PartCells = Int[Array, "parts states"]


@pytree
class Decoder:
    """From a point to a decision."""

    project: Program
    rule: Program | None
    point: Layout = static()
    decision: Layout = static()

    @staticmethod
    def of(space: Space, point: Layout, decision: Layout, rule: Any = None) -> "Decoder":
        """`rule` takes the projected point, as a pytree."""
        flat = jax.ShapeDtypeStruct((sum(point.sizes),), working_dtype())
        project = trace(lambda z: point.ravel(space.project(point.unravel(z))), flat)
        return Decoder(project, rule and trace(lambda z: decision.ravel(rule(point.unravel(z))), flat), point, decision)

    def finish(self, feasible: Point) -> Array:
        """The flat decision for a point that needs no projection."""
        return feasible if self.rule is None else self.rule(feasible)

    def __call__(self, point: Point) -> Array:
        return self.finish(self.project(point))


@pytree
class Parts:
    centre: Point
    entries: Entries
    decoder: Decoder
    sizes: tuple[int, ...] = static()

    def points(self, cells: PartCells) -> Points:
        def add(points: Points, part: tuple[Array, Array]) -> tuple[Points, None]:
            return points + spread(*part), None

        start = jnp.broadcast_to(self.centre[:, None], (len(self.centre), cells.shape[1]))
        return lax.scan(add, start, (self.entries, cells))[0]

    def spread(self, cells: PartCells) -> Tree:
        """Each state's decision, as a block."""
        return jax.vmap(lambda z: self.decoder.decision.unravel(self.decoder(z)), -1, -1)(self.points(cells))

    @property
    def layout(self) -> Layout:
        """Of one decision."""
        return self.decoder.decision
