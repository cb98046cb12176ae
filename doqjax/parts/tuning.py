"""How large the parts are, how wide the searches, and how long the training. Each follows from what a score costs."""

import os
from typing import NamedTuple

import numpy as np

from doqjax.engine.model import Model
from doqjax.parts.structure import Structure, split_bits

TABLE_BITS = 10
"""Up to this many bits, one table is affordable, and nothing beats it."""
PART_BITS = 8
"""With a gradient, ranking so many entries costs less than scoring one. Larger parts need too many states."""
PLAIN_PART_BITS = 4
"""Without one, every entry is scored."""
STATES_PER_ENTRY = 16
"""With fewer states than this for each entry of all the tables, smaller parts do better on unseen states."""
FEWEST_STATES_PER_ENTRY = 2
"""With fewer than this, the tables would only hold copies of the states."""
BATCH = 240
"""States in a step: about one for each entry, and an odd number of cache lines."""
ROUNDS = 16
VISITS = 2048
"""How often training meets each entry, if it can afford to."""
PASSES = 32
"""More passes over few states only fit their noise."""
TRAINING_WORK, ENCODING_WORK = 6e8, 4e3
"""What training may spend on each part, and encoding on each part of one state, in scores of one number."""
WIDEST = 32
BLACK_BOX_COST = 1000
"""A call of Python code, in the same units."""


class Plan(NamedTuple):
    screen: str
    sweeps: int
    width: int  # Of the finished encoder.
    training_width: int
    steps: int  # In each round.


def sizes_for(bits: int, states: int, smooth: bool) -> tuple[int, ...]:
    """The largest parts that these states can fill."""
    options = [split_bits(bits, most) for most in range(int(os.environ.get("PB", PART_BITS)) if smooth else PLAIN_PART_BITS, 1, -1)]
    return next((sizes for sizes in options if sum(sizes) * STATES_PER_ENTRY <= states), options[-1])


def _power_of_two(number: float, most: int) -> int:
    return int(2 ** np.floor(np.log2(np.clip(number, 1, most))))


def plan(model: Model, structure: Structure, smooth: bool, states: int, width: int | None) -> Plan:
    slots = max(structure.sizes)
    score = BLACK_BOX_COST if model.traits.black_box else max(model.dimension, sum(structure.decoder.point.sizes))
    if structure.kind == "sum" and smooth:
        screen, sweeps, cost = "slopes", 1, score + slots / 16
    elif structure.kind == "product" and slots > 2**PLAIN_PART_BITS:
        screen, sweeps, cost = "alone", 1, score + slots * model.effort
    else:
        sweeps = 1 if structure.kind == "sum" else 2
        screen, cost = "utility", sweeps * slots * score / 4
    if "SCREEN" in os.environ: screen = os.environ["SCREEN"]
    width = width or _power_of_two(ENCODING_WORK / cost, WIDEST)
    seen = min(VISITS * max(slots, 64), PASSES * max(states, 1024))
    training_width = int(os.environ.get("TW", _power_of_two(TRAINING_WORK / (seen * cost), min(width, WIDEST // 4))))
    seen = float(os.environ.get("SEEN", min(seen, TRAINING_WORK / (cost * training_width))))
    return Plan(screen, sweeps, width, training_width, max(2, round(seen / min(BATCH, states) / ROUNDS)))
