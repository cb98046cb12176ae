"""The quantizer that `design` returns for a code in parts, and how a file holds it."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from doqjax import codes, spaces
from doqjax.checks import check_count
from doqjax.engine.layout import Layout
from doqjax.links import Perfect
from doqjax.parts.code import Decoder, Parts
from doqjax.parts.quantizer import InParts
from doqjax.parts.search import SCREENS, BeamSearch
from doqjax.parts.structure import rule_decoder
from doqjax.problem import Problem
from doqjax.trees import Tree, as_numbers, pytree, replace, static

_SPACES = {name: getattr(spaces, name) for name in (*spaces.__all__, "Product")}


@pytree
class Designed(InParts):
    """A sum, a product or a rule of trained tables."""

    space: Any  # What its points are projected on.
    kind: str = static()

    @property
    def parts(self) -> list[Tree]:
        """Each part's table, with its entries on axis 0."""
        code, point = self.code, self.code.decoder.point
        tables = [code.entries[part, :size] for part, size in enumerate(self.sizes)]
        if self.kind in ("sum", "slices"):
            return [point.unravel(table) for table in (code.centre + tables[0], *tables[1:])]
        points = [code.centre + table for table in tables]
        if self.kind == "rule":
            points = [jax.vmap(code.decoder.project)(each) for each in points]
        if isinstance(point.tree, dict):
            return [point.unravel(each)[key] for each, key in zip(points, sorted(point.tree), strict=True)]
        return [point.unravel(each).reshape(len(each), len(points), -1)[:, part] for part, each in enumerate(points)]

    @property
    def width(self) -> int:
        """How many candidates the encoder's search keeps."""
        return self.encoder.width

    def with_width(self, width: int) -> "Designed":
        """The same code with another search. A wider one takes longer and loses less."""
        return replace(self, encoder=replace(self.encoder, width=check_count("width", width)))

    def saved(self) -> tuple[dict[str, Any], dict[str, Tree]]:
        code, search = self.code, self.encoder
        space, numbers = (None, None) if self.kind == "rule" else _described(self.space)
        description = {"name": "parts", "kind": self.kind, "sizes": list(self.sizes), "space": space}
        description |= {"screen": search.screen, "width": search.width, "sweeps": search.sweeps}
        blank = code.layout.blank
        arrays = {"centre": code.centre, "entries": code.entries, "bends": search.bends, "decision": blank}
        return description, arrays | {"space": numbers, "check": _first_decisions(self) if space is None else None}


def _first_decisions(quantizer: Designed) -> Tree:
    """A few decisions, which show whether the user's code is the one that a file was made with."""
    return quantizer.decode(np.arange(4)[:, None] % np.array(quantizer.sizes))


def _described(space: Any) -> tuple[dict[str, Any] | None, Tree]:
    """The name and settings of one of doqjax's spaces, and its arrays. None for a space of the user's."""
    name = type(space).__name__
    if _SPACES.get(name) is not type(space):
        return None, None
    if name == "Product":
        inner = {key: _described(part) for key, part in space.parts.items()}
        if any(each[0] is None for each in inner.values()):
            return None, None
        return {"name": name, "parts": {k: v[0] for k, v in inner.items()}}, {k: v[1] for k, v in inner.items()}
    fixed = {f.name: getattr(space, f.name) for f in dataclasses.fields(space) if f.metadata.get("static")}
    moving = {f.name: getattr(space, f.name) for f in dataclasses.fields(space) if f.name not in fixed}
    return {"name": name, "settings": fixed}, moving


def _rebuilt(described: dict[str, Any], numbers: Tree) -> Any:
    if described["name"] == "Product":
        return spaces.Product({key: _rebuilt(part, numbers[key]) for key, part in described["parts"].items()})
    kind = _SPACES[described["name"]]
    given = {k: tuple(v) if isinstance(v, list) else v for k, v in described["settings"].items()} | numbers
    return replace(object.__new__(kind), **{field.name: given[field.name] for field in dataclasses.fields(kind)})


def restore(
    problem: Problem | None,
    description: dict[str, Any],
    arrays: dict[str, Tree],
    common: dict[str, Any],
    *,
    rule: Any = None,
    **_: Any,
) -> Designed:
    """The quantizer that `Designed.saved` described."""
    try:
        kind, sizes = description["kind"], tuple(check_count("a size", size) for size in description["sizes"])
        decision, described = Layout.of(arrays["decision"], 1), description["space"]
        centre, entries, bends = (jnp.asarray(as_numbers(arrays[name])) for name in ("centre", "entries", "bends"))
        counts = (check_count(name, description[name]) for name in ("width", "sweeps"))
        search = BeamSearch(bends, SCREENS[SCREENS.index(description["screen"])], *counts)
        space = described and _rebuilt(described, arrays["space"])
        decoder = space and Decoder.of(space, decision, decision)
        if entries.shape != (len(sizes), max(sizes), len(centre)) or bends.shape != entries.shape[:2]:
            raise ValueError(f"its tables have shape {entries.shape}, and its sizes are {sizes}")
    except (LookupError, TypeError, ValueError) as error:
        raise ValueError(f"this is not a whole doqjax quantizer file: {error}") from error
    if kind == "rule":
        if not isinstance(rule, codes.Rule):
            raise ValueError(
                "a file holds no code, and this quantizer has a rule: use load(path, rule=codes.Rule(...))"
            )
        space, decoder = rule_decoder(rule, decision)
        if rule.sizes != sizes or sum(decoder.point.sizes) != len(centre):
            raise ValueError(f"the file has parts of sizes {sizes}, which this rule's sizes or spaces do not fit")
    elif space is None:
        if problem is None:
            raise ValueError("a file holds no code, and this quantizer has your own space: use load(path, problem=...)")
        space = problem.space_for(common["inputs"].tree)
        decoder = Decoder.of(space, decision, decision)
    code = Parts(centre, entries, decoder, sizes)
    quantizer = Designed(problem, code, search, Perfect(), traced=None, space=space, kind=kind, **common)
    if problem is not None:
        quantizer.model(common["inputs"])
    if described is None:
        now, then = (decision.ravel(each, np) for each in (_first_decisions(quantizer), arrays["check"]))
        if not np.allclose(now, then, rtol=0, atol=1e-3 * np.nanmax(abs(then)), equal_nan=True):
            raise ValueError("this rule or space gives other decisions than the one that the file was made with")
    return quantizer
