"""`sweep`, `smallest` and `compare` take what `design` takes, and judge on the right rows."""

import json

import numpy as np
import pytest
from conftest import RATE, SMALL, SQUARED, channels, compilations, gains, normals

import doqjax as doq
from doqjax.analysis.sizes import names_of
from doqjax.analysis.splits import Study

STATES, TEST = gains(SMALL), gains(SMALL, seed=1)


def rates(powers, states):
    return np.log1p(np.asarray(powers, float) * states).sum(-1)


def power(x, g):
    return x.sum()


def numbered(count, **arguments):
    """A study in which every array holds its rows' numbers."""
    rows = np.arange(1.0, count + 1)
    options = {"weights": rows, "optima": rows[:, None], "senders": [list(rows), {"a": rows, "b": rows[:, None]}]}
    arguments = {"test": None, "test_options": None, "folds": None, "hold_out": True} | arguments
    return Study(SQUARED, rows, options, **arguments)


def rows_of(sample):
    first, second = sample.options["senders"]
    for array in (sample.options["weights"], sample.options["optima"], first, second["a"], second["b"]):
        np.testing.assert_array_equal(array.ravel(), sample.states.ravel())
    return sample.states.ravel().astype(int).tolist()


@pytest.mark.parametrize("count", [4, 23, 100])
def test_everything_that_goes_row_by_row_is_held_out_together(count):
    study = numbered(count)
    train, test = rows_of(study.train), rows_of(study.test)
    assert len(test) == count // 4 and sorted(train + test) == list(range(1, count + 1))


def test_folds_are_consecutive_and_unseen(monkeypatch):
    seen = []
    monkeypatch.setattr("doqjax.analysis.splits.pooled", lambda *_: None)
    numbered(7, folds=3).points(lambda sample: {0: rows_of(sample)}, lambda q, s: seen.append((q, rows_of(s))))
    assert seen[:3] == [([4, 5, 6, 7], [1, 2, 3]), ([1, 2, 3, 6, 7], [4, 5]), ([1, 2, 3, 4, 5], [6, 7])]


def test_folds_against_weighted_means_in_numpy():
    """The best single point for squared error is the mean, so every figure has a closed form."""
    states = normals(SMALL) + np.linspace(0, 3, SMALL)[:, None]
    weights, blocks = np.linspace(1, 4, SMALL), np.arange(SMALL).reshape(2, -1)
    results = doq.sweep(SQUARED, states, [1], folds=2, weights=weights)
    ((quantizer, report),) = results
    centres = [np.average(states[rows, 0], weights=weights[rows]) for rows in blocks[::-1]]
    regrets = (states[blocks, 0] - np.array(centres)[:, None]) ** 2
    each = np.average(regrets, 1, weights[blocks])
    assert quantizer.decisions[0, 0] == pytest.approx(np.average(states[:, 0], weights=weights), abs=2e-3)
    np.testing.assert_allclose([fold.mean_regret for fold in report.folds], each, rtol=3e-3)
    assert report.mean_regret == pytest.approx(np.average(regrets.ravel(), weights=weights), rel=3e-3)
    assert results.to_frame().loc[1, "mean_regret_spread"] == pytest.approx(each.std(ddof=1), abs=0.01)
    for at, level in [(49, 0.5), (89, 0.9)]:
        below = np.average(regrets.ravel() <= report.regret_quantiles[at], weights=weights)
        assert below == pytest.approx(level, abs=0.012)
    written = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert len(written["folds"]) == 2 and written["relative_loss_spread"] is None and "2 folds" in repr(report)


def test_folds_share_the_programs_of_the_design_on_all_states():
    study = Study(RATE, STATES, {}, None, None, 3, hold_out=False)
    study.design(study.train, 2)
    with compilations() as compiled:
        study.design(study.train.rows(np.arange(1333)), 2)
    assert not compiled


def test_the_error_of_folds_covers_a_drift():
    states = normals(SMALL) * np.repeat([1, 3], SMALL // 2)[:, None]
    report = doq.sweep(SQUARED, states, [1], folds=2, weights=np.ones(SMALL))[0].report
    assert report.mean_regret_error == pytest.approx(4, rel=0.1)  # The folds lose 1 and 9.


def test_test_options_weigh_the_test_states():
    weights = TEST[:, 0] ** 2
    results = doq.sweep(RATE, STATES, [4, 2, 4], test=TEST, test_options={"weights": weights}, weights=STATES[:, 0])
    assert results.sizes == [4, 2, 4] and results.bits == [2, 1, 2]
    for quantizer, report in results:
        assert report.mean_utility == pytest.approx(np.average(rates(quantizer(TEST), TEST), weights=weights), rel=1e-5)


def test_smallest_follows_the_weights():
    lopsided = (STATES[:, 0] > 20 * STATES[:, 1]) * 1.0  # One decision, all on the first band, serves these.
    assert len(doq.smallest(RATE, STATES, relative_loss=0.01, weights=lopsided)) == 1
    assert len(doq.smallest(RATE, STATES, relative_loss=0.01, test=TEST)) == 3


@pytest.mark.slow
def test_smallest_is_judged_over_the_link():
    assert len(doq.smallest(RATE, STATES, relative_loss=0.01, test=TEST, link=1e-4)) == 4
    with pytest.raises(ValueError, match="no size up to 4"):
        doq.smallest(RATE, STATES, relative_loss=0.01, test=TEST, link=0.2, max_size=7)


@pytest.mark.slow
def test_compare_scores_every_row_over_the_link_and_shows_what_it_spends():
    table = doq.compare(RATE, STATES, 4, test=TEST, link=0.05, constraint=(power, 3.0))
    link, spent = np.asarray(doq.channels.binary_symmetric(4, 0.05)), table.to_frame()["constraint"]
    for name, (quantizer, report) in table.items():
        chances, decisions = link[quantizer.encode(TEST)], np.asarray(quantizer.decisions)
        assert report.mean_utility == pytest.approx((chances * rates(decisions, TEST[:, None])).sum(1).mean(), rel=1e-4)
        assert spent[name] == pytest.approx((chances @ decisions.sum(1)).mean(), rel=1e-4)
    assert spent["doqjax"] < 3.1 and spent["Algorithm 1"] > 4.9
    assert "constraint ≤ 3" in repr(table) and "Algorithm 1" in table.notes[0] and "doqjax" not in table.notes[0]


@pytest.mark.slow
def test_every_row_of_compare_sees_only_the_observations():
    states, test = normals(SMALL), normals(SMALL, seed=1)
    seen, test_seen = states + normals(SMALL, seed=2), test + normals(SMALL, seed=3)
    table = doq.compare(SQUARED, states, 4, observations=seen, test=test, test_options={"observations": test_seen})
    for quantizer, report in table.values():
        assert report.mean_regret == pytest.approx(float(((quantizer(test_seen) - test) ** 2).mean()), rel=1e-4)
    regrets = table.to_frame()["mean_regret"]
    best = 0.5 + 0.5 * 0.1175  # What the noise hides, and Lloyd and Max's loss on the rest.
    np.testing.assert_allclose(regrets[["doqjax", "k-means, best for the cell"]], best, rtol=0.08)
    assert regrets["doqjax, for exact observations"] > 1.15 * best


@pytest.mark.slow
def test_senders_beat_senders_designed_one_by_one():
    """The better of two uniform gains, with a bit from each: 35/54 at best, and 5/8 with both cuts in the middle."""
    problem = doq.Problem(lambda x, g: x @ g, doq.spaces.Finite(np.eye(2)))
    states, test = np.random.default_rng(0).uniform(size=(2, 20_000, 2))
    unseen = {"senders": list(states.T), "test": test, "test_options": {"senders": list(test.T)}}
    table = doq.compare(problem, states, 2, others={"central": np.eye(2)}, **unseen)
    np.testing.assert_allclose(table.to_frame()["mean_utility"], [35 / 54, 5 / 8, 2 / 3], atol=0.005)
    assert list(table) == ["doqjax", "one by one", "central"] and "central" in table.notes[0]
    results = doq.sweep(problem, states, [(2, 1), 2], **unseen)
    assert results.bits == [1, 2] and results[0].report.mean_utility == pytest.approx(5 / 8, abs=0.005)
    assert results.to_frame().loc[2, "central_regret"] == pytest.approx(0, abs=1e-6)
    assert doq.smallest(problem, states, relative_loss=0.05, **unseen).sizes == (2, 2)


@pytest.mark.slow
def test_studies_count_bits():
    results = doq.sweep(RATE, STATES, bits=[1, 2], test=TEST, objective="relative")
    assert (
        results.size_for(0.01) == 2 and results.compression_rate(0.1) == 2 and results.to_frame().index.name == "bits"
    )
    assert doq.smallest(RATE, STATES, relative_loss=0.01, bits=8, test=TEST).bits == 2


@pytest.mark.slow
def test_many_bits_beat_sending_the_optimum():
    problem = doq.problems.beamforming(tx=4)
    states, test = channels(2, 4 * SMALL, 4)
    table = doq.compare(problem, states, bits=12, test=test)
    for quantizer, report in table.values():
        gain = (abs((np.asarray(quantizer(test)) * test).sum(1)) ** 2).mean()
        assert quantizer.bits == 12 and report.mean_utility == pytest.approx(gain, rel=1e-4)
    assert table["doqjax"].report.mean_regret < 0.9 * table["nearest to the optimum"].report.mean_regret


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sizes": None}, "either sizes"),
        ({"bits": [2]}, "either sizes"),
        ({"sizes": 4}, "a list of sizes"),
        ({"sizes": [2, 0]}, "at least 1"),
        ({"folds": 1}, "at least 2"),
        ({"folds": SMALL + 1}, "2001 folds of 2000 states"),
        ({"folds": 2, "test": TEST}, "not both"),
        ({"folds": 2, "weights": np.arange(SMALL) < 5}, "rows 1000 to 1999"),
        ({"folds": 2, "observations": STATES[:5]}, "5 observations for 2000 states"),
        ({"folds": 2, "senders": [STATES, STATES[:5]]}, "5 views of sender 1"),
        ({"folds": 2, "states": lambda key, n: gains(n)}, "an array of states"),
        ({"senders": STATES}, "a list of what each"),
        ({"test_options": {"weights": TEST[:, 0]}}, "test=, which is missing"),
        ({"test": TEST, "test_options": {"link": 0}}, r"got \['link'\]"),
        ({"test": TEST, "test_options": {"optima": TEST[:5]}}, "5 optima for 2000 states"),
        ({"test": TEST, "observations": STATES}, "test_options={'observations'"),
        ({"test": TEST, "senders": [STATES]}, "test_options={'senders'"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        doq.sweep(RATE, **{"states": STATES, "sizes": [2]} | options)


def test_different_sizes_get_different_names():
    sizes = [4, (8, 4), doq.codes.Sum([2] * 4), doq.codes.Sum([2] * 4, width=3), 4]
    assert names_of(sizes) == [4, "8x4", "Sum 2^4", "Sum 2^4 (4)", 4]


def test_a_loss_that_is_only_a_lower_bound_is_not_within_anything():
    results = doq.sweep(RATE, STATES, [4])
    vars(results[0].report)["settled"] = False
    with pytest.raises(ValueError, match="has not settled"):
        results.size_for(0.5)
