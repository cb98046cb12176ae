"""Thresholds of encoders that read one number, against closed forms and against the encoders themselves."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas
import pytest
import scipy.io
from conftest import RATE, SMALL, SQUARED, gains, normals, reloaded
from hypothesis import given, settings
from hypothesis import strategies as st

import doqjax as doq
from doqjax.encoders import Nearest, Priced
from doqjax.files.exporting import EncoderLeftOut
from doqjax.links import as_link
from doqjax.objective import Objective
from doqjax.problems.multiband import thresholds as switching_gains
from doqjax.thresholds import thresholds_of
from doqjax.trees import replace

LEVELS = np.array([3.0, -1, 0, 1])
LINE = doq.spaces.Box(-9, 9)


def assert_describes(quantizer, numbers, **options):
    thresholds, indices = thresholds_of(quantizer, **options)
    numbers = np.ravel(numbers).astype(thresholds.dtype)
    assert (np.diff(thresholds) > 0).all() and len(thresholds)
    np.testing.assert_array_equal(indices[np.searchsorted(thresholds, numbers, "right")], quantizer.encode(numbers))
    return thresholds, indices


def priced(link=None, tolls=(0, 0, 0, 0), kind="mean"):
    objective = Objective(kind, np.float32(1), as_link(link, 4))
    return doq.Quantizer(SQUARED, LEVELS, encoder=Priced(objective, np.float32(tolls), None))


@settings(max_examples=10)
@given(
    st.lists(st.integers(-500, 500), min_size=4, max_size=4, unique=True),
    st.sampled_from([(1, 0), (1e-12, 0), (1e9, 0), (1, 1e5)]),
)
def test_squared_error_switches_at_the_midpoints_at_any_scale(steps, placing):
    levels = np.array(steps) * placing[0] + placing[1]
    thresholds, indices = thresholds_of(doq.Quantizer(SQUARED, levels))
    ordered = np.sort(levels)
    np.testing.assert_allclose(thresholds, (ordered[1:] + ordered[:-1]) / 2, 2e-7, 1e-4 * placing[0])
    np.testing.assert_array_equal(indices, np.argsort(levels))


@pytest.mark.parametrize("noise", [1.0, 1e-12])
def test_one_band_switches_where_the_paper_says(noise):
    powers = np.array([0.5, 1, 2, 5])
    problem = doq.problems.multiband_ee(1, noise=noise, max_power=5)
    thresholds, indices = assert_describes(doq.Quantizer(problem, powers), noise * gains(SMALL, 1))
    np.testing.assert_allclose(thresholds, switching_gains(powers, noise=noise)[::-1], 1e-5)
    assert indices.tolist() == [3, 2, 1, 0]


def test_tolls_and_links_move_the_thresholds():
    thresholds, indices = thresholds_of(priced(tolls=[np.nan, 0, 0, 0.5]))
    np.testing.assert_allclose(thresholds, [-0.5, 0.75], 1e-6)
    assert indices.tolist() == [1, 2, 3]
    # Over a link, squared error is a line in the state for each index.
    link = np.asarray(doq.channels.binary_symmetric(4, 0.1))
    mean, square = link @ LEVELS, link @ LEVELS**2
    for kind in ("mean", "squared"):
        thresholds, indices = assert_describes(priced(link, kind=kind), 3 * normals(SMALL))
        if kind == "mean":
            np.testing.assert_allclose(thresholds, np.diff(square[indices]) / np.diff(2 * mean[indices]), 1e-5)


def test_an_index_may_have_several_intervals_or_none():
    problem = doq.Problem(lambda x, g: -abs(x - abs(g)), LINE)
    thresholds, indices = thresholds_of(doq.Quantizer(problem, [0.0, 2, -1, 2]), state=0.0)
    np.testing.assert_allclose(thresholds, [-1, 1], 1e-6)
    assert indices.tolist() == [1, 0, 1]


def test_narrow_peaks_far_from_zero_are_found():
    problem = doq.Problem(lambda x, g: jnp.exp(-((x - g) ** 2)), doq.spaces.Reals(()))
    thresholds, indices = thresholds_of(doq.Quantizer(problem, 1e5 + LEVELS), state=0.0)
    np.testing.assert_allclose(thresholds - 1e5, [-0.5, 0.5, 2], atol=0.01)
    assert indices.tolist() == [1, 2, 3, 0]


def test_steps_and_whole_numbers():
    rates = doq.Quantizer(doq.Problem(lambda r, snr: r * (snr >= 2**r - 1), LINE), [1.0, 2, 3, 4])
    thresholds, indices = thresholds_of(rates, state=0.0)
    assert thresholds.tolist() == [3, 7, 15] and indices.tolist() == [0, 1, 2, 3]
    wanted = doq.Quantizer(doq.Problem(lambda x, mode: -abs(x - jnp.array([0, 0, 3, 1])[mode]), LINE), LEVELS)
    thresholds, indices = thresholds_of(wanted, low=0, state=0)
    assert thresholds.tolist() == [2, 3] and indices.tolist() == [2, 0, 3]


def test_centroids_and_networks():
    nearest = doq.Quantizer(None, LEVELS, encoder=Nearest(jnp.array(LEVELS)[:, None]))
    np.testing.assert_allclose(thresholds_of(nearest, state=0.0).thresholds, [-0.5, 0.5, 2], 1e-6)
    trainer = doq.networks.Adam(max_steps=20)
    learned = doq.learn(doq.Quantizer(SQUARED, LEVELS), 2 * normals(SMALL), trainer=trainer)
    assert_describes(learned, normals(SMALL, seed=1) ** 3)


def test_double_precision():
    with jax.enable_x64():
        thresholds, indices = thresholds_of(doq.Quantizer(SQUARED, 1e10 + LEVELS))
    np.testing.assert_allclose(thresholds - 1e10, [-0.5, 0.5, 2], atol=1e-5)
    assert indices.tolist() == [1, 2, 3, 0]


def test_periodic_utilities_and_black_boxes_need_bounds():
    periodic = doq.Problem(lambda x, g: jnp.cos(x - g), LINE)
    opaque = doq.Problem(lambda x, g: np.cos(x - g), LINE, black_box=True)
    for problem in (periodic, opaque):
        quantizer = doq.Quantizer(problem, [0.0, 2, 4])
        with pytest.raises(ValueError, match="low= and high="):
            thresholds_of(quantizer, state=0.0)
        thresholds, indices = thresholds_of(quantizer, low=0, high=2 * np.pi, state=0.0)
        np.testing.assert_allclose(thresholds, [1, 3, 2 + np.pi], 1e-6)
        assert indices.tolist() == [0, 1, 2, 0]


def test_what_has_no_thresholds_is_refused(book):
    with pytest.raises(ValueError, match="this reads 2"):
        thresholds_of(book)
    with pytest.raises(ValueError, match="this reads 2"):
        thresholds_of(doq.Quantizer(SQUARED, [1j, 1]))
    with pytest.raises(ValueError, match="state="):
        thresholds_of(doq.Quantizer(doq.Problem(lambda x, g: x * g, LINE), LEVELS))
    for bounds in ({"low": 1, "high": 1}, {"low": np.nan}):
        with pytest.raises(ValueError, match="less than high"):
            thresholds_of(doq.Quantizer(SQUARED, LEVELS), **bounds)


@pytest.mark.filterwarnings("error::doqjax.files.exporting.EncoderLeftOut")
def test_tables_hold_the_thresholds(tmp_path):
    quantizer = priced(0.1)
    thresholds, indices = thresholds_of(quantizer)
    doq.export(quantizer, tmp_path / "book.mat")
    held = scipy.io.loadmat(tmp_path / "book.mat", squeeze_me=True)
    assert (held["thresholds"].tolist(), held["indices"].tolist()) == (thresholds.tolist(), indices.tolist())
    doq.export(quantizer, tmp_path / "book.csv")
    table = pandas.read_csv(tmp_path / "book_thresholds.csv", dtype="float32")
    assert table["from"].tolist() == [-np.inf, *thresholds] and table["below"].tolist() == [*thresholds, np.inf]
    assert table["index"].tolist() == indices.tolist()
    assert pandas.read_csv(tmp_path / "book.csv").to_numpy().ravel().tolist() == LEVELS.tolist()


def test_no_table_drops_an_encoder_in_silence(tmp_path):
    wide = replace(doq.Quantizer(RATE, gains(4)), encoder=priced(0.1).encoder)
    bare = replace(reloaded(priced(0.1), tmp_path), problem=None)
    for quantizer, suffix in [(wide, "mat"), (wide, "csv"), (wide, "npy"), (priced(0.1), "npy"), (bare, "mat")]:
        with pytest.warns(EncoderLeftOut, match=r"\.c or \.jax"):
            doq.export(quantizer, tmp_path / f"book.{suffix}")


@pytest.mark.slow
def test_a_team_exports_the_thresholds_of_each_sender(tmp_path):
    """Picking the better of two uniform gains with a bit from each is best done with thresholds of 1/3 and 2/3."""
    problem, states = doq.Problem(jnp.dot, doq.spaces.Finite(np.eye(2))), np.random.default_rng(0).random((10**5, 2))
    team = doq.design(problem, states, (2, 2), senders=list(states.T))
    found = [assert_describes(sender, states[:SMALL, 0])[0] for sender in team.senders]
    np.testing.assert_allclose(np.sort(np.concatenate(found)), [1 / 3, 2 / 3], atol=0.03)
    doq.export(team, tmp_path / "team.mat")
    held = scipy.io.loadmat(tmp_path / "team.mat")
    assert [held["thresholds_0"].item(), held["thresholds_1"].item()] == np.concatenate(found).tolist()
    first, second = np.asarray(team.encode(list(states[:SMALL].T))).T
    np.testing.assert_array_equal(held["decisions"][first * held["sizes"][1] + second], team(list(states[:SMALL].T)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"size": doq.codes.Sum((4, 2))},
        {"size": 8, "constraint": doq.Limit(lambda x, g: abs(x - g), 0.3, per_index=True)},
    ],
    ids=["parts", "per_index"],
)
def test_searches_and_limits_for_each_index_have_no_thresholds_from_rounding(options):
    quantizer = doq.design(SQUARED, normals(SMALL), **options)
    thresholds, indices = assert_describes(quantizer, normals(SMALL, seed=1))
    swept = np.asarray(quantizer.encode(np.linspace(-20, 20, 20 * SMALL))).reshape(20 * SMALL, -1)
    firsts = np.r_[True, (swept[1:] != swept[:-1]).any(1)]
    assert abs(thresholds).max() < 20 and swept[firsts].tolist() == indices.reshape(len(indices), -1).tolist()
