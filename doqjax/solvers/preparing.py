"""Builds a working set: draws the states that stand for all, and solves them."""

import warnings
from typing import Any, NamedTuple

import jax
import numpy as np

from doqjax.codes import slots_for
from doqjax.engine.hardware import hardware
from doqjax.engine.model import Model
from doqjax.engine.states import States
from doqjax.objective import Objective
from doqjax.solvers import drawing
from doqjax.solvers.drawing import Draw, Pilot
from doqjax.solvers.optima import Search, exact_search, first_blocks, numerical_search, random_decisions, solve_blocks
from doqjax.solvers.tuning import FEW_STATES, enough_states
from doqjax.solvers.working_set import Census, WorkingSet, block_shape, calibrate
from doqjax.trees import Scalar, Tree, array_library, held, is_concrete, length, readable, working_dtype

MAX_BYTES = 2**28
"""The most that the states of a working set may take."""
SMALL = 2**22
"""So many numbers are quicker to copy than a program is to compile."""
SCREENED = 2**24
"""Numbers that are screened at once."""
COPIES = 1 / 8
"""Places that are added for copies of the states that matter most."""
QUICK_STEPS = 24
"""Steps of the search for each optimum where there are many states. The anchors are then optima already."""
SEARCHED_NUMBERS, FEWEST_SEARCHED = 2**13, 144
"""Where optima serve only as candidates, those of a block hold about so many numbers, but are no fewer than this."""
PILOTS = 4
"""Decisions that every state is scored with, to find those that stand out."""


class _Sizes(NamedTuple):
    kept: int  # The states that are drawn.
    is_whole: bool  # They are all the states, as they come.
    is_small: bool
    shape: tuple[int, int]  # Blocks, and places in each.
    searched: int  # The places in a block whose optima are searched for.
    solved: int  # The blocks that candidates come from.
    guides: bool  # U(g) only guides the choice of candidates, so that the other blocks need no search.


def _sizes(
    model: Model, objective: Objective, source: States, size: int, enough: int, wanted: int | None, exact: bool
) -> _Sizes:
    slots, numbers = _slots(model, objective, size), sum(source.layout.sizes)
    # Leaving out a few states would save little, and make the others' weights uneven.
    kept = min(source.count, wanted or (enough if source.count > 1.5 * enough else source.count))
    kept = min(kept, max(16 * size, MAX_BYTES // (4 * numbers)))
    is_whole = kept == source.count <= (wanted or FEW_STATES)
    block = 512 if model.traits.black_box else model.block(slots)
    if objective.link.ways > 1:  # Several arrays then hold a number for every pair.
        block = min(block, model.block(slots, dense=True), hardware().batch // 4)
    blocks, width = block_shape(kept if is_whole else int(kept * (1 + COPIES)), block)
    guides = objective.kind == "mean" and blocks > 2 and not exact
    searched = min(width, max(FEWEST_SEARCHED, SEARCHED_NUMBERS // model.dimension)) if guides else width
    solved = min(blocks, max(2, 256 * min(slots, 128) // width // (1 + guides), 8 * slots // searched))
    is_small = kept * numbers < SMALL * (4 if hardware().accelerator else 1)
    return _Sizes(kept, is_whole, is_small, (blocks, width), searched, solved, guides)


def _slots(model: Model, objective: Objective, size: int) -> int:
    return size if objective.link.factors else slots_for(model, size)


def prepare(
    model: Model,
    objective: Objective,
    source: States,
    given: States | None,
    members: Tree | None,
    size: int,
    seed: Scalar,
    wanted: int | None,
) -> tuple[WorkingSet, Draw]:
    """The working set for `size` decisions, of `wanted` states or a number that suits the problem."""
    slots = _slots(model, objective, size)
    # An encoder that weighs regret against prices must know U(g) itself. Where that is dear, anchors stand in for it.
    anchored = objective.kind != "mean" and (bool(objective.limits) or objective.link.ways > 1)
    search = exact_search(model, members, given is not None and not anchored)
    given = given if search and search.kind == "given" else None
    enough = enough_states(model, members, slots, objective.kind, search is not None)
    sizes = _sizes(model, objective, source, size, enough, wanted, search is not None)

    search, draw = _drawn(model, search, source, given, sizes, slots, seed)
    blocks, optima = _blocks(model, source, given, draw.rows, sizes.shape)
    blocks, count = jax.device_put(blocks), sizes.shape[0]
    search = search or _planned(model, blocks, sizes, slots, seed)

    stands_in = anchored and not search.is_exact(model)
    effort = first_blocks(count, count)._replace(
        thorough=np.int32(0 if stands_in else sizes.solved if sizes.guides else count)
    )
    # A large working set keeps only the optima that serve as candidates, unless derivatives could need them.
    lean = not sizes.is_small and (objective.kind == "mean" or search.kind == "closed")
    solved = solve_blocks(model, search, blocks, optima, effort, **({"kept": sizes.solved} if lean else {}))
    extras = None if members is None else model.decision.ravel(members, array_library(members))
    if extras is None and objective.has_costs:
        extras = random_decisions(model, blocks, seed, amount=128)[0]

    weights = jax.device_put(draw.weights.reshape(sizes.shape))
    fields, census = calibrate(
        model, objective, blocks, weights, solved._replace(start=None) if stands_in else solved, effort, extras
    )
    _check(Census(*map(readable, census)), search, model, sizes.kept)
    fields["rows"] = fields["rows"]._replace(prepared=solved.prepared)
    fields |= {"weights": weights, "optima": solved.decisions, "solved": np.int32(sizes.solved), "extras": extras}
    return WorkingSet(model, search=search, size=size, seed=seed, slots=slots, **fields), draw


def _blocks(model: Model, source: States, given: States | None, rows: Any, shape: tuple[int, int]) -> tuple[Tree, Any]:
    """States and given optima. Rows that do not fill the blocks are repeated."""
    rows = array_library(rows).resize(rows, shape)
    return held((source.rows(rows), given and model.decision.ravel(optima := given.rows(rows), array_library(optima))))


def _planned(model: Model, blocks: Tree, sizes: _Sizes, slots: int, seed: Scalar) -> Search:
    if sizes.shape[0] <= 2:
        return numerical_search(model, blocks, seed)
    anchors = int(np.clip(slots, 32, 256) if sizes.guides else np.clip(2 * slots, 128, 1024))
    return numerical_search(model, blocks, seed, steps=QUICK_STEPS, anchors=anchors, searched=sizes.searched)


def _drawn(
    model: Model, search: Search | None, source: States, given: States | None, sizes: _Sizes, slots: int, seed: Scalar
) -> tuple[Search | None, Draw]:
    """A state for each place, and the search for optima if drawing them needed one."""
    weights, (count, width) = held(source.weights), sizes.shape
    if sizes.is_whole or model.traits.black_box:
        source.check()
    if sizes.is_whole:
        ones = np.ones(sizes.kept, working_dtype())
        draw = Draw(np.arange(sizes.kept), ones if weights is None else weights, ones)
    else:
        ordinary = drawing.by_weight(source.count, weights, width, seed)
        # A small working set lends its shape to the pilot, which then needs no program of its own.
        blocks, optima = _blocks(model, source, given, ordinary, (count if sizes.is_small else 1, width))
        search = search or _planned(model, blocks, sizes, slots, seed)
        draw = _screened(_pilot(model, search, blocks, optima), source, sizes.kept, seed)
    return search, drawing.dealt(draw, count * width, seed)


def _pilot(model: Model, search: Search, blocks: Tree, given: Any) -> Pilot:
    """The optima of a few ordinary states, which fill the first of `blocks`."""
    states = jax.tree.map(lambda leaf: readable(leaf)[0], blocks)
    if model.traits.black_box:
        return Pilot(model, None, states)
    if search.kind == "numerical":
        return Pilot(model, readable(search.anchors)[:PILOTS], states)
    optima = solve_blocks(model, search, blocks, given, first_blocks(1, length(blocks))).decisions
    return Pilot(model, readable(optima)[0, :, :PILOTS].T, states)


def _screened(pilot: Pilot, source: States, amount: int, seed: Scalar) -> Draw:
    draws = []
    for rows, chunk in source.chunks(SCREENED):
        weights = None if source.weights is None else source.weights[rows]
        share = max(1, amount * length(chunk) // source.count)
        draws.append((rows.start, drawing.screen(pilot, held(chunk), held(weights), None, seed, amount=share)))
    return drawing.joined(draws)


def _check(census: Census, search: Search, model: Model, states: int) -> None:
    if not is_concrete(census):
        return
    if census.undefined:
        where = "at every decision tried"
        if search.kind in ("given", "closed") or model.optimum_is == "value":
            where = "according to " + ("optima=" if search.kind == "given" else "the problem's optimum")
        raise ValueError(f"for some of the states the best utility is NaN or infinite {where}")
    if census.live == 0:
        raise ValueError('U(g) is 0 for every state, so a relative loss has no meaning: use objective="mean"')
    if states >= 100 and census.leverage > 0.3:
        warnings.warn(
            f"U(g) comes so near 0 that one state carries {census.leverage:.0%} of the weight 1/|U(g)|. "
            'Unless the utility shrinks with it, objective="mean" will serve better.',
            stacklevel=5,
        )
