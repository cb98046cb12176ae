"""The default method: seed, anneal over soft cells, relocate, and finish on hard cells.

`tuning.Plan.whole` lists its stages, and `rounds.py` plays them.
"""

import dataclasses

import optax

from doqjax.checks import check_count, check_positive
from doqjax.engine.hardware import hardware
from doqjax.engine.scoring import Rows
from doqjax.solvers.driver import State, first_state
from doqjax.solvers.rounds import play
from doqjax.solvers.soft import decision_adam
from doqjax.solvers.tuning import Plan
from doqjax.solvers.working_set import WorkingSet
from doqjax.trees import working_dtype


@dataclasses.dataclass(frozen=True, kw_only=True)
class Annealing:
    """The default method.

    Attributes:
        effort: Scales the search. 10 takes about ten times as long.
        optimizer: Any optax optimiser for the soft steps. It moves each decision in units of the distance
            to its nearest neighbour, and its steps fade out over a round.
        max_steps: The most gradient steps in all.
        tolerance: The last steps stop when they gain less than this share of the loss.
        working_set: The most states to design on. The default grows with the size, up to 2**20.

    Example:
        >>> careful = doq.design(problem, states, 4, method=doq.methods.Annealing(effort=3))
    """

    effort: float = 1.0
    optimizer: optax.GradientTransformation = decision_adam()
    max_steps: int | None = None
    tolerance: float = 1e-5
    working_set: int | None = None

    def __post_init__(self) -> None:
        check_positive("effort", self.effort)
        check_positive("tolerance", self.tolerance, or_zero=True)
        for name in ("max_steps", "working_set"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))

    def plan(self, work: WorkingSet) -> Plan:
        model = work.model
        return Plan(
            size=work.size,
            slots=work.slots,
            blocks=work.blocks,
            width=work.width,
            dimension=model.dimension,
            cost=model.effort,
            projection=model.programs["project"].graph.work,
            smooth=model.traits.smooth,
            black_box=model.traits.black_box,
            linked=work.objective.link.ways > 1,
            quadratic=model.factors is not None and all(model.factors.distances),
            hardware=hardware(),
            effort=self.effort,
            tolerance=self.tolerance,
            max_steps=self.max_steps,
            dtype=working_dtype(),
        )

    def init(self, work: WorkingSet, start: Rows | None) -> State:
        return first_state(work, start)

    def update(self, work: WorkingSet, state: State, warm: bool) -> State:
        return play(self.optimizer, work, state, self.plan(work).whole(warm))
