"""Random utilities from JAX's usual operations: the fast path against plain float64 NumPy."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import doqjax as doq
from doqjax.engine import scoring
from doqjax.engine.layout import Layout
from doqjax.engine.model import model_of
from doqjax.links import Batch, Perfect

SEEDS = range(int(os.environ.get("DOQJAX_SEEDS", 16)))

SIDES = [
    lambda xp, a: a,
    lambda xp, a: a[::-1],
    lambda xp, a: xp.conj(a) * 0.7,
    lambda xp, a: xp.tanh(a.real) + a,
    lambda xp, a: a / xp.linalg.norm(a),
    lambda xp, a: xp.cumsum(a) / len(a),
    lambda xp, a: xp.roll(a, 1) - a.mean(),
]
JOINS = [  # Each takes a vector of the decision and a matrix of the state, and gives a real array.
    lambda xp, x, g: abs(g @ x) ** 2,
    lambda xp, x, g: xp.vdot(x, g[0]).real,
    lambda xp, x, g: (g * x).sum(1).imag + (x * g[1]).real.sum(),
    lambda xp, x, g: xp.einsum("i,ri->r", x, g.conj()).real * abs(x[0]) + abs(g[0, 0]),
    lambda xp, x, g: (abs(x - g) ** 2).sum(1),
    lambda xp, x, g: xp.linalg.norm(2 * (g[0] + x)),
    lambda xp, x, g: xp.square((x - g[1]).real * np.arange(1, len(x) + 1) / len(x)).mean(),
    lambda xp, x, g: (x.real - g[0].real) @ (x.real - g[0].real),
    lambda xp, x, g: (((x.real - g.real) @ np.tri(len(x)) / len(x)) ** 2).sum(),
    lambda xp, x, g: xp.log1p(abs(x) * abs(g)).sum(1),
    lambda xp, x, g: xp.log2(0.1 + abs(x * g[0]) ** 2).sum(),
    lambda xp, x, g: xp.minimum(x.real, g.real).mean(0),
    lambda xp, x, g: xp.where(x.real > 0, x.real * g[0].real, 0).sum(),
    lambda xp, x, g: xp.sort((x * g[1]).real)[:2],
    lambda xp, x, g: xp.linalg.slogdet(np.eye(2) + (g * abs(x)) @ g.conj().T)[1],
    lambda xp, x, g: (g @ xp.outer(x, x.conj()) @ g.conj().T).real / len(x),
]
ENDS = [
    lambda xp, v: v.sum(),
    lambda xp, v: xp.log1p(v**2).sum(),
    lambda xp, v: xp.exp(-abs(v) / 30).prod(),
    lambda xp, v: v.min() - 0.3 * v.max(),
    lambda xp, v: xp.sqrt(1 + (v**2).mean()),
    lambda xp, v: (v / (2 + abs(v))).mean(),
]


def generate(seed):
    random = np.random.default_rng(seed)
    dim, is_complex = random.choice([2, 5, 12, 17, 40, 67]), random.random() < 0.5
    terms = [
        [SIDES[random.integers(len(SIDES))], JOINS[index % len(JOINS)], ENDS[random.integers(len(ENDS))]]
        for index in [seed, *random.integers(len(JOINS), size=random.integers(2))]
    ]

    def utility(x, g, xp=jnp):
        return sum(end(xp, xp.atleast_1d(join(xp, side(xp, x), g))) for side, join, end in terms)

    def draw(*shape):
        numbers = random.normal(size=(*shape, 2)).astype("f4")
        return numbers.view("c8")[..., 0] if is_complex else numbers[..., 0]

    return utility, doq.spaces.Reals(dim, complex if is_complex else float), draw(19, dim), draw(48, 2, dim)


@pytest.mark.parametrize("seed", SEEDS)
def test_values_choices_and_gradients(seed):
    utility, space, decisions, states = generate(seed)
    model = model_of(doq.Problem(utility, space), Layout.of(states, 1))
    flat, wide = model.decision.ravel(decisions, np), np.promote_types(states.dtype, float)

    @jax.jit
    def fast(flat, states):
        block, ones = model.prepared(scoring.states_last(states)), jnp.ones(48)
        cells = scoring.choose(model.pairs, flat, block).cells
        sums = Perfect().sums(model.pairs, flat, Batch(block, ones, cells), ones, None, True)
        return scoring.table(model.pairs, flat, block), cells, sums.gradient

    def total(decisions):
        return sum(utility(decisions[cell], g, np) for cell, g in zip(cells, states.astype(wide), strict=True))

    values, cells, gradient = jax.device_get(fast(flat, states))
    truth = np.array([[utility(x, g, np) for g in states.astype(wide)] for x in decisions.astype(wide)])
    tolerance = 2e-5 * abs(truth).max()
    np.testing.assert_allclose(values, truth, atol=tolerance)
    assert (truth[cells, np.arange(48)] >= truth.max(0) - 2 * tolerance).all()
    step = np.random.default_rng(seed).normal(size=flat.shape)
    ahead, behind = (total(model.decision.unravel(flat + size * step)) for size in (1e-7, -1e-7))
    assert (gradient * step).sum() == pytest.approx(
        (ahead - behind) / 2e-7, abs=1e-4 * float(np.linalg.norm(gradient)) + 1e-5
    )


@pytest.mark.parametrize("index", [0, 1, 2, 3, 4, 5, 6, 7, 8, 15])
def test_a_users_products_and_distances_take_the_matrix_path(index):
    problem = doq.Problem(lambda x, g: jnp.log1p(JOINS[index](jnp, x, g) ** 2).sum(), doq.spaces.Reals(32, complex))
    assert model_of(problem, Layout.of(np.zeros((2, 32), complex))).factors


def test_tight_clusters_far_apart_keep_their_distances():
    random = np.random.default_rng(0)
    book = (1e3 * random.normal(size=(4, 1, 32)) + 0.1 * random.normal(size=(4, 10, 32))).reshape(40, 32).astype("f4")
    states = (book[np.arange(500) % 40] + 0.1 * random.normal(size=(500, 32))).astype("f4")
    truth = ((states.astype(float)[:, None] - book) ** 2).sum(2).argmin(1)
    np.testing.assert_array_equal(doq.Quantizer(doq.problems.squared_error(32), book).encode(states), truth)
