"""The scene of a design, and the draft that it starts from."""

from typing import Any

import jax
import numpy as np

from doqjax.engine import noise
from doqjax.engine.hardware import compiled
from doqjax.engine.layout import Layout
from doqjax.engine.scoring import PerSlot, Rows
from doqjax.methods import Alternating
from doqjax.solvers import driver
from doqjax.solvers.cells import AllCells, assign_all, tolls_of
from doqjax.solvers.working_set import WorkingSet, in_blocks
from doqjax.task import TableRounds, Task
from doqjax.teams import plan, prices
from doqjax.teams.book import Book, Tables
from doqjax.teams.scene import Draft, Scene
from doqjax.teams.views import Bins
from doqjax.trees import Tree, readable, replace, working_dtype

LLOYD_STEPS = 200


def first_draft(scene: Scene, bins: list[Bins | None], width: int, scales: Any) -> Draft:
    """Cells of equal weight, where a view has bins, and entries that are yet to be fitted."""
    book, work, real, whole = scene.book, scene.work, working_dtype(), working_dtype(int)
    tables = readable(book.candidates)[:, np.arange(book.length) % book.candidates.shape[1]]
    places = np.arange(width)
    labels = [
        np.minimum(places if own is None else places * size // own.used, size - 1)
        for own, size in zip(bins, scene.sizes, strict=True)
    ]
    of_states = [np.zeros(work.weights.size) if own is None else own.of_states for own in bins]
    per_limit: Any = np.ones((len(work.objective.limits), *scene.valid.shape), real)
    rates, places = np.zeros(tables.shape[:2], real), np.stack(in_blocks(of_states, work.weights.shape), 1)
    arrays: tuple[Any, Any, Any, Any] = tables, rates, places.astype(whole), np.array(labels, whole)
    return Draft(
        *arrays,
        networks=(None,) * len(bins),
        momenta=None,
        prices=per_limit * prices.FIRST / (scales * len(bins)),
        strides=per_limit * prices.LONGEST,
        worth=np.array(-1, real),
        shares=(scene.valid / scene.valid.sum(1, keepdims=True)).astype(real),
        spent=per_limit,
    )


def with_central_code(task: Task, draft: Draft, sees_state: bool) -> Draft:
    """For one sender: the decisions and the cells that would be best with the state in view.

    One who does see it also starts from the prices that would meet its limits on average.
    """
    work, method = task.work, task.method
    if sees_state:
        table: Any = TableRounds(task)
        state = table.method.finish(work, driver.run(table.update, table.init(), work))
        found: Any = readable(state.prices)[:, None, None]
        found = np.where(found > 0, found, draft.prices)
        draft = draft._replace(prices=found, strides=draft.strides / 8)
        work = work.at(readable(state.prices))
    else:
        work = replace(work, objective=replace(work.objective, limits=()))
        state = (
            method.init(work, task.start) if isinstance(method, Alternating) else driver.solve(method, work, task.start)
        )
    cells = readable(_best_cells(work, state.best.decisions, state.best.shares))
    return draft._replace(tables=readable(state.best.decisions)[None, : task.size], bins=cells[:, None])


@compiled
def _best_cells(work: WorkingSet, decisions: Rows, shares: PerSlot) -> AllCells:
    return assign_all(work, decisions, tolls_of(work, shares))


def with_networks(
    scene: Scene, draft: Draft, views: list[Tree], choice: int, has_cells: bool
) -> tuple[Scene, Draft, list[Any]]:
    """Each network starts from the nearest keys, under one of the readings of its view. Also returns the readers."""
    from doqjax.teams import network  # flax is slow to import.

    readers: list[Any] = [None] * len(views)
    inputs = list(readers)
    for at in (at for at, kind in enumerate(scene.kinds) if kind == "network"):
        readings = network.readings_of(views[at])
        readers[at] = network.Reader.fit(views[at], readings[min(choice, len(readings) - 1)])
        inputs[at] = jax.device_put(in_blocks(readers[at](views[at]), scene.work.weights.shape))
    scene = replace(scene, inputs=tuple(inputs))
    return scene, with_new_networks(scene, draft, has_cells), readers


def with_new_networks(scene: Scene, draft: Draft, has_cells: bool, attempt: int = 0) -> Draft:
    from doqjax.teams import network, training

    networks: list[Any] = [None] * len(scene.inputs)
    bins: Any = np.array(draft.bins)
    for at, inputs in enumerate(scene.inputs):
        if inputs is not None:
            seed = (noise.mix(np.atleast_1d(scene.work.seed), at + attempt * len(networks))[0] >> 1).astype(np.int32)
            networks[at] = network.first_params(inputs, bins[:, at] if has_cells else None, seed, size=scene.sizes[at])
            bins[:, at] = network.all_cells(networks[at], inputs)
    draft = draft._replace(bins=bins, networks=tuple(networks))
    return draft._replace(momenta=training.first_momenta(draft.networks, draft.tables))


def tables_like_keys(scene: Scene, draft: Draft) -> list[Tables]:
    """Where long entries have the shape of their senders' keys, as beams do: the keys, and their conjugates.

    A key is a mean over its cell, and so has far less noise than an entry that is fitted to the same states.
    """
    if not plan.follows_keys(scene):
        return []
    keys: Any = np.stack([np.resize(own["keys"], draft.tables.shape[1:]) for own in draft.networks])
    signs = np.repeat(np.array([1, -1], keys.dtype), keys.shape[-1] // 2)
    return [_project(scene.book, scene.work.model, tables) for tables in (keys, keys * signs)]


_project = compiled(Book.project)


def lloyd_labels(view: Tree, bins: Bins, weights: np.ndarray, size: int, width: int) -> np.ndarray:
    """The labels of k-means on a view that has bins."""
    rows = Layout.of(view, 1).ravel(view, np).astype(float)
    mass = np.bincount(bins.of_states, weights, bins.used) + 1e-12
    means = np.stack([np.bincount(bins.of_states, weights * column, bins.used) for column in rows.T], 1) / mass[:, None]
    labels = np.arange(bins.used) * size // bins.used
    for _ in range(LLOYD_STEPS):
        member = (labels == np.arange(size)[:, None]) * mass
        with np.errstate(invalid="ignore"):
            centres = member @ means / member.sum(1, keepdims=True)
        labels = np.nanargmin(((means[:, None] - centres) ** 2).sum(-1), 1)
    return np.pad(labels, (0, width - bins.used), "edge")
