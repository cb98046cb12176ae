"""Refits the senders' networks, and the code with them, by gradient steps on the expected worth of soft choices."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from doqjax.engine import noise
from doqjax.engine.hardware import Count, repeat
from doqjax.engine.scoring import pick
from doqjax.engine.slopes import finite
from doqjax.solvers.soft import decision_adam
from doqjax.teams import network
from doqjax.teams.book import Tables
from doqjax.teams.scene import BATCH, Draft, Scene, cells_of
from doqjax.trees import Scalar, Tree, replace

ALL, ALONE, LIKELIEST = 32, 256, 4
"""A step scores every index where a team has up to ALL or one sender up to ALONE, and otherwise the LIKELIEST."""
RATE, CODE_RATE, LAST_RATE = 0.03, 0.06, 0.02
"""The first step of a weight and of an entry's coordinate, and the share of it that is left at the end."""
DECAY = 0.4
"""Of the weights, for each index. A network that reads many numbers for few indices would otherwise fit their noise."""
HEAT = 1.0
"""The first reward for a choice's entropy, as a share of the lead of a state's best index over its next."""

_NETWORKS, _CODE = optax.scale_by_adam(b2=0.99), decision_adam(1.0, 0.9, 0.99)


class Training(NamedTuple):
    steps: Count
    begin: Scalar  # How far the whole training has come, from 0 to 1.
    end: Scalar
    moves_code: Scalar


def first_momenta(networks: tuple[Tree, ...], tables: Tables) -> Tree:
    return _NETWORKS.init(networks), _CODE.init(tables.reshape(-1, tables.shape[-1]))


def _batch(scene: Scene, seed: Array) -> tuple[Array, Callable[[Tree, int], Tree]]:
    """A random block, and a function that cuts a batch from that block's arrays along an axis."""
    blocks, width = scene.work.weights.shape
    batch = min(BATCH, width)
    index, first = (noise.bits(seed, (2,)) % np.array([blocks, width - batch + 1], np.uint32)).astype(int)
    return index, lambda tree, axis: jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, first, batch, axis), tree)


def _soft_worth(params: tuple[Tree, Tables], scene: Scene, draft: Draft, heat: Scalar, seed: Array) -> Array:
    """On a random batch: the sum, over the senders, of the worth that each expects while the others draw theirs."""
    (networks, tables), work = params, scene.work
    index, cut = _batch(scene, seed)
    (rows, weights), sent = cut(work.block(index), -1), cut(cells_of(draft, index), -1)
    choices = {}
    for sender, own in enumerate(networks):
        if own is not None:
            logits = network.logits(own, cut(pick(scene.inputs[sender], index), 0))
            tried = jnp.broadcast_to(jnp.arange(logits.shape[1]), logits.shape)
            if logits.shape[1] > (max(LIKELIEST, ALL // len(networks)) if len(networks) > 1 else ALONE):
                tried = lax.top_k(lax.stop_gradient(logits), LIKELIEST)[1].astype(int)
                logits = jnp.take_along_axis(logits, tried, 1, mode="clip")
            drawn = (logits - jnp.log(-jnp.log(noise.uniform(noise.mix(seed, 1, sender), logits.shape)))).argmax(1)
            sent = sent.at[sender].set(jnp.take_along_axis(tried, drawn[:, None], 1)[:, 0])
            choices[sender] = tried.T, jax.nn.log_softmax(logits.T, 0)

    alternatives, received = [], []
    for sender, (tried, _) in choices.items():
        own = np.arange(len(sent))[:, None, None] == sender
        alternatives.append(jnp.where(own, tried, sent[:, None]))
        arrived = scene.arrivals(alternatives[-1], noise.mix(seed, 2))
        received.append(jnp.where(own, tried, arrived) if len(tried) == scene.sizes[sender] else arrived)
    values, total = scene.values(tables, jnp.concatenate(received, 1), rows), jnp.zeros(())
    for (sender, (tried, logs)), options in zip(choices.items(), alternatives, strict=True):
        mine, values = jnp.split(values, [len(tried)], 1)
        if scene.links is not None and len(tried) == scene.sizes[sender]:
            mine = scene.links[sender, : len(tried), : len(tried)] @ mine
        worth = scene.priced(draft, mine, options)
        best = lax.stop_gradient(worth).max(0)
        second = jnp.where(worth < best, lax.stop_gradient(worth), -jnp.inf).max(0)
        lead = jnp.minimum(jnp.where(second > -1e9, best - second, 0).mean(), abs(draft.worth))
        # One decision that is hopeless for one state must not swamp the batch.
        worth = jnp.maximum(worth - best, -1e3 * abs(draft.worth) - 1e3 * lead)
        total += (jnp.exp(logs) * (worth - heat * lead * logs)).sum(0) @ weights / (len(weights) * (lead + 1e-12))
    return total


def refit_networks(scene: Scene, draft: Draft, training: Training, seed: Array) -> Draft:
    book, model, shape = scene.book, scene.work.model, draft.tables.shape
    scene = replace(scene, slopes=book.is_differentiable(model))

    def step(index: Array, carry: tuple[Tree, Tables, Tree]) -> tuple[Tree, Tables, Tree]:
        networks, tables, (of_networks, of_code) = carry
        left = 1 - (training.begin + (training.end - training.begin) * index / (training.steps + 0.0))
        slopes = jax.grad(_soft_worth)((networks, tables), scene, draft, HEAT * left**2, noise.mix(seed, index))
        pace = jnp.maximum(left, LAST_RATE)
        updates, of_networks = _NETWORKS.update(jax.tree.map(finite, slopes[0]), of_networks)
        each = zip(networks, updates, scene.sizes, strict=True)
        networks = tuple(own and _stepped(own, update, RATE * pace, size) for own, update, size in each)
        if scene.slopes:
            # Only the part of the gradient that the space allows should set the size of a step.
            slope = finite(slopes[1])
            probe = 0.01 * shape[-1] / (abs(slope).sum(-1, keepdims=True) + 1e-20)
            allowed = (book.project(model, tables + probe * slope) - tables) / probe
            update, of_code = _CODE.update(-allowed.reshape(-1, shape[-1]), of_code)
            reach = CODE_RATE * pace * shape[-1] ** 0.5 * _caution(shape[1]) * training.moves_code * ~scene.work.jumps
            tables = book.project(model, tables + reach * update.reshape(shape))
        return networks, tables, (of_networks, of_code)

    networks, tables, momenta = repeat(training.steps, step, (draft.networks, draft.tables, draft.momenta))
    bins = draft.bins
    for sender, own in enumerate(networks):
        bins = bins if own is None else bins.at[:, sender].set(network.all_cells(own, scene.inputs[sender]))
    return draft._replace(networks=networks, tables=tables, momenta=momenta, bins=bins)


def _stepped(params: Tree, updates: Tree, rate: Array, size: int) -> Tree:
    decay = DECAY / size * min(1, len(params["linear"]) / network.WIDTH)
    kept = {name: 1 if name in ("keys", "sharpness") else 1 - rate * _caution(size) * decay for name in params}
    return {name: kept[name] * old + rate * _caution(size) * updates[name] for name, old in params.items()}


def _caution(size: int) -> float:
    """Where a batch has few states for each index, their gradients are mostly noise, and steps must be shorter."""
    return min(1.0, BATCH / (16 * size)) ** 0.5
