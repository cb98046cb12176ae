"""Fits decisions and a learned encoder in turn: Algorithm 1 with a network as its first step."""

from typing import Any

import jax
import numpy as np

from doqjax.engine.hardware import compiled
from doqjax.neural.learning import soften
from doqjax.neural.modules import Learned, Scaling, apply, default_module, flatten
from doqjax.neural.training import CHOOSING, GAMBLING, Adam, initialize, train
from doqjax.solvers import driver
from doqjax.solvers.alternating import Alternating
from doqjax.solvers.driver import Method, State
from doqjax.solvers.selection import worth_table
from doqjax.solvers.working_set import WorkingSet
from doqjax.trees import Tree, is_concrete, replace

_ROUNDS = 12


@compiled
def _worth(work: WorkingSet, decisions: Any) -> Any:
    return work.objective.link.expected(worth_table(work, decisions, work.blocks))


@compiled
def _cells(params: Tree, inputs: Any, *, module: Any) -> Any:
    return jax.lax.map(lambda block: apply(module, params, block).argmax(-1), inputs)


def design_jointly(method: Method, work: WorkingSet, start: Any, seen: Tree, uncertain: bool) -> tuple[State, Learned]:
    """`seen` is what the encoder sees of the working set; if `uncertain`, that does not settle the utilities."""
    if not is_concrete(work, seen):
        raise ValueError("a design with a learned encoder cannot run under jit, vmap or grad")
    weights = np.asarray(work.weights).ravel()
    rows = flatten(jax.tree.map(lambda leaf: np.asarray(leaf).reshape(len(weights), *leaf.shape[2:]), seen))
    live = weights > 0
    scaling = Scaling.fit(rows[live])
    inputs = scaling(rows)
    module = default_module(inputs.shape[1], work.size)

    def refit(params: Tree, state: State, task: Any, trainer: Adam) -> Tree:
        worth = np.asarray(_worth(work, state.best.decisions))[: work.size]
        regrets = (
            soften(worth.T[live])
            if task is CHOOSING
            else -worth.T[live] / abs(worth.max(0).mean() - worth.mean() + 1e-30)
        )
        return train(trainer, module, task, params, (inputs[live], regrets.astype(inputs.dtype)), work.seed)

    if isinstance(method, Alternating):
        state, alternating = method.init(work, start), method
    else:
        # The design for a sender who sees the states is a good start.
        state = driver.solve(method, work, start)
        state = replace(state, steps=0 * state.steps, done=np.array(False))
        alternating = Alternating(tolerance=0, max_steps=_ROUNDS)

    task = GAMBLING if uncertain else CHOOSING
    params = initialize(module, inputs.shape[1], work.size, work.seed)
    params = refit(params, state, CHOOSING, Adam(max_steps=1000))
    while not state.done:
        params = refit(params, state, task, Adam(max_steps=200, learning_rate=0.003))
        state = alternating.update(
            work, state, cells=_cells(params, inputs.reshape(work.blocks, work.width, -1), module=module)
        )
    params = refit(params, state, task, Adam(max_steps=1000, learning_rate=0.003))
    return state, Learned(params, scaling, module, False)
