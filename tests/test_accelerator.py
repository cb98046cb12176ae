"""The accelerator's path, on whatever device is here."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import EE, RATE, compilations, gains

import doqjax as doq
from doqjax.engine import hardware, scoring
from doqjax.trees import replace


@pytest.fixture(autouse=True)
def as_accelerator(monkeypatch):
    monkeypatch.setenv("DOQJAX_AS_ACCELERATOR", "1")


@pytest.fixture
def calls(monkeypatch):
    """Each call of a compiled program. The host can wait once for each, and for every step of an open loop."""
    seen, program = [], hardware._program

    def noted(*key):
        return lambda *leaves: (seen.append((program(*key), leaves)), program(*key)(*leaves))[1]

    monkeypatch.setattr(hardware, "_program", noted)
    return seen


def open_loops(calls):
    """The loops of unknown length, and the branches, in the programs that ran."""
    programs = {program: leaves for program, leaves in calls if not any(isinstance(x, jax.core.Tracer) for x in leaves)}
    # The check in float64 runs on the host's CPU.
    programs = {program: leaves for program, leaves in programs.items() if program.__name__ != "_scores"}
    lines = [
        line for program, leaves in programs.items() for line in program.lower(*leaves).compile().as_text().splitlines()
    ]
    assert any("known_trip_count" in line for line in lines)
    return [line for line in lines if re.search(r" (while|conditional)\(", line) and "known_trip_count" not in line]


@pytest.mark.slow
@pytest.mark.parametrize(("count", "most_waits"), [(1_000_000, 100), (2000, 300)])
def test_few_waits_and_few_programs(calls, count, most_waits):
    states = jax.device_put(gains(count).astype("f4"))
    with compilations() as programs:
        quantizer = doq.design(EE, states, 16, objective="relative")
        waits = len(calls)
        report = doq.evaluate(quantizer, states)
    assert waits <= most_waits and len(programs) <= 15
    assert not open_loops(calls)
    assert report.relative_loss < 1.02 * 0.00755


@pytest.mark.slow
def test_selection_prices_and_the_search_for_optima_have_no_open_loops(calls):
    states = gains(2000)
    doq.design(RATE.restrict(gains(200)), states, 8)
    doq.design(RATE, states, 4, constraint=(lambda p, g: p.sum(), 1.0), method=doq.methods.Annealing(effort=0.05))
    own = doq.Problem(lambda x, g: jnp.log1p(x * g).sum(), doq.spaces.Budget(2, 5))
    doq.evaluate(doq.Quantizer(own, [[1, 4], [4, 1]]), states)
    assert not open_loops(calls)


def test_sums_and_choices_match_numpy():
    random = np.random.default_rng(0)
    values, cells = gains(100, 3).T, np.arange(100) % 5
    np.testing.assert_allclose(scoring.cell_sums(values, cells, 5), values.reshape(3, 20, 5).sum(1).T, rtol=1e-5)
    table = random.choice([0, 1, 2, 3, -np.inf, np.nan], (300, 200), p=[0.2, 0.2, 0.1, 0.01, 0.2, 0.29])
    table[:, 0], table[:, 1] = np.nan, -np.inf
    cells, best, second = jax.jit(scoring.choose_in)(table)
    ranked = np.where(np.isnan(table), -1e9, np.maximum(table, -1e6))
    np.testing.assert_array_equal(cells, [-1, *ranked.argmax(0)[1:]])
    np.testing.assert_array_equal(np.maximum(second, -1), np.maximum(np.sort(ranked, 0)[-2], -1))


@pytest.mark.slow
def test_encoding_over_a_large_link_takes_bounded_memory():
    book = doq.design(RATE, gains(2000), 2, link=0.01, method=doq.methods.Annealing(max_steps=1, effort=0.01))
    link = doq.Quantizer(RATE, gains(1024)).link_from(0.01)
    encoder = replace(book.encoder, tolls=np.zeros(1024, "f4"), objective=replace(book.encoder.objective, link=link))
    large = doq.Quantizer(RATE, gains(1024), encoder=encoder)
    memory = jax.jit(large.encode).lower(jax.ShapeDtypeStruct((2_000_000, 2), "f4")).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 2**31


def test_the_path_follows_the_default_device(monkeypatch):
    monkeypatch.delenv("DOQJAX_AS_ACCELERATOR")
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert hardware.hardware().accelerator
    with jax.default_device(jax.devices("cpu")[0]):
        assert not hardware.hardware().accelerator
