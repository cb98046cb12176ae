"""Senders who see less than the state."""

from typing import Any, NamedTuple

from doqjax.engine.states import States
from doqjax.problem import Problem
from doqjax.quantizer import Quantizer
from doqjax.task import Rounds, Task
from doqjax.trees import Tree, held, replace


class _Progress(NamedTuple):
    round: int
    done: Any


class _Joint:
    inputs = ()

    def __init__(self, task: Task, observations: Tree | None) -> None:
        self.task, self.observations = task, observations

    def init(self) -> _Progress:
        return _Progress(1, True)

    def update(self, state: _Progress) -> _Progress:
        return state

    def quantizer(self, _: _Progress) -> Quantizer:
        from doqjax.neural.joint import design_jointly  # flax is slow to import, and most designs need none.

        task, seen = self.task, self.task.source
        if observes := self.observations is not None:
            if task.objective.limits:
                raise ValueError("observations cannot be combined with max_entropy or constraint")
            seen = task.source.beside(States(None, self.observations, name="observations"))
            seen.check()
        state, encoder = design_jointly(task.method, task.work, task.start, held(task.sample(seen)), observes)
        return replace(task.quantizer(state, encoder, seen.data), inputs=seen.layout, observes=observes)


def rounds(
    problem: Problem, states: Tree, size: Any, *, bits: Any, senders: Any, observations: Any, **options: Any
) -> Rounds:
    if senders is not None or bits is not None:
        raise ValueError("senders= is not available, and observations need a size")
    return _Joint(Task(problem, states, size, **options), observations)
