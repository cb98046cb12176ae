"""Codes in parts, against exhaustive search, closed forms and NumPy."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import channels, gains, normals, reloaded
from hypothesis import given
from hypothesis import strategies as st

import doqjax as doq
from doqjax import codes, spaces, standards
from doqjax.parts import bits as binary
from doqjax.parts import tuning

SQUARED = doq.problems.squared_error(8)
TRAIN, TEST = normals(6000, 8).astype("f"), normals(1000, 8, seed=1).astype("f")
LLOYD_MAX = {1: 0.3634, 2: 0.1175}  # The least squared error of one Gaussian number, by its bits.


def error(quantizer, states=TEST):
    return np.mean((np.asarray(quantizer(states)) - states) ** 2)


def least_error(quantizer, states=TEST):
    return ((states[:, None] - np.asarray(quantizer.decisions)) ** 2).mean(-1).min(1).mean()


@pytest.fixture(scope="module")
def summed():
    return doq.design(SQUARED, TRAIN, codes.Sum([16, 16, 8]))


def test_a_sum_decodes_to_the_sum_of_its_entries(summed):
    indices = np.asarray(summed.encode(TEST))
    assert (indices.shape, summed.bits, len(summed)) == ((1000, 3), 11, 2048)
    assert [table.shape for table in summed.parts] == [(16, 8), (16, 8), (8, 8)]
    by_hand = sum(np.asarray(table)[own] for table, own in zip(summed.parts, indices.T, strict=True))
    np.testing.assert_allclose(summed.decode(indices), by_hand, atol=1e-5)


def test_a_sum_lies_between_the_bound_and_scalar_quantizers(summed):
    assert 2 ** (-2 * 11 / 8) < error(summed) < 0.9 * (5 * LLOYD_MAX[1] + 3 * LLOYD_MAX[2]) / 8


def test_a_wide_search_finds_the_best_of_all_decisions(summed):
    assert error(summed) == pytest.approx(least_error(summed), rel=0.01)
    assert error(summed.with_width(1)) > 1.1 * error(summed)


def test_evaluate_agrees_with_numpy(summed):
    assert doq.evaluate(summed, TEST).mean_regret == pytest.approx(8 * error(summed), rel=1e-4)


@pytest.mark.parametrize("chance", [0.02, 1.0])
def test_flipped_bits_cost_what_the_sum_over_all_patterns_says(summed, chance):
    sent = np.ravel_multi_index(np.asarray(summed.encode(TEST)).T, summed.sizes)
    flips = np.bitwise_count(sent[:, None] ^ np.arange(2048)).astype(int)
    errors = ((TEST[:, None] - np.asarray(summed.decisions)) ** 2).sum(-1)
    chances, report = chance**flips * (1 - chance) ** (11 - flips), doq.evaluate(summed, TEST, link=chance)
    assert report.mean_regret == pytest.approx((chances * errors).sum(1).mean(), rel=0.01)
    assert report.squared_regret == pytest.approx((chances * errors**2).sum(1).mean(), rel=0.03)
    assert (chances * (errors <= report.regret_quantiles[89])).sum(1).mean() == pytest.approx(0.9, abs=0.02)


@given(st.lists(st.integers(1, 300), min_size=1, max_size=5).filter(lambda sizes: max(sizes) > 1), st.randoms())
def test_bits_are_each_index_in_binary(sizes, random):
    indices = [random.randrange(size) for size in sizes]
    text = "".join(format(i, f"0{(n - 1).bit_length()}b") for i, n in zip(indices, sizes, strict=True) if n > 1)
    bits = binary.to_bits(np.array(indices), sizes=tuple(sizes))
    assert "".join(map(str, bits)) == text
    assert binary.from_bits(bits, sizes=tuple(sizes)).tolist() == indices


@given(st.integers(11, 2000), st.integers(10, 10**6), st.booleans())
def test_the_parts_take_exactly_the_bits(bits, states, smooth):
    assert sum(np.log2(tuning.sum_sizes(bits, states, smooth))) == bits


def test_jit_vmap_and_leading_axes(summed):
    states = TEST[:6]
    indices = np.asarray(summed.encode(states))
    round_trip = jax.jit(jax.vmap(lambda q, g: q.from_bits(q.to_bits(q.encode(g))), (None, 0)))
    np.testing.assert_array_equal(round_trip(summed, states), indices)
    np.testing.assert_array_equal(summed.encode(states.reshape(2, 3, 8)), indices.reshape(2, 3, 3))
    assert summed.decode(indices[0]).shape == (8,)
    assert summed(states[:0]).shape == (0, 8)
    assert np.isnan(jax.jit(summed.decode)(np.array([0, 0, 8]))).all()


def test_a_file_gives_the_same_indices_and_decisions(summed, tmp_path):
    loaded = reloaded(summed, tmp_path)
    np.testing.assert_array_equal(loaded.encode(TEST), summed.encode(TEST))
    np.testing.assert_array_equal(loaded(TEST), summed(TEST))
    with pytest.raises(ValueError, match="this code's decisions are"):
        reloaded(summed, tmp_path, problem=doq.Problem(lambda x, g: x @ g[:2], spaces.Sphere(2)))


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda q: q.decode(np.zeros((5, 2), int)), r"shape \(\.\.\., 3\)"),
        (lambda q: q.decode([0, 0, 8]), "index 8 of part 2 is outside 0 to 7"),
        (lambda q: q.decode([0.0, 0.0, 1.0]), "integers"),
        (lambda q: q.from_bits(np.zeros(12, int)), r"shape \(\.\.\., 11\)"),
        (lambda q: q.from_bits(np.full(11, 2)), "zeros and ones"),
        (lambda q: doq.evaluate(q, TEST, link=np.eye(4)), "chance that a bit is flipped"),
        (lambda _: len(standards.etype_ii()), "too many decisions to list"),
        (lambda _: doq.design(SQUARED, TRAIN[:100], bits=64), "too few states for 64 bits"),
        (lambda _: doq.design(SQUARED, TRAIN[:100], bits=8), "too few states for 8 bits"),
        (lambda _: jax.jit(lambda g: doq.design(SQUARED, g, bits=12))(TRAIN), r"pass a code such as codes.Sum\(\(\d"),
        (lambda _: doq.design(SQUARED, TRAIN, bits=0), "bits must be"),
        (lambda _: doq.design(SQUARED, TRAIN, bits=16, link=0.01), "link= does not combine"),
        (lambda _: doq.design(SQUARED, TRAIN, bits=16, max_entropy=3), "max_entropy= does not combine"),
        (lambda _: doq.design(SQUARED, TRAIN, codes.Product([4] * 3)), "3 equal slices"),
        (lambda _: doq.design(SQUARED, TRAIN, codes.Rule(jnp.add, [spaces.Reals(4)] * 2, [4, 4])), r"shape \(8,\)"),
        (lambda _: codes.Sum(16), "sizes lists"),
        (lambda _: codes.Product([2, 4], shared=True), "equal sizes"),
        (lambda _: codes.Rule(jnp.add, [spaces.Reals(8)], [4, 4]), "one space for each"),
    ],
)
def test_mistakes_are_named(summed, use, message):
    with pytest.raises(ValueError, match=message):
        use(summed)


def test_a_shared_product_finds_the_lloyd_max_levels():
    quantizer = doq.design(SQUARED, TRAIN, codes.Product([4] * 8, shared=True))
    np.testing.assert_allclose(np.sort(quantizer.parts[0][:, 0]), [-1.510, -0.453, 0.453, 1.510], atol=0.04)
    np.testing.assert_allclose(quantizer.parts[0], quantizer.parts[7], atol=1e-6)


def test_few_bits_are_a_table():
    quantizer, table = doq.design(SQUARED, TRAIN, bits=3), doq.design(SQUARED, TRAIN, 8)
    np.testing.assert_array_equal(quantizer.encode(TEST), table.encode(TEST)[:, None])
    np.testing.assert_array_equal(quantizer.decisions, table.decisions)
    regrets = [doq.evaluate(each, TEST, link=0.1).mean_regret for each in (quantizer, table)]
    assert regrets[0] == pytest.approx(regrets[1], rel=1e-5)


def both_polarisations(beam, turn):
    return jnp.concatenate([beam, turn * beam]) / 2**0.5


def test_a_rule_that_leaves_the_space_is_refused():
    code = codes.Rule(lambda a, b: 2 * jnp.append(a, b), [spaces.Sphere(4)] * 2, [4, 4])
    with pytest.raises(ValueError, match="leaves the problem's space"):
        doq.design(doq.Problem(jnp.dot, spaces.Sphere(8), optimum=spaces.Sphere(8).project), TRAIN[:100], code)


@pytest.mark.slow
@pytest.mark.parametrize(
    "turns", [spaces.Phases(1), spaces.Finite(1j ** np.arange(4)[:, None])], ids=["free", "listed"]
)
def test_a_rule_beats_the_grid_of_type_i(turns, tmp_path):
    problem, code = (
        doq.problems.beamforming(tx=4),
        codes.Rule(both_polarisations, [spaces.Sphere(2, complex), turns], [8, 4]),
    )
    quantizer, test = doq.design(problem, channels(6000, 4), code), channels(2000, 4, seed=1)
    by_hand = np.array([both_polarisations(*pair) for pair in itertools.product(*quantizer.parts)])
    np.testing.assert_allclose(quantizer.decisions, by_hand, atol=1e-5)
    gain = np.mean(abs((test * quantizer(test)).sum(1)) ** 2)
    assert gain == pytest.approx((abs(test @ by_hand.T) ** 2).max(1).mean(), rel=1e-3)
    grid = np.asarray(standards.type_i(columns=2, rows=1, subbands=1).decisions)[:, 0]
    assert gain > (abs(test @ grid.T) ** 2).max(1).mean()

    np.testing.assert_array_equal(reloaded(quantizer, tmp_path, rule=code)(test), quantizer(test))
    with pytest.raises(ValueError, match="rule="):
        reloaded(quantizer, tmp_path)
    with pytest.raises(ValueError, match="other decisions"):
        reloaded(quantizer, tmp_path, rule=codes.Rule(lambda b, t: both_polarisations(b, -t), code.spaces, code.sizes))


@pytest.mark.slow
def test_a_product_sets_the_keys_of_a_dict_and_decodes_without_its_utility(tmp_path):
    space = {"level": spaces.Box(-1, 1), "way": spaces.Sphere(2)}
    problem = doq.Problem(lambda x, g: x["way"] @ g[1:] - (x["level"] - g[0]) ** 2, space)
    quantizer = doq.design(problem, TRAIN[:, :3], codes.Product([2, 32]))
    indices = quantizer.encode(TEST[:, :3])
    decisions = reloaded(quantizer, tmp_path).decode(indices)
    np.testing.assert_allclose(np.sort(quantizer.parts[0]), [-0.798, 0.798], atol=0.06)
    cosines = (decisions["way"] * TEST[:, 1:3]).sum(1) / np.linalg.norm(TEST[:, 1:3], axis=1)
    assert 1 - cosines.mean() < 1.5 * (1 - np.sinc(1 / 32))  # What 32 even directions lose.


@pytest.mark.slow
def test_fifteen_bits_beat_the_eighteen_of_wifi():
    quantizer = doq.design(doq.problems.beamforming(tx=4), channels(30_000, 4), bits=15)
    assert 0.75 * 2**-5 < doq.evaluate(quantizer, channels(10_000, 4, seed=1)).relative_loss < 0.0332


@pytest.mark.slow
def test_bits_find_that_bands_are_on_or_off():
    quantizer = doq.design(doq.problems.sum_rate(12, noise=1.0, max_power=6.0), gains(20_000, 12), bits=12)
    test = gains(2000, 12, seed=1)
    best_first = -np.sort(-test)
    on_off = np.max([np.log1p(best_first[:, :k] * 6 / k).sum(1) for k in range(1, 13)], 0)
    assert np.log1p(quantizer(test) * test).sum(1).mean() > 0.9995 * on_off.mean()


@pytest.mark.slow
def test_a_utility_with_cliffs_gets_safe_decisions():
    problem = doq.Problem(lambda rate, g: (rate * (rate <= g)).sum(), spaces.Box(np.zeros(6), 1))
    train, test = np.random.default_rng(0).uniform(size=(2, 4000, 6))
    rates = np.asarray(doq.design(problem, train, bits=12)(test))
    assert (rates * (rates <= test)).mean() > 0.97 * 0.4  # Four levels for each number earn 2/5 at best.


@pytest.mark.slow
def test_a_design_under_jit_is_the_same_and_has_no_derivative(summed):
    def design(states):
        return doq.design(SQUARED, states, codes.Sum([16, 16, 8]))

    assert error(jax.jit(design)(TRAIN)) == pytest.approx(error(summed), rel=0.03)
    with pytest.raises(ValueError, match="cannot differentiate the design of a code in parts"):
        jax.eval_shape(jax.grad(lambda states: design(states).parts[1].sum()), TRAIN)
