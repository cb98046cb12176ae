"""Which numbers each part sets: for a sum, a product or a rule."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from doqjax import codes
from doqjax.engine.layout import Layout
from doqjax.engine.model import Model
from doqjax.parts.code import Decoder, Entries, Point
from doqjax.spaces import Finite, Product, Space
from doqjax.trees import Tree, describe, length, shapes, working_dtype


class Masks(NamedTuple):
    own: Float[Any, "parts dim"]  # 1 for the coordinates of a point that each part sets.
    free: Float[Any, "parts dim"]  # The same, but 0 for a part whose table is given.
    given: Float[Any, "parts slots dim"] | None = None
    shared: Int[Any, "parts numbers"] | None = None  # Each part's coordinates, if all the parts use one table.

    def _copied(self, table: Array, like: Entries) -> Entries:
        return jax.vmap(lambda blank, where: blank.at[:, where].set(table))(jnp.zeros_like(like), self.shared)

    def tied(self, pulls: Entries) -> Entries:
        """Add up the gradients of a shared table."""
        if self.shared is None:
            return pulls
        return self._copied(jnp.take_along_axis(pulls, self.shared[:, None], 2).sum(0), pulls)

    def tied_rates(self, rates: Array) -> Array:
        return rates if self.shared is None else jnp.full_like(rates, rates.mean())

    def tied_centre(self, centre: Point) -> Point:
        return centre if self.shared is None else centre.at[self.shared].set(centre[self.shared[0]])

    def seeded(self, entries: Entries, centre: Point) -> Entries:
        """Put the shared table, or the given ones, in place."""
        if self.shared is not None:
            return self._copied(entries[0][:, self.shared[0]], entries)
        if self.given is None:
            return entries
        return jnp.where((self.own > self.free)[:, None], self.given - centre, entries)


class Structure(NamedTuple):
    kind: str  # "sum", "slices", "product" or "rule".
    sizes: tuple[int, ...]
    space: Space  # Of the points.
    decoder: Decoder
    masks: Masks


def _owners(layout: Layout, owner: list[Any]) -> np.ndarray:
    """For each coordinate of a point, the label that `owner` gives to its entry of its leaf."""
    labels = [np.broadcast_to(each, leaf.size) for each, leaf in zip(owner, layout.leaves, strict=True)]
    return np.concatenate(
        [np.tile(x, 1 + (leaf.dtype.kind == "c")) for x, leaf in zip(labels, layout.leaves, strict=True)]
    )


def _slices(layout: Layout, parts: int) -> np.ndarray:
    """Masks of consecutive slices. With more parts than entries, the parts go round."""
    counts = [leaf.size for leaf in layout.leaves]
    groups = min(parts, sum(counts))
    labels = np.split(np.arange(sum(counts)) * groups // sum(counts), np.cumsum(counts)[:-1])
    return _owners(layout, labels) == np.arange(parts)[:, None] % groups


def _keys(layout: Layout) -> np.ndarray:
    """Masks of the keys of a dict, in sorted order."""
    labels = [at for at, key in enumerate(sorted(layout.tree)) for _ in jax.tree.leaves(layout.tree[key])]
    return _owners(layout, labels) == np.arange(len(layout.tree))[:, None]


def _masks(own: Any, **more: Any) -> Masks:
    own = np.asarray(own, working_dtype())
    return Masks(own, own)._replace(**more)


def _product_masks(layout: Layout, parts: int) -> np.ndarray:
    """The coordinates that each part of a `codes.Product` sets."""
    if isinstance(layout.tree, dict):
        if parts != len(layout.tree):
            raise ValueError(f"a Product needs one size for each of the keys {sorted(layout.tree)}, got {parts}")
        return _keys(layout)
    if (numbers := sum(leaf.size for leaf in layout.leaves)) % parts or len(layout.leaves) > 1:
        raise ValueError(
            f"a decision of shape {describe(layout.tree)} has {numbers} numbers, which do not fall into {parts} "
            "equal slices: change the number of parts, or use codes.Sum"
        )
    return _slices(layout, parts)


def sliced(whole: Structure, sizes: tuple[int, ...]) -> Structure:
    """A sum whose parts each keep to a slice of the decision."""
    return whole._replace(kind="slices", sizes=sizes, masks=_masks(_slices(whole.decoder.point, len(sizes))))


def of_code(model: Model, space: Space, code: Any) -> Structure:
    layout, parts = model.decision, len(code.sizes)
    if isinstance(code, codes.Rule):
        space, decoder = rule_decoder(code, layout)
        return Structure("rule", code.sizes, space, decoder, _rule_masks(code, decoder.point))
    decoder = Decoder.of(space, layout, layout)
    if isinstance(code, codes.Sum):
        return Structure("sum", code.sizes, space, decoder, _masks(np.ones((parts, model.dimension))))
    own, shared = _product_masks(layout, parts), None
    if code.shared:
        if isinstance(layout.tree, dict) and len({Layout.of(each) for each in layout.tree.values()}) > 1:
            raise ValueError(f"parts that share a table need equal shapes and types, got {describe(layout.tree)}")
        shared = np.nonzero(own)[1].reshape(parts, -1)
    return Structure("product", code.sizes, space, decoder, _masks(own, shared=shared))


def rule_decoder(code: codes.Rule, decision: Layout) -> tuple[Space, Decoder]:
    """A rule's point is a dict of its parts' entries."""
    space = Product({f"{at:06}": each for at, each in enumerate(code.spaces)})
    point = Layout.of(jax.eval_shape(lambda: jax.tree.map(lambda x: x * 1.0, space.sample(jax.random.key(0)))))

    def rule(entries: dict[str, Tree]) -> Tree:
        return code.rule(*(entries[key] for key in sorted(entries)))

    try:
        made = shapes(jax.eval_shape(rule, point.tree))
    except (TypeError, IndexError) as error:
        entries = ", ".join(map(describe, point.tree.values()))
        raise ValueError(f"the rule must be a JAX function of entries of shapes {entries}: {error}") from error
    if describe(made) != describe(decision.tree):
        raise ValueError(f"the rule must return a decision of shape {describe(decision.tree)}, got {describe(made)}")
    if sum(Layout.of(made).sizes) > sum(decision.sizes):
        raise ValueError("the rule leaves the problem's space: it returns complex numbers, and the space is real")
    return space, Decoder.of(space, point, decision, rule)


def _rule_masks(code: codes.Rule, point: Layout) -> Masks:
    """A part with room for all the members of its finite space holds just those."""
    masks, slots = _masks(_keys(point)), max(code.sizes)
    whole = [isinstance(s, Finite) and len(s) <= size for s, size in zip(code.spaces, code.sizes, strict=True)]
    if not any(whole):
        return masks
    tables = {}
    for key, space, is_whole in zip(sorted(point.tree), code.spaces, whole, strict=True):
        members = getattr(space, "decisions", None) if is_whole else None
        tables[key] = (
            jax.tree.map(lambda leaf: jnp.zeros((slots, *leaf.shape)), point.tree[key])
            if members is None
            else jax.tree.map(lambda leaf: leaf[np.arange(slots) % length(leaf)], members)
        )
    return masks._replace(free=masks.own * ~np.array(whole)[:, None], given=point.ravel(tables)[None])
