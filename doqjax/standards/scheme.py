"""What the standards share: a fixed code and its encoder, written for one state."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Complex, Int

from doqjax.engine.hardware import hardware
from doqjax.engine.layout import Layout
from doqjax.links import Perfect
from doqjax.parts.code import PartCells
from doqjax.parts.quantizer import InParts
from doqjax.problem import Problem
from doqjax.trees import Tree, pytree

Indices = Int[Array, " parts"]


class Scheme:
    """Both the code and the encoder of a standard. Its fields are its settings."""

    name: ClassVar[str]
    needs_model = False

    @property
    def sizes(self) -> tuple[int, ...]:
        raise NotImplementedError

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one decision."""
        raise NotImplementedError

    def report(self, state: Complex[Array, "..."]) -> Indices:
        raise NotImplementedError

    def precoder(self, indices: Indices) -> Complex[Array, "..."]:
        raise NotImplementedError

    @property
    def layout(self) -> Layout:
        return Layout.of(np.zeros(self.shape, complex))

    def block(self, *_: Any) -> int:
        return max(16, hardware().values // (32 * int(np.prod(self.shape))))  # A search holds 32 numbers for each.

    def cells(self, model: Any, code: Any, block: Tree) -> PartCells:
        return jax.vmap(self.report)(jnp.moveaxis(block, -1, 0)).astype(int).T

    def spread(self, cells: PartCells) -> Array:
        return jax.vmap(self.precoder, -1, -1)(cells)


@pytree
class Standard(InParts):
    """A standard's feedback. The fields of its report are the parts."""

    @staticmethod
    def of(scheme: Scheme, problem: Problem) -> "Standard":
        inputs = Layout.of(np.zeros(problem.definition.state_shape or (), complex))
        return Standard(problem, scheme, scheme, Perfect(), None, None, inputs, False)

    @property
    def parts(self) -> list[Tree]:
        raise AttributeError("a standard computes its decisions, and has no tables: use .sizes or .decode")

    def saved(self) -> tuple[dict[str, Any], dict[str, Tree]]:
        return {"name": "standard", "scheme": self.code.name, "settings": dataclasses.asdict(self.code)}, {}

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value}" for name, value in dataclasses.asdict(self.code).items())
        return f"Quantizer({self.bits} bits, standards.{self.code.name}({settings}), {self.problem})"


def level(angle: Array, levels: int) -> Array:
    """The nearest of so many phases round the circle, of which the first is 0."""
    return jnp.round(angle * (levels / (2 * np.pi))).astype(int) % levels
