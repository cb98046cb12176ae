"""The rounds of the default method. They depend on the sizes of the job alone."""

from typing import Any, NamedTuple

import numpy as np

from doqjax.solvers.driver import HISTORY
from doqjax.solvers.job import Job
from doqjax.trees import array_library, working_dtype
import os, json

BEST, START, SCRATCH = range(3)
O=json.loads(os.environ.get("O","{}"))


class Round(NamedTuple):
    blocks: int  # The blocks that judge this round.
    placing_blocks: int
    source: int = BEST  # Where the challenger comes from.
    drop: int = 0  # Decisions to relocate.
    near: int = 0  # Whether they look around their old places.
    tries: int = 0  # Random steps within fixed cells.
    soft_steps: int = 0
    batch: int = 1  # Blocks in a soft step.
    heat: float = 0.0  # The first blur, over the loss.
    pace: float = 1.0  # Scales the soft steps.
    hard_steps: int = 0
    tolerance: float = 0.0
    replace: int = 0  # Whether the challenger wins regardless, as it must when the judges change.
    last: int = 0


def schedule(job: Job, stage: str, given: int, effort: float, max_steps: int | None, tolerance: float) -> Any:
    """The rounds as a table, with one column for each field of `Round`."""
    plans = [_rounds(job, stage, given, effort, tolerance, jumps) for jumps in (False, True)]
    smooth, rough = (_table(plan, max_steps) for plan in plans)
    return array_library(job.jumps).where(job.jumps, rough, smooth)


def _rounds(job: Job, stage: str, given: int, effort: float, tolerance: float, jumps: bool) -> list[Round]:
    size, everything = job.size, job.blocks

    def blocks(states: float) -> int:
        return int(np.clip(round(states / job.width), 1, everything))

    sample = blocks(max(O.get('S',4096), O.get('SM',256) * size) * effort**0.5)
    base = Round(sample, blocks(64 * size), batch=blocks(32 * size), hard_steps=O.get('h',12), tolerance=O.get('t',1e-3))
    rounds = [base._replace(source=START, replace=1, hard_steps=20)]
    rounds += [base._replace(soft_steps=O.get('soft',100), heat=O.get('heat',2),pace=O.get('pace',1))]
    rounds += [base._replace(drop=1)] * O.get('R',12)
    rounds += [base._replace(blocks=everything,soft_steps=O.get('soft2',100), heat=O.get('heat2',0),pace=O.get('pace2',1), hard_steps=O.get('fin',6),replace=1,tolerance=tolerance)]
    return rounds


def _table(rounds: list[Round], max_steps: int | None) -> np.ndarray:
    left = np.inf if max_steps is None else max_steps
    table = np.zeros((HISTORY, len(Round._fields)), working_dtype())
    for index, this in enumerate(rounds):
        soft = min(this.soft_steps, left)
        hard = min(this.hard_steps, left - soft)
        left -= soft + hard
        last = index == len(rounds) - 1 or left <= 0
        table[index] = this._replace(soft_steps=soft, hard_steps=hard, last=last)
        if last:
            break
    return table
