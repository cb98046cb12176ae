import jax
import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.reference import utilities as reference
from doqjax import spaces

CAPS = np.array([0.0, 1.0, 0.5, 2.0, 1.0])
SPACES = {
    "box": (spaces.Box([0, -1], [1, 2]), lambda x: (x >= [0, -1]).all() and (x <= [1, 2]).all()),
    "simplex": (spaces.Simplex(5, 2), lambda x: x.min() >= 0 and abs(x.sum() - 2) < 1e-5),
    "long simplex": (spaces.Simplex(40, 2), lambda x: x.min() >= 0 and abs(x.sum() - 2) < 1e-5),
    "capped": (spaces.Simplex(5, 2, upper=CAPS), lambda x: (x <= CAPS).all() and abs(x.sum() - 2) < 1e-5),
    "budget": (spaces.Budget(5, 2, upper=CAPS), lambda x: (x <= CAPS).all() and x.sum() < 2 + 1e-5),
    "sphere": (spaces.Sphere(3, complex), lambda x: abs(np.linalg.norm(x) - 1) < 1e-5),
    "rows": (spaces.Sphere((2, 3)), lambda x: np.allclose(np.linalg.norm(x, axis=1), 1)),
    "integers": (spaces.Integers(-1, [0, 3]), lambda x: x[0] in (-1, 0) and x[1] in range(-1, 4)),
    "wide stiefel": (spaces.Stiefel(4, 3), lambda x: np.allclose(x.T @ x, np.eye(3), atol=1e-5)),
    "stiefel": (spaces.Stiefel(4, 2, complex), lambda x: np.allclose(x.conj().T @ x, np.eye(2), atol=1e-5)),
    "phases": (spaces.Phases(4), lambda x: np.allclose(abs(x), 1)),
    "one bit": (spaces.Phases(4, bits=1), lambda x: np.allclose(x**2, 1)),
    "two bits": (spaces.Phases(4, bits=2), lambda x: np.allclose(x**4, 1, atol=1e-5)),
    "covariance": (
        spaces.Covariance(3, 2),
        lambda x: np.linalg.eigvalsh(x).min() > -1e-5 and np.trace(x).real < 2 + 1e-5,
    ),
    "triangle": (
        spaces.Polytope([[-1, 0], [0, -1], [1, 2]], [0, 0, 2]),
        lambda x: x.min() > -1e-6 and x @ [1, 2] < 2 + 1e-6,
    ),
    "ramp": (
        spaces.Polytope([[1, 0], [-1, 1], [2, -2]], [1, 0.5, 0]),
        lambda x: x[0] <= 1 + 1e-6 and -1e-5 < x[1] - x[0] < 0.5 + 1e-5,
    ),
    "finite": (spaces.Finite([[0, 1], [2, 3]]), lambda x: x.tolist() in ([0, 1], [2, 3])),
}
project = jax.jit(lambda space, x: space.project(x))
project_all = jax.jit(lambda space, xs: jax.vmap(space.project)(xs))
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


@pytest.mark.parametrize("name", ["stiefel", "wide stiefel", "covariance"])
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
        (lambda: spaces.Polytope([[1, 1], [-1, -1]], [1, -1.001]), "empty"),
        (lambda: spaces.Polytope([[1], [-1]], [1e-9, -2e-9]), "empty"),
        (lambda: spaces.Polytope(np.eye(2), 1, equal=([[1, 1]], 3)), "empty.*c·x = d"),
        (lambda: spaces.Polytope(np.eye(2), [1, 2, 3]), r"got \(2, 2\) and \(3,\)"),
        (lambda: spaces.Polytope(np.eye(2), [1, np.inf]), "NaN or infinity"),
        (lambda: spaces.Polytope(1j * np.eye(2), 1), "is real"),
        (lambda: spaces.Polytope(np.eye(2), 1, equal=np.eye(2)), "a pair"),
        (lambda: spaces.Polytope(np.eye(2), 1, equal=(np.eye(3), 0)), "2 columns and c has 3"),
        (lambda: jax.jit(lambda a: spaces.Polytope(a, 1))(np.eye(2)), "build it with NumPy"),
        (lambda: spaces.Sphere(()), "at least one axis"),
        (lambda: spaces.Integers(0, 2.5), "whole bounds"),
        (lambda: spaces.Integers(0, np.inf), "whole bounds"),
        (lambda: spaces.Integers([0, 3], 2), "low <= high"),
    ],
)
def test_bad_settings(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize("name", SPACES)
def test_no_loop_has_an_open_length(name):
    space = SPACES[name][0]
    assert "while" not in str(jax.make_jaxpr(project_all)(space, sample(space)))


def filled(x, total, upper):
    """The projection in 64 bits, by interpolating the sum between its kinks."""
    x, upper = x.astype(float) - np.sort(x)[-2], np.broadcast_to(total if upper is None else upper, x.shape)
    kinks = np.sort(np.r_[x, x - upper])[::-1]
    return np.clip(x - np.interp(total, np.clip(x - kinks[:, None], 0, upper).sum(1), kinks), 0, upper)


@pytest.mark.parametrize("capped", [False, True])
@pytest.mark.parametrize("dim", [2, 8, 24, 64, 512])
def test_simplex_is_exact_on_hard_points(dim, capped):
    random, at = np.random.default_rng(dim), np.arange(dim)
    upper = random.uniform(4 / dim, 8 / dim, dim) * (at % 5 != 4) if capped else None
    noise = random.normal(size=dim)
    slow_for_newton = [-3 * (at / dim) ** p for p in (0.1, 0.5, 2, 8)] + [-3 * r**at for r in (0.3, 0.7, 0.95)]
    far = [np.full(dim, 1e9), np.where(at == 0, 1e8, noise / dim), 1e6 * noise]
    points = np.float32([*slow_for_newton, 0 * noise, noise.round(), noise, noise / dim, 1e-20 * noise, *far])
    nearest = np.asarray(project_all(spaces.Simplex(dim, 3, upper=upper), points))
    np.testing.assert_allclose(nearest.sum(1, float), 3, rtol=2e-6)
    assert nearest.min() >= 0 and (not capped or (nearest <= np.float32(upper)).all())
    tied = len(points) - len(far)  # Caps are below the rounding of 1e9, so any feasible point is as near.
    expected = [filled(x, 3, upper) for x in points]
    np.testing.assert_allclose(np.delete(nearest, tied, 0), np.delete(expected, tied, 0), atol=2e-6)


@pytest.mark.parametrize("dim", [4, 40])
def test_caps_that_leave_no_choice(dim):
    x = np.random.default_rng(0).normal(size=dim) + 5
    np.testing.assert_allclose(project(spaces.Simplex(dim, 0.1 * dim, upper=0.1), x), 0.1, rtol=1e-5)
    np.testing.assert_allclose(project(spaces.Budget(dim, dim, upper=0.1), x), 0.1, rtol=1e-6)


@pytest.mark.parametrize(("dim", "capped"), [(6, False), (6, True), (40, False), (40, True)])
def test_simplex_derivatives_match_differences(dim, capped):
    random = np.random.default_rng(1)
    at = (random.normal(size=dim), 0.4 * dim, random.uniform(0.5, 1, dim))
    along = jax.tree.map(lambda leaf: random.normal(size=np.shape(leaf)), at)
    ends = [[a + step * b for a, b in zip(at, along, strict=True)] for step in (1e-6, -1e-6)]
    ahead, behind = (filled(x, total, upper if capped else None) for x, total, upper in ends)

    def nearest(x, total, upper):
        return spaces.Simplex(dim, total, upper=upper if capped else None).project(x)

    for mode in (jax.jacfwd, jax.jacrev):
        slopes = jax.jit(mode(nearest, (0, 1, 2)))(*at)
        np.testing.assert_allclose(sum(map(np.dot, slopes, along)), (ahead - behind) / 2e-6, atol=1e-4)


@pytest.mark.parametrize("name", ["sphere", "phases", "stiefel", "wide stiefel"])
def test_directions_survive_any_scale(name):
    space = SPACES[name][0]
    x = np.asarray(sample(space)[0])
    for scale in (1e-35, 1e-20, 1e20, 3e38):
        np.testing.assert_allclose(project(space, np.float32(scale) * x), x, atol=2e-6)
    assert np.isfinite(jax.jit(jax.grad(lambda x: space.project(x).real.sum()))(0 * x)).all()


@pytest.mark.parametrize("cols", [1, 2])
def test_stiefel_matches_the_polar_factor_at_any_rank(cols):
    random = np.random.default_rng(0)
    a, b = random.normal(size=(2, 32)) + 1j * random.normal(size=(2, 32))
    axis = np.eye(32)[0]
    pairs = [(a, b), (a, 1e-3 * b), (0 * a, b), (a, 0 * b), (axis, axis), (0 * a, 0 * b)]
    pairs += [(a, 2j * a + gap * b) for gap in (0, 1e-7, 1e-6, 1e-5, 1e-3)]
    points = np.complex64(pairs).swapaxes(1, 2)[..., :cols]
    nearest = np.asarray(project_all(spaces.Stiefel(32, cols, complex), points))
    np.testing.assert_allclose(nearest[:2], [scipy.linalg.polar(x.astype(complex))[0] for x in points[:2]], atol=1e-6)
    for x, q in zip(points, nearest, strict=True):
        np.testing.assert_allclose(q.conj().T @ q, np.eye(cols), atol=1e-6)
        assert np.vdot(q, x).real == pytest.approx(np.linalg.norm(x, "nuc"), rel=2e-6)


def test_integers_reach_both_ends():
    assert set(np.asarray(sample(SPACES["integers"][0]))[:, 1]) == {-1, 0, 1, 2, 3}


def least_distance(a, b, x):
    """The projection in 64 bits, by Lawson and Hanson's reduction to non-negative least squares."""
    excess = a @ x - b
    scale = abs(excess).max()
    matrix, target = np.r_[-a.T, [excess / scale]], np.eye(len(x) + 1)[-1]
    residual = matrix @ scipy.optimize.nnls(matrix, target)[0] - target
    return x - scale * residual[:-1] / residual[-1]


def both_sides(a, low, high):
    return np.r_[a, -a], np.r_[high, -low]


RANDOM, FLOWS = np.random.default_rng(0), np.eye(48, 47) - np.eye(48, 47, -1)
ENDS = np.r_[1, np.zeros(46), -1]
POLYTOPES = {
    "battery": both_sides(np.r_[np.eye(47), FLOWS], np.r_[[0] * 47, ENDS - 1.25], np.r_[[5] * 47, ENDS + 1.25]),
    "falling": (FLOWS[1:9, :9], np.zeros(8)),
    "uneven ramps": both_sides(np.r_[np.eye(9)[::3], 3 * FLOWS[1:9, :9]], *RANDOM.uniform([-2, 0], [0, 2], (11, 2)).T),
    "by flows": both_sides(np.r_[np.eye(24), np.tri(24)], np.repeat([-1.25, -1], 24), np.repeat([1.25, 4], 24)),
    "random": (RANDOM.normal(size=(40, 10)), RANDOM.uniform(1, 3, 40)),
    "thin wedge": (np.array([[0.01, 1], [0.01, -1], [-1, 0], [0, 0]]), np.array([0, 0, 10, 1])),
    "flat": both_sides(np.r_[np.eye(8), [[1] * 8]], np.r_[[0] * 8, 1], np.r_[[0.25] * 8, 1]),
}


@pytest.mark.parametrize("name", POLYTOPES)
def test_polytope_matches_scipy(name):
    a, b = POLYTOPES[name]
    scales = np.repeat([0.5, 3, 100, 1e6], 10)[:, None]
    points = np.float32(scales * np.random.default_rng(1).normal(size=(40, a.shape[1])))
    nearest = np.asarray(project_all(spaces.Polytope(a, b), points), float)
    assert ((nearest @ a.T - b).max(1) <= 2e-6 * (1 + abs(nearest).max(1))).all()
    expected = [least_distance(a, b, x) for x in points[:30]]
    assert (abs(nearest[:30] - expected) <= 3e-6 * scales[:30]).all()


@pytest.mark.parametrize("chain", [True, False])
def test_polytope_with_equations_and_its_derivatives(chain):
    a, b = POLYTOPES["uneven ramps" if chain else "random"]
    random, dim = np.random.default_rng(2), a.shape[1]
    c = np.eye(dim)[[4]] if chain else np.ones((1, dim))
    at = (2 * random.normal(size=dim), b, np.zeros(1))
    along = [random.normal(size=len(leaf)) for leaf in at]

    def expected(step):
        x, b, d = (leaf + step * change for leaf, change in zip(at, along, strict=True))
        return least_distance(np.r_[a, c, -c], np.r_[b, d + 1e-12, -d], x)

    def nearest(x, b, d):
        return spaces.Polytope(a, b, equal=(c, d)).project(x)

    @jax.jit
    def both_modes(at, along):
        return *jax.jvp(nearest, at, along), jax.grad(lambda at: nearest(*at) @ np.arange(dim))(at)

    value, forwards, backwards = both_modes(at, tuple(along))
    difference = (expected(1e-5) - expected(-1e-5)) / 2e-5
    np.testing.assert_allclose(value, expected(0), atol=3e-6)
    np.testing.assert_allclose(forwards, difference, atol=1e-4)
    assert sum(map(np.dot, backwards, along)) == pytest.approx(difference @ np.arange(dim), abs=1e-3)
    assert np.isnan(both_modes((at[0], b, np.array([1e3])), tuple(along))[0]).all()  # Empty, and traced.


def test_equations_may_repeat_and_leave_one_point():
    space = spaces.Polytope(np.eye(2), 5, equal=([[1, 1], [2, 2], [1, -2]], [3, 6, 0]))
    np.testing.assert_allclose(project(space, np.zeros(2)), [2, 1], rtol=1e-6)


def test_polytope_samples_vary():
    x = np.asarray(sample(SPACES["triangle"][0]))
    assert (x.std(0) > [0.2, 0.1]).all() and ((x > 0.01).all(1) & (x @ [1, 2] < 1.99)).any()
