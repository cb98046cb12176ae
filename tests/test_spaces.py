import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.reference import utilities as reference
from doqjax import channels, spaces

CAPS = np.array([0.0, 1.0, 0.5, 2.0, 1.0])
SPACES = {
    "box": (spaces.Box([0, -1], [1, 2]), lambda x: (x >= [0, -1]).all() and (x <= [1, 2]).all()),
    "simplex": (spaces.Simplex(5, 2), lambda x: x.min() >= 0 and abs(x.sum() - 2) < 1e-5),
    "long simplex": (spaces.Simplex(40, 2), lambda x: x.min() >= 0 and abs(x.sum() - 2) < 1e-5),
    "capped": (spaces.Simplex(5, 2, upper=CAPS), lambda x: (x <= CAPS).all() and abs(x.sum() - 2) < 1e-5),
    "budget": (spaces.Budget(5, 2, upper=CAPS), lambda x: (x <= CAPS).all() and x.sum() < 2 + 1e-5),
    "sphere": (spaces.Sphere(3, complex), lambda x: abs(np.linalg.norm(x) - 1) < 1e-5),
    "stiefel": (spaces.Stiefel(4, 2, complex), lambda x: np.allclose(x.conj().T @ x, np.eye(2), atol=1e-5)),
    "phases": (spaces.Phases(4), lambda x: np.allclose(abs(x), 1)),
    "one bit": (spaces.Phases(4, bits=1), lambda x: np.allclose(x**2, 1)),
    "two bits": (spaces.Phases(4, bits=2), lambda x: np.allclose(x**4, 1, atol=1e-5)),
    "covariance": (
        spaces.Covariance(3, 2),
        lambda x: np.linalg.eigvalsh(x).min() > -1e-5 and np.trace(x).real < 2 + 1e-5,
    ),
    "finite": (spaces.Finite([[0, 1], [2, 3]]), lambda x: x.tolist() in ([0, 1], [2, 3])),
}
project = jax.jit(lambda space, x: space.project(x))
sample = jax.jit(lambda space: jax.vmap(space.sample)(jax.random.split(jax.random.key(0), 50)))


@pytest.mark.parametrize("name", SPACES)
@given(seed=st.integers(0, 2**31), scale=st.sampled_from([0, 0.1, 1, 30]))
def test_projection_is_feasible_and_nearer_than_any_sample(name, seed, scale):
    space, feasible = SPACES[name]
    others = np.asarray(sample(space))
    real, imaginary = scale * np.random.default_rng(seed).normal(size=(2, *others.shape[1:]))
    x = (real + 1j * imaginary if np.iscomplexobj(others) else real).astype(others.dtype)
    nearest = np.asarray(project(space, x))
    assert feasible(nearest) and all(map(feasible, others))
    assert np.linalg.norm(x - nearest) <= min(np.linalg.norm(x - other) for other in others) * 1.0001 + 1e-5


@pytest.mark.parametrize("dim", [3, 40])
@given(seed=st.integers(0, 2**31))
def test_budget_matches_the_sorting_algorithm(dim, seed):
    x = np.random.default_rng(seed).normal(size=dim)
    np.testing.assert_allclose(project(spaces.Budget(dim, 1.5), x), reference.project_budget(x, 1.5), atol=2e-6)


@pytest.mark.parametrize("name", ["stiefel", "covariance"])
def test_written_out_derivatives_match_differences(name):
    space = SPACES[name][0]
    x, direction = 1.5 * sample(space)[0] + 0.3 * sample(space)[1], sample(space)[2]
    difference = (project(space, x + 1e-2 * direction) - project(space, x - 1e-2 * direction)) / 2e-2
    np.testing.assert_allclose(jax.jvp(lambda x: project(space, x), (x,), (direction,))[1], difference, atol=3e-3)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: spaces.Box(2, 1), "low <= high"),
        (lambda: spaces.Budget(2, -1), "total must be"),
        (lambda: spaces.Simplex(2, 5, upper=1), "at most 2, less than the total 5"),
        (lambda: spaces.Stiefel(2, 3), "at least 3 rows"),
        (lambda: spaces.Finite([]), "one or more"),
        (lambda: spaces.as_space(3), "project"),
        (lambda: channels.binary_symmetric(6, 0.1), "power of two"),
        (lambda: channels.correlated(jax.random.key(0), (5, 3), tx=1.5), "semidefinite"),
    ],
)
def test_bad_settings(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_channel_moments():
    key, shape = jax.random.key(0), (100_000, 2, 3)
    h = np.asarray(channels.correlated(key, shape, tx=0.7, rx=0.4))
    distance = abs(np.arange(3) - np.arange(3)[:, None])
    np.testing.assert_allclose(np.einsum("nri,nrj->ij", h.conj(), h) / 2e5, 0.7**distance, atol=0.02)
    np.testing.assert_allclose((h[:, 0] * h[:, 1].conj()).mean(), 0.4, atol=0.02)
    h = channels.rician(key, shape, 3.0)
    np.testing.assert_allclose([h.mean().real, jnp.var(h)], [0.75**0.5, 0.25], atol=0.01)
    assert (channels.exponential(key, shape, mean=2.0) > 2).mean() == pytest.approx(np.exp(-1), abs=0.01)
    np.testing.assert_allclose(channels.binary_symmetric(4, 0.1)[0], [0.81, 0.09, 0.09, 0.01], rtol=1e-6)
