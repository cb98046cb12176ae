"""What each stage and setting of the default method is worth, on generated problems that it was not tuned on."""

import dataclasses
import warnings

import jax
import numpy as np

import doqjax as doq
from benchmarks.generator import generate
from benchmarks.harness import header, row, timed
from doqjax.solvers import tuning
from doqjax.solvers.rounds import play


def without(*names):
    def edit(plan, stages):
        dropped = [jax.tree.leaves(getattr(plan, name)()._replace(terms=None)) for name in names]
        return [
            s
            for s in stages
            if not any(all(map(np.array_equal, jax.tree.leaves(s._replace(terms=None)), d)) for d in dropped)
        ]

    return edit


def cold(_, stages):
    return [stage._replace(moves=stage.moves._replace(heat=0 * stage.moves.heat)) for stage in stages]


def unhurried(_, stages):
    return [stage._replace(hard=stage.hard._replace(chase=0 * stage.hard.chase)) for stage in stages]


def unprobed(_, stages):
    return [stage._replace(probing=stage.probing._replace(steps=np.int32(0))) for stage in stages]


EDITS = {
    "Relocating": without("relocate"),
    "Exploring": without("explore"),
    "Annealing": without("anneal"),
    "The hard finish": without("hard_finish"),
    "Blur": cold,
    "Giving up on a lagging challenger": unhurried,
    "Probing": unprobed,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Edited(doq.methods.Annealing):
    edit: object = None

    def update(self, work, state, warm):
        plan = self.plan(work)
        stages = plan.whole(warm) if self.edit is None else tuning.ended(self.edit(plan, list(plan.whole(warm))))
        return play(self.optimizer, work, state, stages)


def losses_and_times(case, edits, keys=2):
    def design(edit, key):
        options = {"objective": case.objective, "method": Edited(edit=edit), "key": jax.random.key(key)}
        return doq.design(case.problem, case.train, case.size, **options)

    test = case.test[:100_000]
    design(None, 0)  # This compiles.
    optima = (
        None if case.problem.definition.optimum else doq.baselines.best_decisions(case.problem, test := test[:4000])
    )
    results = [[timed(lambda e=edit, k=key: design(e, k)) for key in range(keys)] for edit in [None, *edits]]
    losses = [[doq.evaluate(q, test, optima=optima).loss(case.objective) for q, _ in runs] for runs in results]
    return np.mean(losses, 1), np.min([[seconds for _, seconds in runs] for runs in results], 1)


def main(seeds=range(100, 114)):
    warnings.simplefilter("ignore")
    names, found = [], []
    for seed in seeds:
        case = generate(seed)
        losses, times = losses_and_times(case, EDITS.values())
        names.append(case.name)
        found.append([losses[1:] / losses[0] - 1, times[1:] / times[0] - 1])
    header("Without", "Most loss added", "On", "Most time added")
    for name, (losses, times) in zip(EDITS, np.transpose(found, (2, 1, 0)), strict=True):
        row(name, f"{losses.max():.1%}", names[losses.argmax()], f"{times.max():.0%}")
