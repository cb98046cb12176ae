"""The rounds of the default method. They depend on the sizes of the job alone."""

import functools
from typing import Any, NamedTuple, cast

import numpy as np

from doqjax.engine.sampling import FEW_STATES
from doqjax.solvers.driver import HISTORY
from doqjax.solvers.job import Job
from doqjax.trees import array_library, working_dtype

BEST, START, SCRATCH = range(3)


class Round(NamedTuple):
    blocks: int  # The blocks that judge this round.
    placing_blocks: int
    source: int = BEST  # Where the challenger comes from.
    drop: int = 0  # Decisions to relocate.
    luck: float = 2.0  # How far that choice strays from those that would be missed least.
    near: int = 0  # Whether they look around their old places.
    tries: int = 0  # Random steps within fixed cells.
    soft_steps: int = 0
    haste: float = 1.0  # The share of them that is taken where the cells stand apart.
    batch: int = 1  # Blocks in a soft step.
    heat: float = 0.0  # The first blur, over the loss.
    pace: float = 1.0  # Scales the soft steps.
    hard_steps: int = 0
    tolerance: float = 0.0
    chase: float = 0.0  # Give up on gains below this share of the lag behind the best.
    slack: float = 0.0  # The share of the loss by which the challenger may be worse, and still win.
    replaces: int = 0  # Whether the challenger wins regardless, as it must when the judges change.
    gain: float = 1e-4  # The share of the loss that counts as a gain.
    patience: int = HISTORY  # After this many rounds without one, go on at round `exit`.
    exit: int = 0
    last: int = 0


class _View:
    def __init__(self, row: Any) -> None:
        self._row = row

    def __getattr__(self, name: str) -> Any:
        return self._row[Round._fields.index(name)].astype(Round.__annotations__[name])


def read_round(row: Any) -> Round:
    """A table's row as a round. A field is read where it is used, which spares XLA a kernel for each."""
    return cast(Round, _View(row))


class _Sizes(NamedTuple):
    size: int
    blocks: int
    width: int
    dimension: int
    linked: bool
    black_box: bool
    warm: bool


def schedule(job: Job, stage: str, warm: bool, effort: float, max_steps: int | None, tolerance: float) -> Any:
    """The rounds as a table, with one column for each field of `Round`."""
    linked = job.goal.link is not None
    sizes = _Sizes(job.size, job.blocks, job.width, job.model.dimension, linked, job.model.trace.black_box, warm)
    smooth, rough = (_table(sizes, stage, effort, max_steps, tolerance, jumps) for jumps in (False, True))
    return array_library(job.jumps).where(job.jumps, rough, smooth)


@functools.lru_cache(64)
def _table(sizes: _Sizes, stage: str, effort: float, max_steps: int | None, tolerance: float, jumps: bool) -> Any:
    opening, search, finish = _rounds(sizes, stage, effort, tolerance, jumps)
    search = search[: HISTORY - len(opening) - len(finish)]
    rounds = opening + [this._replace(exit=len(opening) + len(search)) for this in search] + finish
    if max_steps is not None:
        rounds = _shorten(rounds, max_steps)
    table = np.zeros((HISTORY, len(Round._fields)), working_dtype())
    table[: len(rounds)] = [*rounds[:-1], rounds[-1]._replace(last=1)]
    return table


def _shorten(rounds: list[Round], steps: int) -> list[Round]:
    """Share `steps` among the rounds in proportion to their own."""
    share = min(1, steps / max(1, sum(this.soft_steps + this.hard_steps for this in rounds)))
    cut = []
    for this in rounds:
        soft, hard = int(this.soft_steps * share), int(this.hard_steps * share)
        cut.append(this._replace(soft_steps=soft, hard_steps=hard))
        steps -= soft + hard
    if share < 1:  # What the rounding left goes to the round that first sees all the states.
        at = max(range(len(cut)), key=lambda at: (cut[at].replaces, at))
        cut[at] = cut[at]._replace(hard_steps=cut[at].hard_steps + steps)
    return cut


def _rounds(
    sizes: _Sizes, stage: str, effort: float, tolerance: float, jumps: bool
) -> tuple[list[Round], list[Round], list[Round]]:
    """Rounds that seed, rounds that search for as long as that gains, and rounds on all the states."""
    size, everything = sizes.size, sizes.blocks
    longer = effort**0.5  # Effort goes half into more rounds and half into longer ones.

    def blocks(states: float) -> int:
        return int(np.clip(round(states / sizes.width), 1, everything))

    few = everything * sizes.width <= FEW_STATES
    sample = everything if few else blocks(max(8192, 384 * min(size, 128), 48 * size) * longer * (2 if jumps else 1))
    base = Round(sample, blocks(32 * size), batch=blocks(32 * size), hard_steps=8, tolerance=1e-3)
    if few:
        base = base._replace(placing_blocks=everything, hard_steps=30, tolerance=1e-4)
    passes = int(np.clip(64 * effort // everything, 1, 200))
    whole = Round(everything, everything, batch=base.batch, hard_steps=passes, tolerance=tolerance)
    if stage == "polish":
        return [], [], [whole._replace(source=START, placing_blocks=0, replaces=1, hard_steps=passes + 2)]
    if jumps:
        return _rough_rounds(sizes, stage, effort, base, whole)

    opening = [base._replace(source=START, replaces=1), base._replace(soft_steps=int(40 * longer), heat=8)]
    # With many decisions the sample has few states for each, and small gains would only fit their noise.
    relocation = base._replace(
        luck=0.2,
        placing_blocks=blocks(256 * min(size, 128)),
        gain=0.25 / min(size, 128),
        patience=8,
        hard_steps=20,
        chase=0.1,
        tolerance=0.05 / min(size, 64),
    )
    search = [relocation._replace(drop=1 + index % (1 + size // 64)) for index in range(np.clip(size, 3, 32))]
    if stage == "brief":
        return opening[:1], search[:2], []
    if few:
        # Few states make a rugged landscape, and cheap rounds.
        work = size * everything * sizes.width * (1 + sizes.dimension / 16)
        patience = np.clip(2**19 / work, 8 * size, 64 * size)
        search = _varied(base._replace(patience=int(patience * effort)), max(4, 2**25 * effort / work))
    elif effort > 1 or sizes.linked:
        count = (64 if sizes.linked and size <= 32 else 2 * len(search)) * longer
        search = [this._replace(patience=HISTORY) for this in search] + _varied(base._replace(hard_steps=20), count)

    # Soft steps see fresh states at each step, which makes them the cheap way to use a large working set.
    # They undo what the search fitted to its few states, and so may look worse on those.
    # Crowded cells in many dimensions settle slowly, but more than a few passes over the states only fit their noise.
    usual, most = 60 + 8 * min(size, 32), 2**22 / (base.batch * sizes.width)
    steps = min(usual * np.clip(size * sizes.dimension / 100 - 1.6, 1, 3.3), most)
    fresh = base._replace(soft_steps=int(steps * longer), haste=min(1, usual / steps), pace=3, hard_steps=0, slack=0.25)
    finish = [fresh, whole._replace(replaces=1)][few:]
    if sizes.warm:
        finish += [whole._replace(source=START, placing_blocks=base.placing_blocks)]
    return opening, search, finish


def _varied(base: Round, count: float) -> list[Round]:
    """A long search mixes relocations with reheating, shaking and fresh starts."""
    random, rounds = np.random.default_rng(0), []
    for kind in random.choice(4, int(min(count, HISTORY)), p=[0.45, 0.15, 0.25, 0.15]):
        heat, pace = np.exp(random.uniform(0, np.log([40, 6])))
        kinds = [
            base._replace(drop=1 + (random.random() < 0.3), soft_steps=int(random.choice([0, 10])), heat=heat / 4),
            base._replace(soft_steps=100, heat=heat / 3, pace=2 * pace),
            base._replace(soft_steps=3, heat=heat / 4, pace=pace),
            base._replace(source=SCRATCH, soft_steps=20, heat=heat),
        ]
        rounds.append(kinds[kind])
    return rounds


def _rough_rounds(
    sizes: _Sizes, stage: str, effort: float, base: Round, whole: Round
) -> tuple[list[Round], list[Round], list[Round]]:
    """Without a gradient to trust, decisions move by trying places near them."""
    base = base._replace(hard_steps=0, placing_blocks=base.blocks, tries=12)
    judges = min(whole.blocks, 3 * base.blocks)
    whole = whole._replace(blocks=judges, placing_blocks=judges, hard_steps=0)
    nearby = base._replace(drop=1, near=1, luck=100, tries=0)
    cycle = [base, *[nearby] * 4, base._replace(drop=1)]
    count = np.clip((1 if sizes.black_box else 2) * sizes.size, 4, 100) * effort
    search = cycle * (1 if stage == "brief" else int(min(count, HISTORY)))
    closing = [whole._replace(replaces=1), whole._replace(tries=12)]
    if not sizes.black_box and stage == "whole":
        closing += [whole._replace(drop=1, near=1, luck=100)] * min(2 * sizes.size, 16)
    if sizes.warm:
        closing += [whole._replace(source=START, placing_blocks=base.placing_blocks)]
    return [base._replace(source=START, replaces=1)], search, closing
