"""How large the parts are, how wide the searches, and how long the training. Each follows from what a score costs."""

from typing import NamedTuple

import numpy as np

from doqjax.engine.model import Model
from doqjax.engine.scoring import padded
from doqjax.parts.structure import Structure

TABLE_BITS = 10
"""Up to this many bits, one table is affordable, and nothing beats it."""
PART_BITS = 8
"""With a gradient, ranking so many entries costs less than scoring one. Larger parts need too many states."""
PLAIN_PART_BITS = 4
"""Without one, every entry is scored."""
CAUGHT_UP = {True: 13, False: 24}
"""With fewer bits, parts of those two sizes can lose more than the largest table, which is then the first part."""
STATES_PER_ENTRY = 16
"""With fewer states than this for each entry of all the tables, smaller parts do better on unseen states."""
FEWEST_STATES_PER_ENTRY = 2
"""With fewer than this, the tables would only hold copies of the states."""
BATCH = 256
"""States in a step: about one for each entry."""
ROUNDS = 16
"""Training reports its progress, and measures the entries' bends anew, so many times."""
VISITS = 2048
"""How often training meets each entry, if it can afford to."""
PASSES = 32
"""More passes over few states only fit their noise."""
SEEDING_WORK, TRAINING_WORK, ENCODING_WORK = 2**22, 2**32, 2**16
"""What seeding a part, training a code and encoding a state may cost. Scoring one decision costs its numbers.

A decision of 512 numbers then trains in about a minute, and encodes in under a millisecond.
"""
SHARING = 8
"""So many parts share that work. A longer code gets more in proportion."""
PLACES = 128
"""The places in all the parts of a search in training, beyond which it narrows."""
WIDTHS = {"slopes": (8, 48), "alone": (2, 8), "utility": (2, 8)}
"""The widest search in training and in use. Slopes make places cheap, and a second sweep does the work of many."""
NUMBERS_PER_BIT = 2
"""With more numbers than this in a decision for each bit, slices are too coarse to rival a sum."""
MOST_BITS_PER_NUMBER = 32
"""With more, a sum is as exact as the numbers are."""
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


def _filled(bits: int, most: int) -> tuple[int, ...]:
    """Parts of `most` bits, and one for the rest. One more bit then only adds to a code, and so loses no more."""
    return tuple(2 ** min(most, bits - start) for start in range(0, bits, most))


def sum_sizes(bits: int, states: int, smooth: bool) -> tuple[int, ...]:
    """The largest parts that these states can fill."""
    most = PART_BITS if smooth else PLAIN_PART_BITS
    options = [_filled(bits, each) for each in range(most, 1, -1)]
    if TABLE_BITS < bits < CAUGHT_UP[smooth]:
        options.insert(0, (2**TABLE_BITS, *_filled(bits - TABLE_BITS, most)))
    return next((sizes for sizes in options if sum(sizes) * STATES_PER_ENTRY <= states), options[-1])


def slice_sizes(bits: int, model: Model) -> tuple[int, ...] | None:
    """Parts for a decision that falls apart by itself: for each of its entries, if there are bits enough."""
    entries = sum(leaf.size for leaf in model.decision.leaves)
    if not bits / MOST_BITS_PER_NUMBER <= model.dimension <= NUMBERS_PER_BIT * bits:
        return None
    if bits < entries:
        return _split(bits, -(-bits // PLAIN_PART_BITS))
    return _split(bits, entries * -(-bits // (PLAIN_PART_BITS * entries)))


def batch_for(block: int) -> int:
    """A width near `BATCH` that covers a block of the working set with little overlap."""
    return min(block, padded(-(-block // max(1, round(block / BATCH)))))


def plan(model: Model, structure: Structure, smooth: bool, states: int, batch: int, width: int | None) -> Plan:
    # The first part of a sum is scored once for each state, and the others once for each place in the beam.
    slots = max(structure.sizes[structure.kind == "sum" :] or structure.sizes)
    numbers, largest = max(model.dimension, sum(structure.decoder.point.sizes)), max(structure.sizes)
    score = BLACK_BOX_COST if model.traits.black_box else numbers
    if structure.kind == "sum" and smooth:
        screen, sweeps, cost = "slopes", 1, score + slots / 16  # Ranking 16 entries takes as long as one number.
    elif structure.kind == "product" and slots > 2**PLAIN_PART_BITS and not model.traits.black_box:
        screen, sweeps, cost = "alone", 1, score + slots * model.effort
    else:
        # Parts that were chosen before the others were known get a second turn.
        sweeps = 1 if structure.kind == "sum" else 2
        screen, cost = "utility", sweeps * slots * score
    cost, widest = cost * min(len(structure.sizes), SHARING), WIDTHS[screen]
    width = width or int(np.clip(ENCODING_WORK / cost, 2, widest[1]))
    # Where every entry is scored the parts are small, and they settle sooner.
    work, seen = (
        TRAINING_WORK / (16 if screen == "utility" else 1),
        min(VISITS * max(slots, 32, min(largest, 2**PART_BITS)), PASSES * max(states, 1024)),
    )
    # More steps gain more than a wider search, which therefore gets only half of the work.
    training_width = min(width, max(2, int(min(work / (2 * seen * cost), widest[0], PLACES / len(structure.sizes)))))
    steps = min(seen, work / (cost * training_width)) / batch / ROUNDS
    seeding = min(VISITS * largest / 4, max(SEEDING_WORK / score, 16 * largest))
    return Plan(screen, sweeps, width, training_width, int(max(seeding, 2048)), max(2, round(steps)))
