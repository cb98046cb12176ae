"""What a design is compared with. Each function returns a quantizer that `evaluate` takes."""

from typing import Any

import jax
import numpy as np
from jax import Array

from doqjax.codes import Table
from doqjax.designer import design
from doqjax.encoders import Nearest
from doqjax.engine.black_box import reporting
from doqjax.engine.model import model_of
from doqjax.engine.states import States
from doqjax.methods import Alternating
from doqjax.optimum import searched, with_reading
from doqjax.problem import Problem
from doqjax.problems import squared_error
from doqjax.quantizer import Quantizer
from doqjax.solvers.alternating import best_for_cells
from doqjax.solvers.drawing import some
from doqjax.solvers.optima import exact_search, first_blocks, solve_blocks
from doqjax.solvers.working_set import in_blocks
from doqjax.task import Task
from doqjax.trees import Tree, length, replace

__all__ = ["best_decisions", "kmeans", "random"]


def best_decisions(problem: Problem, states: Tree) -> Tree:
    """x*(g) of eq. 2 for each state on axis 0: what unlimited feedback would decide.

    Args:
        problem: The utility and its space.
        states: An array or pytree with samples on axis 0.

    Example:
        >>> doq.baselines.best_decisions(problem, states).shape
        (2000, 2)
    """
    source = States(problem, states)
    model, found = model_of(problem, source.given), []
    source.layout = model.state
    with reporting(problem):
        model = with_reading(model, source)
        search = exact_search(model, problem.members, given=False)
        for _, part in source.chunks(model.block() * max(2, sum(model.state.sizes))):
            if search is None:
                found.append(searched(model, part).decisions)
            else:
                optima = solve_blocks(model, search, in_blocks(part, (1, length(part))), None, first_blocks(1, 1))
                found.append(np.asarray(optima.decisions)[0].T)
    return model.decision.unravel(np.concatenate(found))


def random(
    problem: Problem, states: Tree, size: int, *, weights: Any = None, optima: Tree = None, key: Array | None = None
) -> Quantizer:
    """The best decisions of `size` random states.

    Args:
        problem: The utility and its space.
        states: An array or pytree with samples on axis 0.
        size: The number of decisions, M.
        weights: Shape (n,): how much each state counts.
        optima: Each state's best decision, row by row.
        key: A JAX key. None means a fixed one.

    Example:
        >>> len(doq.baselines.random(problem, states, 4))
        4
    """
    with reporting(problem):
        method = Alternating(working_set=max(4096, size))
        task = Task(problem, states, size, key=key, weights=weights, optima=optima, method=method)
        return Quantizer(problem, task.decisions(task.method.init(task.work, None)))


def kmeans(
    problem: Problem,
    states: Tree,
    size: int,
    *,
    decision: str = "centroid",
    objective: str = "mean",
    weights: Any = None,
    observations: Tree | None = None,
    key: Array | None = None,
) -> Quantizer:
    """Cells from k-means on the states, or on their `observations`, which ignores the utility.

    `decision="centroid"` takes the best decision for each centroid (eqs. 4 to 6), and `"cell"` the best for
    each cell's states under `objective`.

    Args:
        problem: The utility and its space.
        states: An array or pytree with samples on axis 0.
        size: The number of cells, M.
        decision: "centroid" or "cell".
        objective: As in `design`.
        weights: Shape (n,): how much each state counts.
        observations: What the sender sees in place of the states, row by row.
        key: A JAX key. None means a fixed one.

    Example:
        >>> report = doq.evaluate(doq.baselines.kmeans(problem, states, 4, decision="cell"), test)
    """
    if decision not in ("centroid", "cell"):
        raise ValueError(f'decision must be "centroid" or "cell", got {decision!r}')
    source = States(problem, states, weights, key=key)
    if observes := observations is not None:
        if decision == "centroid":
            raise ValueError('a centroid of observations is not a state: use decision="cell"')
        source = source.beside(States(None, observations, weights, name="observations"))
    layout = source.layout
    flat = layout.ravel(jax.device_get(some(source, 2**20)[0]), np)
    centroids = design(squared_error(flat.shape[1]), flat, size, key=key).decisions
    typical = some(States(problem, states), size)[0] if observes else layout.unravel(np.asarray(centroids))
    decisions = best_decisions(problem, typical)
    quantizer = replace(Quantizer(problem, decisions, encoder=Nearest(centroids)), inputs=layout, observes=observes)
    if decision == "centroid":
        return quantizer

    with reporting(problem):
        # The size only sets the slots here, so it may exceed a finite set's.
        fitted = size if problem.members is None else min(size, length(problem.members))
        task = Task(problem, states, fitted, objective=objective, weights=weights, key=key)
        work, flat = replace(task.work, size=size, slots=size), task.model.decision
        cells = quantizer.encode(task.sample(source if observes else task.source))
        chosen = best_for_cells(work, flat.ravel(decisions, np) / work.unit, cells, work.seed)
        return replace(quantizer, code=Table(flat.unravel(chosen * work.unit)))
