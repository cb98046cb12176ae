"""The encoder of a sender who sees many numbers: the nearest of some keys, corrected by a small network.

A complex view may matter as it is, or only up to its phase, or only by its direction. Each reading has its own
nearness, and a design tries them all.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from doqjax.codes import Code
from doqjax.engine import noise
from doqjax.engine.hardware import compiled, hardware
from doqjax.engine.model import Model
from doqjax.engine.scoring import Cells, cell_sums, pick, states_first
from doqjax.neural.modules import Scaling, flatten
from doqjax.trees import Scalar, Tree, array_library, length, pytree, static, working_dtype

READINGS = ("plain", "phase", "direction")
WIDTH = 64
"""Of the hidden layers, and the most filters whose outputs they read."""
SHORT = 16
"""The hidden layers also read the entries of a complex array up to this size. In a longer one they only find noise."""
PASSES, STATES_PER_KEY = 10, 32
"""Of k-means, and what each of them sees."""
MARGIN = 3.0
"""The mean lead of the nearest key over the next at the start, as a logit. It leaves room to explore."""

Keys = Float[Array, "keys dim"]


class Inputs(NamedTuple):
    numbers: Float[Array, "*states numbers"]
    waves: Float[Array, "*states rows 2*dim"] | None  # A complex array's real and imaginary parts, if phase is ignored.


def readings_of(view: Tree) -> tuple[str, ...]:
    return READINGS if any(leaf.dtype.kind == "c" for leaf in jax.tree.leaves(view)) else READINGS[:1]


@pytree
class Reader:
    """Turns views on axis 0 into inputs of about size 1."""

    scaling: Scaling
    level: Scalar  # The typical size of a complex entry.
    reading: str = static()

    @staticmethod
    def fit(views: Tree, reading: str) -> "Reader":
        views = jax.tree.map(lambda leaf: leaf[: 2**14], views)
        level = 1.0 if reading == "plain" else np.sqrt((abs(np.asarray(_wave(views), complex)) ** 2).mean()) or 1.0
        level = np.asarray(level, working_dtype())
        return Reader(Scaling.fit(np.asarray(_unscaled(views, level, reading).numbers)), level, reading)

    def __call__(self, views: Tree) -> Inputs:
        numbers, waves = _unscaled(views, self.level, self.reading)
        return Inputs(self.scaling(numbers), waves)


def _wave(views: Tree) -> Any:
    return max(
        (leaf for leaf in jax.tree.leaves(views) if leaf.dtype.kind == "c"), key=lambda leaf: np.prod(leaf.shape[1:])
    )


def _unscaled(views: Tree, level: Scalar, reading: str) -> Inputs:
    if reading == "plain":
        return Inputs(flatten(views), None)
    xp, given = array_library(views, level), _wave(views)
    wave = given.reshape(given.shape[0], -1, given.shape[-1] if given.ndim > 1 else 1) / level
    strength = (wave.real**2 + wave.imag**2).mean((1, 2))
    others = [leaf for leaf in jax.tree.leaves(views) if leaf is not given or np.prod(leaf.shape[1:]) <= SHORT]
    wave = wave / xp.sqrt(strength + 1e-30)[:, None, None] if reading == "direction" else wave
    return Inputs(flatten([*others, strength]), xp.concatenate([wave.real, wave.imag], -1))


def _turned(keys: Keys) -> Keys:
    real, imaginary = jnp.split(keys, 2, -1)
    return jnp.concatenate([-imaginary, real], -1)


def _responses(keys: Keys, waves: Array) -> Float[Array, "states keys"]:
    """|kᴴz| for every key k and wave z, as a mean over the entries."""
    rows = waves.reshape(-1, waves.shape[-1]) * (2 / waves.shape[-1])
    powers = (rows @ keys.T) ** 2 + (_turned(rows) @ keys.T) ** 2
    return jnp.sqrt(powers.reshape(waves.shape[0], -1, len(keys)).mean(1) + 1e-12)


def _nearness(keys: Keys, inputs: Inputs) -> Float[Array, "states keys"]:
    """Half the squared distance to each key, negated, but for a term that all the keys share."""
    if inputs.waves is None:
        return (inputs.numbers @ keys.T - (keys**2).sum(1) / 2) / keys.shape[1]
    return _responses(keys, inputs.waves) - (keys**2).mean(1)


def logits(params: Tree, inputs: Inputs) -> Float[Array, "states indices"]:
    """Every weight is about 1 in size, so that one learning rate serves all."""

    def dense(name: str, x: Array) -> Array:
        return x @ (params[name][1:] / x.shape[1] ** 0.5) + params[name][0] / 4

    x = inputs.numbers
    if inputs.waves is not None:
        x = jnp.concatenate([x, jnp.log1p(8 * _responses(params["filters"], inputs.waves))], 1)
    hidden = dense("linear", x) * (1 + dense("gate", x) / 2)
    hidden += jax.nn.relu(dense("inner", jax.nn.relu(hidden))) * 2
    return jnp.exp(params["sharpness"]) * _nearness(params["keys"], inputs) + dense("outer", hidden)


def _aligned(keys: Float[Array, "states dim"], inputs: Inputs) -> Float[Array, "states dim"]:
    """Each state's inputs, turned to the phase of its own key."""
    if inputs.waves is None:
        return inputs.numbers
    waves, turned = inputs.waves, _turned(inputs.waves)
    along, across = ((each * keys[:, None]).sum(-1, keepdims=True) for each in (waves, turned))
    return (along * waves + across * turned).mean(1) * lax.rsqrt((along**2 + across**2).mean(1) + 1e-30)


def k_means(inputs: Inputs, cells: Int[Array, "blocks states"] | None, size: int, seed: Scalar) -> Keys:
    """Keys for inputs in blocks, as the centres of the given `cells` or of their own."""
    blocks, width = inputs.numbers.shape[:2]
    together = min(blocks, -(-max(STATES_PER_KEY * size, 8192) // width))
    points = inputs.numbers if inputs.waves is None else inputs.waves[:, :, 0]
    points = points.reshape(blocks * width, -1)

    def improve(turn: Array, carry: tuple[Keys, Array]) -> tuple[Keys, Array]:
        keys, sums = carry

        def add(offset: Array, sums: Array) -> Array:
            index = (turn * together + offset) % blocks
            block = pick(inputs, index)
            own = _nearness(keys, block).argmax(1) if cells is None else pick(cells, index)
            return sums + cell_sums(
                jnp.pad(_aligned(keys[own], block), [(0, 0), (1, 0)], constant_values=1).T, own, size
            )

        sums = lax.fori_loop(0, together, add, sums * turn / PASSES)  # Late passes average out each other's noise.
        return jnp.where(sums[:, :1] > 0, sums[:, 1:] / sums[:, :1], keys), sums

    # The states are shuffled, so a stretch of them is a random start.
    keys = points[(seed % len(points) + jnp.arange(size)) % len(points)]
    return lax.fori_loop(0, PASSES, improve, (keys, jnp.zeros((size, 1 + keys.shape[1]))))[0]


@compiled
def first_params(inputs: Inputs, cells: Int[Array, "blocks states"] | None, seed: Scalar, *, size: int) -> Tree:
    """A network that sends the nearest key."""
    params, read = {"keys": k_means(inputs, cells, size, seed)}, inputs.numbers.shape[-1]
    if inputs.waves is not None:
        waves = inputs.waves * lax.rsqrt(2 * (inputs.waves**2).mean((-1, -2), keepdims=True) + 1e-30)
        params["filters"] = k_means(inputs._replace(waves=waves), None, min(WIDTH, 2 * waves.shape[-1]), seed // 2)
        read += len(params["filters"])
    for at, (name, fan) in enumerate({"linear": read, "gate": read, "inner": WIDTH}.items()):
        params[name] = noise.logistic(noise.mix(seed, at), (1 + fan, WIDTH))
    lead = lax.top_k(_nearness(params["keys"], pick(inputs, 0)), min(2, size))[0]
    sharpness = jnp.log(MARGIN / jnp.maximum((lead[:, 0] - lead[:, -1]).mean(), 1e-3 if cells is None else 0.1))
    return params | {"outer": jnp.zeros((1 + WIDTH, size)), "sharpness": sharpness}


@compiled
def all_cells(params: Tree, inputs: Inputs) -> Int[Array, "blocks states"]:
    return lax.map(lambda block: logits(params, block).argmax(1), inputs)


@pytree
class Network:
    """An encoder: the index with the largest logit."""

    params: Tree
    reader: Reader
    needs_model = False

    def shape(self, model: Model, size: int) -> tuple[int, int]:
        return size, max(64, hardware().values // max(512, 4 * length(self.params["keys"])))

    def cells(self, model: Model, code: Code, block: Tree) -> Cells:
        with jax.default_matmul_precision("highest"):
            return logits(self.params, self.reader(states_first(block))).argmax(1)

    def saved(self) -> tuple[dict[str, Any], dict[str, Tree]]:
        arrays = {"params": self.params, "level": self.reader.level, "scaling": dataclasses.asdict(self.reader.scaling)}
        return {"kind": "keys", "reading": self.reader.reading}, arrays

    @staticmethod
    def restore(description: dict[str, Any], arrays: dict[str, Tree]) -> "Network":
        if description["reading"] not in READINGS:
            raise ValueError(f"a network reads its view in one of the ways {READINGS}, got {description['reading']!r}")
        return Network(arrays["params"], Reader(Scaling(**arrays["scaling"]), arrays["level"], description["reading"]))
