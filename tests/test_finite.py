import jax.numpy as jnp
import numpy as np
import pytest
from conftest import EE, LARGE, gains
from hypothesis import given, settings
from hypothesis import strategies as st

import doqjax as doq
from benchmarks.reference import exact
from doqjax.methods import Alternating, Selection

pytestmark = pytest.mark.filterwarnings("ignore:fewer decisions")

# A state is a column of a table, and a decision picks its row.
TABLE = doq.Problem(lambda x, g: jnp.dot(x, g), doq.spaces.Finite(np.eye(12)))


@settings(max_examples=12)
@given(seed=st.integers(0, 2**31), size=st.sampled_from([2, 5]))
def test_selection_equals_exhaustive_search_and_never_beats_the_bound(seed, size):
    states = gains(60, 12, seed)
    best = exact.best_subset(states.T, size)
    assert doq.evaluate(doq.design(TABLE, states, size), states).mean_utility == pytest.approx(best, rel=1e-6)
    swapped = doq.design(TABLE, states, size, method=Selection(effort=1e-3))
    assert doq.evaluate(swapped, states).mean_utility >= best * 0.998
    least = states.max(1).mean() - best
    assert 0.8 * least < doq.lower_bound(TABLE, states, size, steps=500) <= least


def test_algorithm_1_stays_in_the_set():
    states = gains(60, 12)
    quantizer = doq.design(TABLE, states, 3, method=Alternating())
    cells = np.asarray(quantizer.encode(states))
    assert all(states[cells == k].sum(0).argmax() == quantizer.decisions[k].argmax() for k in set(cells))


@pytest.mark.parametrize(("size", "share"), [(8, 0.99), (16, 0.95)])
def test_the_bound_is_tight_on_energy_efficiency(size, share):
    states, powers = gains(5000), np.geomspace(0.1, 5, 150)
    candidates = np.kron(np.eye(2), powers[:, None])
    chosen = doq.design(EE.restrict(candidates), states, size, objective="relative")
    loss = doq.evaluate(chosen, states, problem=EE).relative_loss
    assert share * loss <= doq.lower_bound(EE, states, size, candidates=candidates, objective="relative") <= loss


def test_many_candidates_on_many_states_come_near_the_continuous_design(book):
    candidates = np.kron(np.eye(2), np.geomspace(0.05, 5, 500)[:, None])
    chosen = doq.design(EE.restrict(candidates), gains(LARGE), 16, objective="relative")
    test = gains(LARGE, seed=1)
    assert np.isin(chosen.decisions, candidates.astype(np.float32)).all()
    assert doq.evaluate(chosen, test, problem=EE).relative_loss < 1.1 * doq.evaluate(book, test).relative_loss


def test_a_bound_needs_candidates():
    with pytest.raises(ValueError, match="candidates="):
        doq.lower_bound(EE, gains(10), 2)
