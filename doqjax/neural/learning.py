"""`learn`: a network in place of the search for the best decision (section III-B)."""

from typing import Any

import jax
import numpy as np
from jax import Array

from doqjax.encoders import BestUtility
from doqjax.engine.black_box import reporting
from doqjax.engine.devices import gather, map_states
from doqjax.engine.model import Model
from doqjax.engine.noise import seed_of
from doqjax.engine.scoring import per_state, table
from doqjax.engine.states import States, as_states, check_values
from doqjax.neural.modules import Learned, Scaling, as_network, default_module, flatten
from doqjax.neural.training import CHOOSING, Adam, Trainer, initialize, train
from doqjax.quantizer import Quantizer
from doqjax.solvers.drawing import some
from doqjax.trees import Tree, is_concrete, replace, working_dtype

TABLE = 2**25
"""The most utilities to train on. More states than that allows are subsampled."""

_CERTAIN = 30.0  # The regret of a wrong label: enough to make its soft label 0.


def learn(
    quantizer: Quantizer | Tree,
    states: Tree,
    *,
    labels: Any = None,
    utilities: Any = None,
    module: Any = None,
    key: Array | None = None,
    trainer: Trainer | None = None,
) -> Quantizer:
    """The same decisions, with a network as their encoder.

    Args:
        quantizer: What to imitate. With `labels` or `utilities`, bare decisions will do.
        states: An array or pytree with samples on axis 0, or a sampler.
        labels: Shape (n,): each state's best index (eq. 15).
        utilities: Shape (n, M): each decision's utility for each state. They may be noisy.
        module: A flax module, linen or NNX, from shape (n, inputs) to (n, M), or a function that makes one from
            the number of inputs. It receives scaled real numbers. An NNX module is copied, and never changed.
        key: A JAX key. None means a fixed one.
        trainer: `networks.Adam()` or `networks.LevenbergMarquardt()`.

    Example:
        >>> learned = doq.learn(quantizer, states, trainer=doq.networks.Adam(max_steps=300))
        >>> learned.encode(test).shape
        (2000,)
    """
    if labels is not None and utilities is not None:
        raise ValueError("give labels or utilities, not both")
    given = labels is not None or utilities is not None
    if not isinstance(quantizer, Quantizer):
        if not given:
            raise ValueError("bare decisions need labels= or utilities= to learn from")
        quantizer = Quantizer(None, quantizer)
    if not is_concrete(quantizer, None if callable(states) else states):
        raise ValueError("learn cannot run under jit, vmap or grad; use networks.QuantizerLayer there")
    if given and callable(states):
        raise ValueError("labels and utilities need an array of states that they match row by row")
    size, seed = len(quantizer), seed_of(key)
    source = quantizer.inputs_from(states, key=key, samples=2**17)
    count = min(source.count, 2**20, max(2**15, TABLE // size))
    sample, drawn = some(source, count)

    from_features = not given and isinstance(quantizer.encoder, BestUtility)
    if from_features:
        assert quantizer.problem
        with reporting(quantizer.problem):
            regrets, features = _from_problem(quantizer, quantizer.model(source.layout), sample)
        from_features = quantizer.problem.definition.features is not None
    elif not given:
        regrets = _from_labels(quantizer.cells(source, sample), size, count)
    elif utilities is None:
        regrets = _from_labels(labels, size, source.count)
    else:
        regrets = _from_utilities(utilities, size, source)
    if given:
        regrets = gather(regrets, drawn)

    rows = flatten(features if from_features else sample)
    scaling = Scaling.fit(rows)
    inputs = scaling(rows)
    width = inputs.shape[1]
    network, params = as_network(default_module(width, size) if module is None else module, width)
    params = initialize(network, width, size, seed, params)
    regrets = _CERTAIN * (regrets[:, None] != np.arange(size)) if regrets.ndim == 1 else soften(regrets)
    params = train(trainer or Adam(), network, CHOOSING, params, (inputs, regrets.astype(working_dtype())), seed)
    encoder = Learned(params, scaling, network, from_features)
    return replace(quantizer, encoder=encoder, inputs=source.layout)


def soften(utilities: np.ndarray) -> np.ndarray:
    """Regrets in units of about the typical gap between the two best decisions."""
    utilities = np.asarray(utilities, float)
    with np.errstate(invalid="ignore"):
        regrets = np.nan_to_num(np.fmax.reduce(utilities, 1, keepdims=True) - utilities, nan=np.inf, posinf=np.inf)
    gaps = np.where(regrets > 0, regrets, np.inf).min(1)
    gaps = gaps[gaps < np.inf]
    return np.minimum(regrets / (1.5 * np.median(gaps) if len(gaps) else 1), 1e3)


def _scores(shared: tuple[Model, Tree], block: Tree) -> tuple[Array, Tree]:
    model, decisions = shared
    return table(model.pairs, model.decision.ravel(decisions), model.prepared(block)), per_state(model.features, block)


def _from_problem(quantizer: Quantizer, model: Model, states: Tree) -> tuple[np.ndarray, Tree]:
    block = model.block(len(quantizer), dense=True)
    scores, features = jax.device_get(map_states((model, quantizer.decisions), states, function=_scores, block=block))
    if np.isnan(scores).all(1).any():
        raise ValueError("the utility of every decision is NaN for some of the states")
    if model.traits.log:
        scores = np.exp(scores - np.nan_to_num(np.fmax.reduce(scores, 1, keepdims=True), neginf=0))
    return scores, features


def _from_labels(labels: Any, size: int, count: int) -> np.ndarray:
    labels = np.asarray(as_states(labels, "labels"))
    if labels.shape != (count,):
        raise ValueError(f"expected one label for each of {count} states, got shape {labels.shape}")
    wrong = ~np.isin(labels, np.arange(size))
    if wrong.any():
        row = wrong.argmax()
        raise ValueError(f"labels are whole numbers from 0 to {size - 1}; row {row} holds {labels[row]}")
    return labels


def _from_utilities(utilities: Any, size: int, source: States) -> np.ndarray:
    utilities = np.asarray(as_states(utilities, "utilities"))
    if utilities.shape != (source.count, size) or np.iscomplexobj(utilities):
        raise ValueError(
            f"expected real utilities of shape {(source.count, size)}, a row for each state and a column for "
            f"each decision; got shape {utilities.shape} and type {utilities.dtype}"
        )
    check_values(None, utilities, name="utilities")
    return utilities
