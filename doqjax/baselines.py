"""What a design is compared with. Each function returns a quantizer that `evaluate` takes."""

from typing import Any

import jax
import numpy as np
from jax import Array

from doqjax.designer import design
from doqjax.encoders import Nearest
from doqjax.engine.black_box import reporting
from doqjax.engine.model import Layout, model_of
from doqjax.engine.states import States
from doqjax.methods import Alternating
from doqjax.problem import Problem
from doqjax.problems import squared_error
from doqjax.quantizer import Quantizer
from doqjax.solvers.cells import best_for_cells
from doqjax.solvers.optima import plan_search, search_hard, solve_blocks
from doqjax.task import Task
from doqjax.trees import Tree, length, replace

__all__ = ["best_decisions", "kmeans", "random"]


def best_decisions(problem: Problem, states: Tree) -> Tree:
    """x*(g) of eq. 2 for each state on axis 0: what unlimited feedback would decide."""
    source = States(problem, states)
    model, found = model_of(problem, source.layout), []
    with reporting(problem):
        for first in range(0, source.count, model.block):
            part = source.part(slice(first, min(first + model.block, source.count)))
            blocks = jax.tree.map(lambda leaf: leaf[None], part)
            search = plan_search(model, problem.members, blocks, np.int32(0))
            if search.anchors is None:
                found.append(solve_blocks(model, search, blocks, 1, 1).decisions[0])
            else:
                found.append(search_hard(model, search, blocks, search.anchors[::-1])[0])
    return model.trace.decision.unravel(np.hstack(found).T)


def random(problem: Problem, states: Tree, size: int, *, key: Array | None = None) -> Quantizer:
    """The best decisions of `size` random states."""
    with reporting(problem):
        task = Task(problem, states, size, key=key, method=Alternating(working_set=max(4096, size)))
        return Quantizer(problem, task.decisions(task.method.init(task.job, None)))


def kmeans(
    problem: Problem,
    states: Tree,
    size: int,
    *,
    decision: str = "centroid",
    objective: str = "mean",
    weights: Any = None,
    key: Array | None = None,
) -> Quantizer:
    """Cells from k-means on the states, which ignores the utility.

    `decision="centroid"` takes the best decision for each centroid (eqs. 4 to 6), and `"cell"` the best for
    each cell's states under `objective`.
    """
    if decision not in ("centroid", "cell"):
        raise ValueError(f'decision must be "centroid" or "cell", got {decision!r}')
    source = States(problem, states, weights, key=key)
    source.check()
    layout = source.layout
    sample, shares = jax.device_get(source.draw(min(source.count, 2**20))[:2])
    flat = layout.ravel(sample, np)
    centroids = design(squared_error(flat.shape[1]), flat, size, weights=shares, key=key).decisions
    decisions = best_decisions(problem, layout.unravel(np.asarray(centroids)))
    quantizer = replace(Quantizer(problem, decisions, encoder=Nearest(centroids)), inputs=layout)
    if decision == "centroid":
        return quantizer

    with reporting(problem):
        # The job's size is only its capacity here, so it may exceed a finite set's.
        fitted = size if problem.members is None else min(size, length(problem.members))
        job = Task(problem, states, fitted, objective=objective, weights=weights, key=key).job
        job = replace(job, size=size, capacity=size)
        chosen = Layout.of(decisions, 1).ravel(decisions, np).T
        chosen = best_for_cells(job, chosen, quantizer.encode(job.states), job.seed)
        return replace(quantizer, decisions=job.model.trace.decision.unravel(chosen.T))
