"""The stages of the default method, and the numbers that size them. They depend on a job's sizes alone.

`python -m benchmarks ablation` measures what each stage is worth.
"""

import dataclasses
import functools
from typing import Any, TypeVar

import jax
import numpy as np

from doqjax.engine.hardware import Count, Hardware, count
from doqjax.engine.model import Model
from doqjax.solvers.driver import HISTORY
from doqjax.solvers.hard import Hard
from doqjax.solvers.probing import Probing
from doqjax.solvers.rounds import Move, Stage, Terms
from doqjax.solvers.seeding import WAVES, Seeding
from doqjax.solvers.soft import Soft
from doqjax.trees import Tree, length, working_dtype

T = TypeVar("T")

FEW_STATES = 10_000
"""Up to this, every round uses all the states, and the loss on them has many local minima."""
MOST_STATES = 2**20
"""The largest working set. More states than that change a design by less than 0.1%."""
BATCH, THINNEST_BATCH = 32, 4
"""States for each decision in a soft step. More only cost time, and fewer leave too many cells empty."""
SAMPLE, THINNEST_SAMPLE = 384, 24
"""States for each decision that judge a round. The most tell a gain of 1% of one cell's loss from noise."""
DEAR = 100
"""A state is dear if scoring it with all the decisions costs more than so many scores of a small utility.

Beyond that, each stage sees fewer states, since the same share of the loss then costs far more time.
"""
TOO_DEAR = 5000
"""At this dearness, that of about 6,000 decisions, one relocation costs as much as all the soft steps."""
SOFT_STATES, FEWEST_SOFT_STATES = 2**22, 10**6
"""What the soft steps see in all. Many passes over the states would only fit their noise."""
LEAST_HEAT, MOST_HEAT, PACE = 0.2, 1.5, 3.0
"""For the soft steps. A little blur evens out a chain of cells, and more lets crowded cells slide past each other."""
RESTARTS, RESTARTED = 6, 128
"""Fresh starts over a link, for up to so many decisions. With more, a random numbering seldom beats the first."""
MOVES = 16
"""The moves that a stage draws from."""


def enough_states(model: Model, members: Tree | None, slots: int, objective: str, exact: bool) -> int:
    """The size of a working set. It is smaller where each state's U(g) is dear."""
    if model.traits.black_box:
        return 4096
    if members is not None:
        return min(2**18, max(2**15, 2**27 // length(members)))
    return min(MOST_STATES, max(32, slots) * (8192 if exact else 4096 if objective == "mean" else 2048))


@dataclasses.dataclass(frozen=True)
class Plan:
    """Each of the public methods returns one stage."""

    size: int
    slots: int
    blocks: int
    width: int
    dimension: int
    cost: float  # Of one score, in units of a small utility's.
    projection: float  # The cost of projecting one decision.
    smooth: bool
    black_box: bool
    linked: bool
    quadratic: bool  # The utility measures long distances, so that a hard step lands on each cell's best decision.
    hardware: Hardware
    effort: float
    tolerance: float
    max_steps: int | None
    dtype: Any

    @property
    def few(self) -> bool:
        return self.blocks * self.width <= 1.05 * FEW_STATES

    @property
    def dearness(self) -> float:
        """1 for states that are cheap to score, and more for dear ones."""
        # Over a link every decision is scored at every state, and the link then mixes the scores.
        cost = self.cost + 1 + np.log2(self.size) / 8 if self.linked else self.cost
        return max(1.0, (self.size * cost / DEAR / self.hardware.speed) ** 2 / self.effort)

    def seed(self) -> Stage:
        """Fill the empty slots greedily, and take a few hard steps."""
        return self._stage([Move()], Terms(from_start=True, slack=np.inf), waves=WAVES)

    def relocate(self, rounds: float = 32) -> Stage:
        """Move the decisions that are missed least to where they gain most, for as long as that pays."""
        moves = [Move(relocated=1 + index % (1 + self.size // 64), luck=0.2) for index in range(MOVES)]
        # With many decisions the sample has few states for each, and small gains would only fit their noise.
        gain, patience = 0.25 / min(self.size, 128), max(2, round(np.clip(self.size / 2, 8, 16) / self.dearness**2))
        terms = Terms(rounds=min(max(3, self.size), rounds) * self._longer, gain=gain, patience=patience)
        hard = self._hard(21, self._sample, 0.05 / min(self.size, 64))._replace(chase=0.1, stalls=2)
        return self._stage(moves, terms, hard=hard, judges=self._sample, rivals=True)

    def restart(self) -> Stage:
        """Over a link, the first numbering decides which of many arrangements the decisions settle in."""
        moves = [Move(self.size, soft_steps=30, heat=1.0, pace=4.0)] * 2 + [Move(soft_steps=30, heat=4.0, pace=8.0)]
        terms = Terms(rounds=max(3, RESTARTS / self.dearness))
        return self._stage(moves, terms, hard=self._hard(8, self._sample, 1e-3), waves=WAVES, rivals=True)

    def rearrange(self) -> Stage:
        """Many decisions over a link gain most from taking turns between swaps of indices and a few soft steps."""
        terms = Terms(rounds=(np.log2(self.size) - 4) * self._longer, slack=np.inf)
        hard = self._hard(1, self._batch, 0)
        return self._stage([Move(soft_steps=8, pace=4.0)], terms, hard=hard, judges=self._sample)

    def explore(self) -> Stage:
        """A long search that mixes relocations with reheating, shaking and fresh starts."""
        heats, paces = np.geomspace(0.5, 10, 4), np.geomspace(1.2, 5, 4)[[2, 0, 3, 1]]
        moves = [Move(1 + (k > 4), soft_steps=10 * (k % 2), heat=heats[k % 4] / 4) for k in range(7)]
        moves += [
            Move(soft_steps=100, heat=heat / 3, pace=2 * pace) for heat, pace in zip(heats[1:], paces, strict=False)
        ]
        moves += [Move(soft_steps=3, heat=heat / 4, pace=pace) for heat, pace in zip(heats, paces, strict=True)]
        moves += [Move(self.size, soft_steps=20, heat=heat) for heat in heats[1::2]]
        work = self.size * self._sample * self.width * self.cost + 8 * self.slots * self.projection
        rounds = max(4, 2**25 * self.effort / work) if self.few else 24 * self.effort**0.75
        patience = np.clip(2**19 / work, 8 * self.size, 64 * self.size) * self.effort
        terms = Terms(rounds=min(rounds, HISTORY - 200), gain=1e-4, patience=patience)
        return self._stage(moves, terms, waves=WAVES, rivals=True)

    def anneal(self) -> Stage:
        """Soft steps see fresh states at each step, which makes them the cheap way to use a large working set.

        They undo what the search fitted to its sample, and so may look worse on it.
        """
        # Crowded cells in many dimensions settle slowly.
        crowding = np.clip(self.size * self.dimension / 230 - 1.1, 0, 1)
        wanted = (60 + 8 * min(self.size, 32)) * (1 + 2.3 * crowding)
        steps = min(wanted, self._soft_states / (self._batch * self.width)) * self._longer
        # With few decisions for each dimension every cell touches every other, and they need the most blur.
        heat = np.clip(2.5 * crowding * self.dimension / self.size, LEAST_HEAT, MOST_HEAT)
        move = Move(soft_steps=int(steps), heat=heat, pace=PACE * (1 + 1.5 * crowding))
        return self._stage([move], Terms(slack=0.25 * self.dearness), hard=self._hard(1, self._sample, 0))

    def hard_finish(self, terms: Terms = Terms(slack=np.inf)) -> Stage:  # noqa: B008
        """Hard steps on all the states."""
        is_worth_two = self.quadratic or self.size <= 8  # A second step is exact for the one, and cheap for the other.
        passes = int(np.clip(64 * self.effort // self.blocks, 1 + is_worth_two, 200)) + 1
        return self._stage(
            [Move()],
            terms,
            hard=self._hard(passes + 2 * terms.from_start, self.blocks, self.tolerance),
            waves=WAVES * terms.from_start,
        )

    @functools.lru_cache(64)  # noqa: B019
    def whole(self, warm: bool) -> tuple[Stage, ...]:
        """The default method. A design that was given a start ends by making sure that it is no worse."""
        stages = [self.seed()]
        if not self.few and self.dearness <= TOO_DEAR:
            stages += self._over_a_link() if self.linked else [self.relocate()]
        stages += [self.explore()] if self.few or self.effort > 1 else []
        stages += [] if self.few else [self.anneal()]
        stages += [self.hard_finish()] if self.few or warm or self.dearness < 2 or self.quadratic else []
        return ended(stages + [self.hard_finish(Terms(from_start=True))] * warm)

    @functools.lru_cache(64)  # noqa: B019
    def brief(self) -> tuple[Stage, ...]:
        """A short search near the start."""
        return ended([self.seed(), self.relocate(rounds=2)])

    @functools.lru_cache(64)  # noqa: B019
    def polish(self) -> tuple[Stage, ...]:
        return ended([self.hard_finish(Terms(from_start=True, slack=np.inf))])

    def _over_a_link(self) -> list[Stage]:
        """The numbering matters more there than relocations do."""
        if self.size <= RESTARTED:
            return [self.restart(), self.relocate(rounds=3)]
        return [self.rearrange(), self.relocate(rounds=2)] if self.smooth else [self.relocate()]

    @property
    def _longer(self) -> float:
        return self.effort**0.5  # Effort goes half into more rounds and half into longer ones.

    def _blocks(self, states: float) -> int:
        return int(np.clip(round(states / self.width), 1, self.blocks))

    @property
    def _sample(self) -> int:
        states = max(
            8192 if self.dearness < 100 else 2048,
            SAMPLE * min(self.size, 128) / self.dearness,
            THINNEST_SAMPLE * self.size,
        )
        return self.blocks if self.few else self._blocks(states * self._longer * (1 if self.smooth else 2))

    @property
    def _soft_states(self) -> float:
        fewest = min(FEWEST_SOFT_STATES, 5 * self.blocks * self.width)
        return max(SOFT_STATES / self.dearness**2, fewest, 50 * THINNEST_BATCH * self.size)

    @property
    def _batch(self) -> int:
        """The blocks in a soft step. Where states are dear, more steps beat larger ones."""
        return self._blocks(np.clip(self._soft_states / 200, THINNEST_BATCH * self.size, BATCH * self.size))

    def _hard(self, passes: int, blocks: int, tolerance: float) -> Hard:
        return Hard(count(passes), count(blocks), tolerance)

    def _stage(
        self,
        moves: list[Move],
        terms: Terms,
        *,
        hard: Hard | None = None,
        waves: int = 2,
        judges: int = 0,
        rivals: bool = False,
    ) -> Stage:
        hard = hard or (
            self._hard(31, self._sample, 1e-4)
            if self.few
            else self._hard(9 if self.dearness < 2 else 5, self._sample, 1e-3)
        )
        judges = judges or (self.blocks if self.few else self._batch)
        # A CPU stops as soon as the slots are full, and an accelerator takes as many waves as it is told.
        seeding = Seeding(count(min(max(waves, 1), self.slots) if self.hardware.accelerator else WAVES), count(judges))
        soft = Soft(count(max(move.soft_steps for move in moves)), count(self._batch))
        probing = Probing(count((12 if self.black_box else 24) * self._longer), hard.blocks)
        # Rivals share the memory of one block.
        side_by_side = (
            max(1, min(self.hardware.rivals, int(self.hardware.values / (8 * self.slots * self.width * self.cost))))
            if rivals
            else 1
        )
        terms = terms._replace(
            rounds=-(-terms.rounds // side_by_side),
            patience=-(-terms.patience // side_by_side),
            max_steps=self.max_steps or 2**30,
        )
        stacked = Move(*map(np.array, zip(*(_typed(moves[k % len(moves)]) for k in range(MOVES)), strict=True)))
        return Stage(
            stacked, seeding, soft, probing, _typed(hard), _typed(terms), np.arange(side_by_side, dtype=np.uint32)
        )


def _typed(fields: T) -> T:
    """Plain numbers as arrays of one type, so that all the stages share a program."""

    def typed(value: Count) -> Any:
        return (
            value
            if isinstance(value, np.int32)
            else np.asarray(value, bool if isinstance(value, bool) else working_dtype())
        )

    return jax.tree.map(typed, fields)


def ended(stages: list[Stage]) -> tuple[Stage, ...]:
    return (*stages[:-1], stages[-1]._replace(terms=stages[-1].terms._replace(last=np.array(True))))
