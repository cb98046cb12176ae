"""One structure's way from a working set to trained tables."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from doqjax.engine.hardware import compiled, count
from doqjax.parts import rules, seeding, tuning
from doqjax.parts.batches import Batches
from doqjax.parts.code import Parts
from doqjax.parts.search import BeamSearch
from doqjax.parts.structure import Structure
from doqjax.parts.training import Progress, train
from doqjax.solvers.working_set import WorkingSet
from doqjax.trees import Scalar, Tree, held, replace, working_dtype

STRETCHES = (1.0, 1.1, 1.25, 2.0, 4.0)
"""Factors for the spread of the seeds. A beam search does better with wider tables than k-means gives, and a
projection can make far wider ones pay: on or off, at whatever power is left."""
JUDGES = 8
"""Batches on which they are compared."""


class Trainer:
    def __init__(self, work: WorkingSet, blocks: Tree, structure: Structure, states: int, width: int | None) -> None:
        """`blocks` holds the working set's states, and the user's optima or None."""
        decoder, smooth, unit, trials = held(structure.decoder), work.model.traits.smooth, work.unit, None
        if structure.kind == "rule":
            smooth &= rules.is_smooth(decoder)
            unit, *trials = rules.random_points(held(structure.space), decoder, work.seed)
            rules.check_inside(work.model, trials[1])
        self.data = Batches(work, blocks[0], blocks[1], unit, trials, tuning.batch_for(work.width), smooth)
        self.structure = structure
        self.plan = tuning.plan(work.model, structure, smooth, states, self.data.width, width)
        blank: Any = None
        self.code = Parts(blank, blank, decoder, structure.sizes)
        self.search = BeamSearch(blank, self.plan.screen, self.plan.training_width, self.plan.sweeps)

    def seeded(self) -> tuple[Progress, Array]:
        """The first tables, and their loss without a search."""
        data, sizes, masks = self.data, self.structure.sizes, self.structure.masks
        zeros: Any = np.zeros((len(sizes), max(sizes)), working_dtype())
        empty = replace(self.code, entries=np.zeros((*zeros.shape, len(data.unit)), zeros.dtype))
        batches = min(len(data), -(-self.plan.seeding_states // data.width))
        code, reach, loss, unseen = seeding.seed(data, empty, masks, batches=batches - batches % 2 * (batches > 8))
        step = np.zeros((), working_dtype(int))
        return Progress(code.centre, code.entries, masks, reach, zeros, zeros + 1, unseen, step), loss

    def trained(self, progress: Progress, rounds: int) -> tuple[Progress, Array]:
        """One round of a training that takes so many, and its loss."""
        return train(
            self.data, (self.code, self.search), progress, count(self.plan.steps), np.int32(rounds * self.plan.steps)
        )

    def loss(self, progress: Progress) -> Array:
        """On the last batches, which seeding reads last."""
        steps = min(JUDGES, self.plan.steps, len(self.data))
        still = progress._replace(step=np.asarray(len(self.data) - steps, working_dtype(int)))
        return train(self.data, (self.code, self.search), still, count(steps), np.int32(0))[1]

    def stretched(self, progress: Progress) -> Progress:
        """The tables with the best of `STRETCHES`."""
        first = int(self.structure.kind == "sum")
        tries = [self.loss(_stretched(progress, np.float32(f), sizes=self.code.sizes, first=first)) for f in STRETCHES]
        return _stretched(progress, _best(tries), sizes=self.code.sizes, first=first)

    def finished(self, progress: Progress) -> tuple[Parts, BeamSearch]:
        return progress.code(self.code), replace(_encoder(progress, self.search, self.data.unit), width=self.plan.width)


_encoder = compiled(Progress.encoder)


@compiled
def _best(losses: list[Array]) -> Array:
    return jnp.asarray(STRETCHES)[jnp.nan_to_num(jnp.stack(losses), nan=np.inf).argmin()]


@compiled
def _stretched(progress: Progress, factor: Scalar, *, sizes: tuple[int, ...], first: int) -> Progress:
    """Spread each table from part `first` on round its own mean."""
    entries, counts = progress.entries, np.array(sizes)[:, None, None]
    mean = jnp.where(np.arange(max(sizes))[:, None] < counts, entries, 0).sum(1, keepdims=True) / counts
    moved = progress.masks.free * (np.arange(len(sizes)) >= first)[:, None]
    return progress._replace(entries=entries + (factor - 1) * moved[:, None] * (entries - mean))
