"""Links, limits, observations and weights together, checked in NumPy."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import reloaded
from scipy.special import expit

import doqjax as doq


def fails(rate, snr):
    return jax.nn.sigmoid(-2.5 * (snr - 10 * jnp.log10(2**rate - 1) - 1.5))


def draw(count, seed):
    random = np.random.default_rng(seed)
    snr = random.uniform(0, 25, count)
    return snr, snr + 2 * random.normal(size=count)


RATES = doq.Problem(lambda rate, snr: rate * (1 - fails(rate, snr)), doq.spaces.Box(0.15, 7.4))
EACH = doq.Limit(fails, 0.04, per_index=True)


def in_numpy(rates, sent, snr, link=None, weights=None):
    """The mean earned, the failures on average and for each index that is sent, and the entropy."""
    rates, sent = np.asarray(rates, float), np.asarray(sent)
    weights = np.ones(len(snr)) if weights is None else weights
    flips = np.bitwise_count(sent[:, None] ^ np.arange(len(rates))).astype(int)
    chances = (link or 0.0) ** flips * (1 - (link or 0.0)) ** (np.log2(len(rates)) - flips)
    failing = expit(-2.5 * (snr[:, None] - 10 * np.log10(2**rates - 1) - 1.5))
    failures, mass = (chances * failing).sum(1), np.bincount(sent, weights)
    shares = mass[mass > 0] / mass.sum()
    return {
        "earned": np.average((chances * rates * (1 - failing)).sum(1), weights=weights),
        "failures": np.average(failures, weights=weights),
        "by_index": np.bincount(sent, weights * failures)[mass > 0] / mass[mass > 0],
        "entropy": -shares @ np.log2(shares),
    }


@pytest.mark.parametrize(
    ("known", "options"),
    [
        pytest.param(2.863, {}, marks=pytest.mark.slow),
        pytest.param(2.795, {"constraint": (fails, 0.04)}, marks=pytest.mark.slow),
        (2.784, {"constraint": EACH}),
        pytest.param(2.724, {"constraint": (fails, 0.04), "link": 0.01}, marks=pytest.mark.slow),
    ],
)
def test_rate_tables(known, options, tmp_path):
    (train, seen), (test, seen_in_test) = draw(200_000, 0), draw(10**6, 1)
    table = doq.design(RATES, train, 8, observations=seen, **options)
    found = in_numpy(table.decisions, table.encode(seen_in_test), test, options.get("link"))
    assert found["earned"] == pytest.approx(known, rel=0.005)
    # A failure has a standard deviation of 0.15, so 3 standard errors are 0.001 in all and 0.003 for an index.
    assert "constraint" not in options or found["failures"] < 0.041
    if options.get("constraint") is EACH:
        assert found["by_index"].max() < 0.043 and (np.diff(table.decisions) > 0).all()
        loaded = reloaded(table, tmp_path, problem=RATES, cost=fails)
        (spending,) = doq.evaluate(loaded, test, observations=seen_in_test).limits
        np.testing.assert_allclose(spending.by_index, found["by_index"], rtol=1e-3)


SNR, SEEN = draw(8000, 2)
OPTIONS = {
    "link": 0.01,
    "max_entropy": 1.5,
    "constraint": (fails, 0.02),
    "per_index": doq.Limit(fails, 0.03, per_index=True),
    "observations": SEEN,
    "weights": np.exp(-SNR / 15),
}


def best_simple_table(inputs, options, limits):
    """What the best of many tables with evenly spaced thresholds and rates earns within the limits."""
    best = 0
    for width, margin in itertools.product(np.arange(3, 12.5, 0.5), np.arange(-1, 9, 0.5)):
        rates = np.clip(np.log2(1 + 10 ** ((np.arange(4) * width - margin) / 10)), 0.15, 7.4)
        sent = np.clip(inputs // width, 0, 3).astype(int)
        found = in_numpy(rates, sent, SNR, options.get("link"), options.get("weights"))
        if all(np.max(found[name]) <= limit for name, limit in limits.items()):
            best = max(best, found["earned"])
    return best


@pytest.mark.slow
@pytest.mark.parametrize("names", [*itertools.combinations(OPTIONS, 2), tuple(OPTIONS)], ids="+".join)
def test_options_combine(names):
    options = {name: OPTIONS[name] for name in names if name not in ("constraint", "per_index")}
    constraints = [OPTIONS[name] for name in names if name not in options]
    table = doq.design(RATES, SNR, 4, constraint=constraints or None, **options)
    inputs = options.get("observations", SNR)
    found = in_numpy(table.decisions, table.encode(inputs), SNR, options.get("link"), options.get("weights"))

    limits = {"max_entropy": ("entropy", 1.5), "constraint": ("failures", 0.02), "per_index": ("by_index", 0.03)}
    limits = dict(limits[name] for name in names if name in limits)
    for name, limit in limits.items():
        assert np.max(found[name]) <= 1.001 * limit, name
    assert found["earned"] >= best_simple_table(inputs, options, limits) > 0

    report = doq.evaluate(table, SNR, weights=options.get("weights"), observations=options.get("observations"))
    assert (report.mean_utility, report.entropy) == pytest.approx((found["earned"], found["entropy"]), rel=1e-4)
    assert len(report.limits) == len(limits)


@pytest.mark.slow
def test_a_network_meets_its_limits():
    """Two noisy readings, whose mean says all that they say."""
    random = np.random.default_rng(3)
    snr = random.uniform(0, 25, 40_000)
    seen = snr[:, None] + 8**0.5 * random.normal(size=(len(snr), 2))
    table = doq.design(RATES, snr, 8, observations=seen, constraint=EACH)
    found = in_numpy(table.decisions, table.encode(seen), snr)
    assert found["by_index"].max() <= 0.04004 and found["earned"] > 0.985 * 2.784


def test_limits_that_cannot_be_met_are_named():
    train, seen = draw(200_000, 0)
    with pytest.raises(ValueError, match="no decisions meet the limit -0.01 of constraint for each index"):  # noqa: RUF043
        doq.design(RATES, train, 8, observations=seen, constraint=doq.Limit(fails, -0.01, per_index=True))
