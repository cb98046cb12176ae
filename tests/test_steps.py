"""Each step of the default method, alone."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import gains, normals
from hypothesis import given
from hypothesis import strategies as st

import doqjax as doq
from doqjax.links import Noisy, as_link
from doqjax.solvers import ascent, cells, drawing, driver, hard, probing, seeding, soft
from doqjax.solvers.jumps import has_jumps
from doqjax.solvers.numbering import bisected, swapped
from doqjax.task import Task
from doqjax.trees import replace

CENTRES, SEED = np.array([[0, 0], [9, 0], [0, 9], [9, 9.0]]), np.uint32(1)
STATES = CENTRES[np.arange(2000) % 4] + normals(2000, 2) / 2


@pytest.fixture(scope="module")
def work():
    return Task(doq.problems.squared_error(2), STATES, 4).work


def draft_of(work, decisions):
    return driver.first_state(work, None if decisions is None else np.asarray(decisions, "f4")).best


def decisions_of(work, draft):
    return np.asarray(draft.decisions * work.unit)[: work.size]


@jax.jit
def settled(work, draft, passes):
    return hard.settle(
        work, draft, cells.radius_of(work, draft.decisions), hard.Hard(passes, work.blocks, 0.0), 0.0, 99
    )[0]


@jax.jit
def refilled(work, draft, amount):
    vacant = seeding.vacate(work, draft, amount, 0.0, SEED)
    return seeding.fill(work, draft, vacant, seeding.Seeding(8, 1), SEED), vacant


def clusters(decisions):
    return sorted(((decisions[:, None] - CENTRES) ** 2).sum(2).argmin(1))


def test_seeding_gives_each_cluster_a_decision(work):
    assert clusters(decisions_of(work, refilled(work, draft_of(work, None), 0)[0])) == [0, 1, 2, 3]


def test_relocation_moves_a_decision_that_is_hardly_missed_to_a_cluster_that_has_none(work):
    draft, vacant = refilled(work, settled(work, draft_of(work, [[0, -0.3], [0, 0.3], [9, 0], [0, 9]]), 1), 1)
    assert np.flatnonzero(vacant).tolist() in ([0], [1]) and clusters(decisions_of(work, draft)) == [0, 1, 2, 3]


def test_hard_steps_reach_the_centroids_and_measure_their_loss(work):
    draft = settled(work, draft_of(work, CENTRES + 1), 20)
    centroids = STATES.reshape(-1, 4, 2).mean(0)
    np.testing.assert_allclose(decisions_of(work, draft), centroids, atol=2e-3)
    loss = ((STATES.reshape(-1, 4, 2) - centroids) ** 2).sum(2).mean()
    assert work.objective.in_own_units(False, -draft.worth) == pytest.approx(loss, rel=1e-4)


def test_soft_steps_approach_the_centroids(work):
    @jax.jit
    def annealed(draft):
        radius = cells.radius_of(work, draft.decisions)
        return soft.anneal(soft.decision_adam(), work, draft, radius, soft.Soft(100, 1), 100, 0.5, 1.0, SEED)

    found = decisions_of(work, annealed(settled(work, draft_of(work, CENTRES + 1), 1)))
    np.testing.assert_allclose(found, STATES.reshape(-1, 4, 2).mean(0), atol=0.03)


def test_probing_finds_the_best_rate_where_the_gradient_misleads():
    states = gains(2000, 1)[:, 0]
    problem = doq.Problem(lambda x, g: x * (x <= g), doq.spaces.Box(0, 10), optimum=lambda g: g, optimum_is="decision")
    work = Task(problem, states, 1).work
    draft = jax.jit(lambda d: probing.probe(work, d, jnp.ones(work.slots), probing.Probing(200, 1), SEED))(
        draft_of(work, [[3.0]])
    )
    earned = [x * (x <= states).mean() for x in (decisions_of(work, draft)[0, 0], *states)]
    assert work.jumps and earned[0] > 0.99 * max(earned)


def test_bisecting_a_grid_makes_each_bit_move_all_its_points_alike():
    grid = np.stack(np.meshgrid(np.arange(8.0), 0.7 * np.arange(4)), -1).reshape(32, 2)
    grid = np.random.default_rng(0).permutation(grid)
    ordered = grid[np.asarray(bisected(jnp.asarray(grid)))]
    moves = [abs(ordered[np.arange(32) ^ 2**bit] - ordered) for bit in range(5)]
    np.testing.assert_allclose(
        moves, np.repeat([[[0, 0.7]], [[1, 0]], [[0, 1.4]], [[2, 0]], [[4, 0]]], 32, 1), atol=1e-6
    )


def test_many_flipped_bits_act_as_their_whole_matrix_does():
    link, matrix = as_link(0.1, 128), np.asarray(doq.channels.binary_symmetric(128, 0.1), float)
    assert isinstance(as_link(matrix, 128), type(link)) and as_link(np.roll(matrix, 1, 0), 128).factors[0].shape == (
        128,
        128,
    )
    values = normals(128, 3).astype("f")
    np.testing.assert_allclose(link.expected(values), matrix @ values, atol=1e-6)
    drawn = sum(
        chance * np.bincount(row, minlength=128) / len(row)
        for row, chance in zip(link.patterns, link.chances, strict=True)
    )
    np.testing.assert_allclose(drawn, matrix[0], atol=2e-3)


def test_numbering_matches_exhaustive_search():
    levels, link = np.array([0.0, 3, 1, 2]), np.asarray(doq.channels.binary_symmetric(4, 0.1))
    worth = -((levels[:, None] - levels) ** 2)
    order = np.asarray(swapped(Noisy((jnp.asarray(link),)), jnp.asarray(worth), 4))
    totals = [(link * worth[np.ix_(each, each)]).sum() for each in (order, *itertools.permutations(range(4)))]
    assert totals[0] == pytest.approx(max(totals)) and totals[0] > totals[1]


def test_ascent_solves_badly_scaled_quadratics_within_bounds():
    targets, scales = normals(3, 50).astype("f4"), np.array([[1], [4], [16]], "f4")

    def evaluate(z):
        return -(scales * (z - targets) ** 2).sum(0), -2 * scales * (z - targets)

    found = jax.jit(lambda z: ascent.ascend(evaluate, lambda z: z.clip(-1, 1), z, 100)[0])(jnp.zeros((3, 50)))
    np.testing.assert_allclose(found, targets.clip(-1, 1), atol=1e-3)


def test_a_jump_is_told_from_a_kink():
    a, b = normals(2, 500).astype("f4")
    assert has_jumps(jnp.floor, a, b) and not has_jumps(lambda x: jnp.where(x > 0, x, -2 * x), a, b)


@given(seed=st.integers(0, 2**31 - 1), spare=st.integers(0, 300))
def test_dealing_keeps_every_weight(seed, spare):
    random = np.random.default_rng(seed)
    weights = random.pareto(1, 100).astype("f4") * (random.random(100) < 0.8)
    dealt = drawing.dealt(drawing.Draw(np.arange(100), weights, 1 + random.pareto(1, 100)), 100 + spare, np.int32(seed))
    np.testing.assert_allclose(
        np.bincount(dealt.rows, dealt.weights, 100) / (100 + spare), weights / weights.sum(), rtol=1e-4
    )


def test_screening_keeps_rare_states_and_has_no_bias(work):
    states = normals(100_000, 2).astype("f4")
    states[::10_000, 1] = 300
    pilot = drawing.Pilot(replace(work.model), CENTRES.astype("f4"), states[1:1000])
    means, kept = [], []
    for seed in range(30):
        rows, weights, _ = map(np.asarray, drawing.screen(pilot, states, None, None, np.int32(seed), amount=2000))
        kept.append(len(set(rows[states[rows, 1] == 300])))
        means.append(weights @ states[rows] ** 2 / 100_000)
    assert np.mean(kept) > 9.7  # Of 10. An even sample would keep 0.2.
    np.testing.assert_allclose(np.mean(means, 0), (states**2).mean(0), rtol=0.02)
