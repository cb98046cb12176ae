"""The stages of a team's design, and the numbers that size them. They depend on a job's sizes alone."""

import functools
import math
from typing import Any

import jax
import numpy as np

from doqjax.engine.hardware import count
from doqjax.methods import Alternating, Annealing
from doqjax.teams.book import LONG
from doqjax.teams.scene import BATCH, LISTED, SAMPLED, Scene
from doqjax.teams.turns import Stage
from doqjax.teams.views import CATEGORIES
from doqjax.trees import working_dtype

STATES, STATES_PER_ENTRY = 2**17, 256
"""The size of a working set. It is twice that with limits, which are met only on it, and for long views."""
SAMPLE, SAMPLE_PER_ENTRY = 4096, 32
"""The states on which a start is improved before it is judged."""
STATES_PER_NUMBER = 4
"""With fewer states for each of its numbers, a table fits their noise."""
SEARCH = 2**27
"""Scores of a small utility that go into the search for a start. They take about half a second."""
MOST_STARTS, BIN_COST = 512, 256
"""A start on few states is cheap. Labelling one bin takes as long as BIN_COST scores."""
TRAINING, LONG_TRAINING = 2000, 10000
"""Steps for networks that read a few numbers, and for those that read 64 or more."""
MOST_TRAINING = 2**18
"""Steps times indices. With many indices a step is dear, and k-means leaves little to gain."""
STARTS, WARM = 5, 0.7
"""Of a long training, and how far each has come when the best is chosen. One in four ends several percent lower."""
TURNS = 8
"""They take a start close enough to its optimum to compare it with others."""


def _stage(
    scene: Scene, rounds: float, turns: int = 1, states: float = np.inf, training: float = 0, **terms: Any
) -> Stage:
    work, bins, shakes = scene.work, max(1, int(scene.used.max())), terms.get("shakes")
    numbers = {
        "rounds": max(1, int(rounds)),
        "begin": 1,
        "end": 1,
        "shakes": 0,
        "gain": 0,
        "movement": -1,
        "patience": 4,
    }
    flags = {"refits": True, "moves_code": True, "tightens": False}
    return Stage(
        turns=count(turns),
        blocks=count(np.clip(round(min(states / work.width, work.blocks)), 1, None)),
        groups=count(min(bins, max(CATEGORIES, 16 * max(scene.sizes))) if shakes else bins),
        tries=count(6 if shakes or work.model.traits.black_box else 12),
        training=count(np.ceil(training * ("network" in scene.kinds))),
        **{name: np.asarray(terms.get(name, value), working_dtype()) for name, value in numbers.items()},
        **{name: np.asarray(terms.get(name, value)) for name, value in flags.items()},
    )


def _sample(scene: Scene) -> int:
    return max(SAMPLE, SAMPLE_PER_ENTRY * scene.book.length)


def follows_keys(scene: Scene) -> bool:
    """Whether each sender's entries are long, and as long as the complex view that its keys match."""
    book, numbers = scene.book, scene.book.unit.shape[1]
    waves = [inputs and inputs.waves for inputs in scene.inputs]
    return not book.is_joint and numbers > LONG and all(own is not None and own.shape[-1] == numbers for own in waves)


def trial(scene: Scene, has_code: bool) -> Stage:
    """A quick fit of the code, which shows what some cells are worth."""
    return _stage(scene, 1, states=4 * max(SAMPLE, _sample(scene) // 2), moves_code=not has_code)


def _training(scene: Scene, method: Any) -> float:
    read = max(sum(math.prod(leaf.shape[2:]) for leaf in jax.tree.leaves(inputs)) for inputs in scene.inputs)
    steps = min(np.clip(LONG_TRAINING * read / 64, TRAINING, LONG_TRAINING), MOST_TRAINING / max(scene.sizes))
    return min(steps * getattr(method, "effort", 1.0), getattr(method, "max_steps", None) or np.inf)


def tryouts(scene: Scene, method: Any, has_code: bool) -> list[Stage]:
    """A short training for each of several starts, where the networks have many ways to share out their views."""
    steps, is_free = _training(scene, method), not (has_code or scene.work.objective.limits)
    if is_free and set(scene.kinds) == {"network"} and steps > LONG_TRAINING * 0.75 and isinstance(method, Annealing):
        return [_stage(scene, 1, training=steps / (2 * STARTS), begin=0, end=WARM)] * STARTS
    return []


def plan(scene: Scene, method: Any, has_code: bool) -> list[Stage]:
    """`has_code` says that the design starts from decisions, to which the encoders are fitted first."""
    work, effort, limited = scene.work, getattr(method, "effort", 1.0), bool(scene.work.objective.limits)
    learns, stage = "network" in scene.kinds, functools.partial(_stage, scene)
    steps = _training(scene, method)
    if isinstance(method, Alternating):
        first = stage(1, training=TRAINING / 2, begin=0, end=0.9, moves_code=not has_code, shakes=2 * (not has_code))
        return [first, stage(method.max_steps, training=200, begin=0.9, movement=method.tolerance, patience=1)]

    if (
        follows_keys(scene)
        and not limited
        and work.weights.size < STATES_PER_NUMBER * scene.book.candidates.shape[-1] * scene.book.length
    ):
        # One pass of soft steps fits no noise. The first round keeps the start, in case it is better.
        return [stage(1, refits=False), stage(1, training=work.weights.size / BATCH, begin=0.5, refits=False)]

    stages = [stage(1, training=steps / 8, begin=0, end=0.1, moves_code=False)] * has_code
    if "bins" in scene.kinds:
        sample = _sample(scene)
        outcomes = 1 if scene.links is None else math.prod(scene.sizes) if math.prod(scene.sizes) <= LISTED else SAMPLED
        scores = sum(scene.sizes) + 6 * len(scene.book.unit) * outcomes
        cost = (TURNS * min(sample, work.weights.size) * scores + work.weights.size * outcomes) * work.model.effort
        cost = cost * (1 + len(scene.costs)) + TURNS * BIN_COST * np.minimum(scene.used, CATEGORIES).sum()
        starts = np.clip(SEARCH / cost / (1000 if work.model.traits.black_box else 1), 4, MOST_STARTS) * effort
        stages += [stage(1, 4 * TURNS if limited else TURNS, sample, shakes=2)]
        if not learns:
            stages += [stage(starts / 2, TURNS, sample, shakes=2, patience=np.inf)]
            stages += [stage(starts / 2, TURNS, sample, shakes=1, patience=np.inf)]
    if learns:
        was_warmed = bool(tryouts(scene, method, has_code))
        rounds = 48 if limited else 4 if work.model.traits.smooth else 16
        stages += [
            stage(rounds, training=steps / rounds, begin=0.1 * has_code + WARM / 2 * was_warmed, end=1),
            stage(12 if limited else 1, training=20 * limited),
        ]
    else:
        stages += [stage(60 * effort**0.5, gain=getattr(method, "tolerance", 0) * 3)]
    return stages + [stage(60, training=20, tightens=True)] * limited
