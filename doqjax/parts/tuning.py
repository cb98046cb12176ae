"""How large the parts are, how wide the searches, and how long the training. Each follows from what a score costs."""

import os
from typing import NamedTuple

import numpy as np

from doqjax.engine.model import Model
from doqjax.parts.structure import Structure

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
SEEDING_WORK, TRAINING_WORK, ENCODING_WORK = 2**22, 3e8, 2**12
"""What each may spend on one part, counted in the numbers of the decisions that it scores. Encoding is of one state."""
WIDEST = 32
NUMBERS_PER_BIT = 2
"""With more numbers than this in a decision for each bit, slices are too coarse to rival a sum."""
BLACK_BOX_COST = 1000
"""A call of Python code, in the same units."""


class Plan(NamedTuple):
    screen: str
    sweeps: int
    width: int  # Of the finished encoder.
    training_width: int
    seeding_states: int
    steps: int  # In each round.


def _split(bits: int, parts: int) -> tuple[int, ...]:
    """The sizes of so many parts, as equal as can be."""
    return tuple(2 ** (bits // parts + (part < bits % parts)) for part in range(parts))


def sum_sizes(bits: int, states: int, smooth: bool) -> tuple[int, ...]:
    """The largest parts that these states can fill."""
    options = [_split(bits, -(-bits // most)) for most in range(PART_BITS if smooth else PLAIN_PART_BITS, 1, -1)]
    return next((sizes for sizes in options if sum(sizes) * STATES_PER_ENTRY <= states), options[-1])


def slice_sizes(bits: int, model: Model) -> tuple[int, ...] | None:
    """Parts for a decision that falls apart by itself: for each of its entries, if there are bits enough."""
    entries = sum(leaf.size for leaf in model.decision.leaves)
    if model.dimension > NUMBERS_PER_BIT * bits:
        return None
    if bits < entries:
        return _split(bits, -(-bits // PLAIN_PART_BITS))
    return _split(bits, entries * -(-bits // (PLAIN_PART_BITS * entries)))


def _power_of_two(number: float, most: int) -> int:
    return int(2 ** np.round(np.log2(np.clip(number, 1, most))))


def plan(model: Model, structure: Structure, smooth: bool, states: int, width: int | None) -> Plan:
    slots, numbers = max(structure.sizes), max(model.dimension, sum(structure.decoder.point.sizes))
    score = BLACK_BOX_COST if model.traits.black_box else numbers
    if structure.kind == "sum" and smooth:
        screen, sweeps, cost = "slopes", 1, score + slots / 16  # Ranking 16 entries takes as long as one number.
    elif structure.kind == "product" and slots > 2**PLAIN_PART_BITS and not model.traits.black_box:
        screen, sweeps, cost = "alone", 1, score + slots * model.effort
    else:
        # Parts that were chosen before the others were known get a second turn.
        sweeps = 1 if structure.kind == "sum" else 2
        screen, cost = "utility", sweeps * slots * score
    width = width or max(2, _power_of_two(ENCODING_WORK / cost, WIDEST))
    seen = min(VISITS * max(slots, 32), PASSES * max(states, 1024))
    training_width = _power_of_two(TRAINING_WORK / (seen * cost), min(width, 8 if screen == "slopes" else 2))
    training_width = int(os.environ.get("TW", training_width))
    seen = min(seen, TRAINING_WORK / (cost * training_width) / (8 if screen == "utility" else 1))
    seen = float(os.environ.get("SEEN", seen))
    seeding = min(VISITS * slots / 4, max(SEEDING_WORK / score, 16 * slots))
    steps = max(2, round(seen / min(BATCH, states) / ROUNDS))
    return Plan(screen, sweeps, width, training_width, int(max(seeding, 2048)), steps)
