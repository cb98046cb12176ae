"""Quantizers exported to C, compiled strictly, and compared with Python on unseen states."""

import os
import re
import subprocess
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiling import FLAGS, InC, needs_compiler, packed
from conftest import EE, RATE, SMALL, SQUARED, channels, gains, normals, reloaded

import doqjax as doq
from doqjax.encoders import Nearest, Priced
from doqjax.limits import MeanCost
from doqjax.links import as_link
from doqjax.objective import Objective
from doqjax.standards import givens
from doqjax.trees import replace, take

pytestmark = needs_compiler
slow = pytest.mark.slow
POWERS = 5 * np.random.default_rng(0).dirichlet([1, 1, 1], 8)[:, :2]


def assert_agrees(quantizer, states, folder, **options):
    """A state may get another index only if Python gives it that one after a change of the size of rounding."""
    device = InC(quantizer, folder, **options)
    found, expected = device.encode(states), np.asarray(quantizer.encode(states))
    found = found.reshape(expected.shape)
    assert len(np.unique(expected, axis=0)) > 1
    differing = np.flatnonzero((found != expected).reshape(len(found), -1).any(1))
    assert len(differing) <= len(found) / 200
    for row in differing:
        random, copies = np.random.default_rng(row), take(states, np.full(len(found), row))
        nearby = quantizer.encode(jax.tree.map(lambda x, r=random: x * r.normal(1, 1e-5, x.shape), copies))
        assert (nearby == found[row]).reshape(len(found), -1).all(1).any(), f"row {row} is no tie"
    decisions = packed(quantizer.decode(expected))
    np.testing.assert_allclose(device.decode(expected), decisions, atol=2e-5 * abs(decisions).max())
    assert np.isnan(device.decode(np.stack([expected[0] * 0 - 1, expected[0] * 0 + quantizer.code.sizes]))).all()
    return device


def test_two_bands_and_16_decisions_take_under_4_kb(book, tmp_path):
    assert_agrees(book, gains(SMALL, seed=1), tmp_path)
    for level in ("-O0", "-Os", "-O2"):
        subprocess.run(["cc", *FLAGS, level, "-c", "book.c"], cwd=tmp_path, check=True)
        sizes = subprocess.check_output(["size", "book.o"], cwd=tmp_path, text=True).splitlines()[1]
        assert sum(map(int, sizes.split()[:3])) < 4000
    assert re.findall(r"#include (.*)", (tmp_path / "book.c").read_text()) == ['"book.h"', "<math.h>"]


@pytest.mark.parametrize(
    "problem, shape",
    [
        (doq.problems.beamforming(tx=4, rx=2), (2, 4)),
        (doq.problems.mimo_ee(rx=2, tx=3, noise=5, circuit_power=10, max_power=10), (2, 3)),
        pytest.param(doq.problems.beamforming(tx=32), (32,), marks=slow),
        pytest.param(doq.problems.precoding(rx=2, tx=4, rank=2, noise=0.1), (2, 4), marks=slow),
    ],
    ids=lambda value: getattr(value, "definition", None) and value.definition.recipe[0],
)
def test_complex_states(problem, shape, tmp_path):
    decisions = jax.vmap(problem.space.sample)(jax.random.split(jax.random.key(0), 8))
    states = channels(SMALL, *shape)
    assert_agrees(doq.Quantizer(problem, decisions), states, tmp_path, state=states[0])


def test_an_own_utility_on_a_dict_whose_names_stay_text(tmp_path):
    beam, gain = "*/ #error beam\n/* \\", "??/ gain é\0"

    def utility(x, g):
        heard = abs(jnp.vdot(g["h"], x[beam])) ** 2 * g[gain] * jnp.array([0.5, 1, 2])[g["mode"]]
        return jnp.where(g["on"], jnp.log1p(x["int"] * heard), 0) - 0.3 * x["int"]

    problem = doq.Problem(utility, {beam: doq.spaces.Sphere(2, complex), "int": doq.spaces.Box(0, 5)})
    quantizer = doq.Quantizer(problem, {beam: channels(8, 2), "int": POWERS[:, 0]})
    count = np.arange(SMALL)
    states = {"h": channels(SMALL, 2, seed=1), gain: gains(SMALL)[:, 0], "mode": count % 3, "on": count % 7 > 0}
    device = assert_agrees(quantizer, states, tmp_path, state=take(states, 0))
    assert "#error beam" in device.header and "error" not in device.source and device.header.isascii()


def test_ties_and_nan_are_settled_as_in_python(tmp_path):
    problem = doq.Problem(lambda x, g: jnp.sqrt(g[0] - x) * 0 + jnp.log(g[1]) - abs(x - 1.5), doq.spaces.Box(0, 9))
    device = InC(doq.Quantizer(problem, [9.0, 2, 1, 1, 0]), tmp_path, state=np.ones(2))
    assert device.encode(np.array([[10, 1], [1.5, 1], [0.5, 1], [-1, 1], [5, 0]])).ravel().tolist() == [1, 2, 4, -1, 1]


@pytest.mark.parametrize("kind", ["mean", "relative", "squared"])
def test_a_priced_encoder_with_a_link_and_a_cost(kind, tmp_path):
    quantizer, states = doq.Quantizer(RATE, POWERS), gains(SMALL, seed=1)
    cost = quantizer.model(quantizer.inputs_from(states).layout).measure(lambda p, g: p[0] * g[1], "cost")
    objective = Objective(kind, np.float32(1), as_link(0.05, 8), (MeanCost(1.0, 0.1, cost),))
    tolls = np.float32([0, 0.02, np.nan, 0, 0.01, 0, 0.03, 0])
    priced = replace(quantizer, encoder=Priced(objective, tolls, None))
    assert (priced.encode(states) != quantizer.encode(states)).mean() > 0.1
    assert_agrees(priced, states, tmp_path, state=states[0])


def test_a_nearest_centroid_encoder(tmp_path):
    quantizer, states = doq.Quantizer(None, POWERS, encoder=Nearest(normals(8, 4))), channels(SMALL, 2)
    assert_agrees(quantizer, states, tmp_path, state=states[0])


def test_a_learned_encoder(book, tmp_path):
    learned = doq.learn(book, gains(SMALL), trainer=doq.networks.Adam(max_steps=20))
    assert_agrees(learned, gains(SMALL, seed=1), tmp_path)


def test_one_number_is_compared_with_thresholds(tmp_path):
    quantizer = doq.Quantizer(SQUARED, [3, 0, 1])
    device = assert_agrees(quantizer, 2 * normals(SMALL), tmp_path)
    assert re.search(r"thresholds_\d+\[2\] = \{0\.50*6?f, 2\.0f\}", device.source)
    assert device.encode(np.array([np.nan, -1e30, 1e30])).ravel().tolist() == [-1, 1, 0]


def test_a_periodic_utility_of_one_number_is_translated(tmp_path):
    quantizer = doq.Quantizer(doq.Problem(lambda x, g: jnp.cos(x - g), doq.spaces.Box(0, 7)), [0.0, 2, 4])
    assert "cosf" in assert_agrees(quantizer, 100 * normals(SMALL)[:, 0], tmp_path, state=0.0).source


def test_double_precision_is_kept(tmp_path):
    with jax.enable_x64():
        quantizer, states = doq.Quantizer(doq.problems.squared_error(2), 1e10 + POWERS), 1e10 + gains(SMALL)
        assert assert_agrees(quantizer, states, tmp_path, state=states[0]).real is np.float64


@slow
def test_a_limit_for_each_index(tmp_path):
    limit = doq.Limit(lambda p, g: p[0] * g[1], 1.0, per_index=True)
    assert_agrees(doq.design(RATE, gains(SMALL), 4, constraint=limit), gains(SMALL, seed=1), tmp_path)


def zero_forcing(*beams):
    precoders = jnp.linalg.inv(jnp.stack(beams)).T
    return precoders / jnp.linalg.norm(precoders)


@slow
@pytest.mark.parametrize(
    "problem, code, draw",
    [
        (doq.problems.beamforming(tx=8), doq.codes.Sum((16, 16, 8)), lambda seed: channels(SMALL, 8, seed=seed)),
        (doq.problems.sum_rate(4, noise=1, max_power=5), doq.codes.Product((4, 4)), lambda seed: gains(SMALL, 4, seed)),
        (
            doq.problems.multiuser(users=2, tx=2, noise=0.1),
            doq.codes.Rule(zero_forcing, [doq.spaces.Sphere(2, complex)] * 2, (8, 8)),
            lambda seed: channels(SMALL, 2, 2, seed=seed),
        ),
    ],
    ids=["sum", "product", "rule"],
)
def test_codes_in_parts(problem, code, draw, tmp_path):
    quantizer, states = doq.design(problem, draw(0), code), draw(1)
    assert_agrees(quantizer, states, tmp_path)
    doq.export(quantizer, tmp_path / "book.jax")
    encoder = jax.export.deserialize(bytearray((tmp_path / "book.jax").read_bytes()))
    assert (encoder.call(jnp.asarray(states)) == quantizer.encode(states)).mean() > 0.995
    with pytest.warns(UserWarning, match="without an encoder"):
        doq.export(quantizer, tmp_path / "book.npy")


def test_a_standard_goes_to_c_and_is_too_long_for_a_table(tmp_path):
    assert_agrees(givens(tx=4), channels(SMALL, 4), tmp_path)
    with pytest.raises(ValueError, match=r"18 bits has too many decisions to list in .*: export it to \.c"):
        doq.export(givens(tx=4), tmp_path / "book.mat")


@slow
def test_a_team_and_each_of_its_senders(tmp_path):
    def views(h):
        return abs(h[:, 0, 0]), h[:, 1]

    problem, train, test = doq.problems.multiuser(users=2, tx=2, noise=0.1), *channels(2, SMALL, 2, 2)
    team = doq.design(problem, train, (2, 4), senders=views(train))
    assert_agrees(team, views(test), tmp_path)
    for sender, view in zip(team.senders, views(test), strict=True):
        assert_agrees(sender, view, tmp_path)


def test_what_cannot_be_translated_is_named_and_nothing_is_written(book, tmp_path):
    bessel = doq.Problem(lambda x, g: jax.scipy.special.i0e(x * g).sum(), doq.spaces.Box(0, np.ones(2)))
    opaque = doq.Problem(lambda x, g: float(x @ g), doq.spaces.Box(0, np.ones(2)), black_box=True)
    for problem, message in [
        (bessel, "the operation bessel_i0e"),
        (opaque, "black box"),
        (None, "without its utility"),
    ]:
        with pytest.raises(ValueError, match=message):
            doq.export(doq.Quantizer(problem, POWERS), tmp_path / "book.c", state=np.ones(2))
    with pytest.raises(ValueError, match="state="):
        doq.export(doq.Quantizer(bessel, POWERS), tmp_path / "book.c")
    for name in ("2bands.c", 'a"b.c', "a b.c", "bücher.c"):
        with pytest.raises(ValueError, match="named after the file"):
            doq.export(book, tmp_path / name)
    (tmp_path / "book.h").mkdir()
    with pytest.raises(OSError, match="folder"):
        doq.export(book, tmp_path / "book.c")
    assert os.listdir(tmp_path) == ["book.h"]


def test_eigenvectors_come_with_a_warning(tmp_path):
    def utility(x, g):
        return abs(x @ jnp.linalg.eigh(g)[1][:, -1])

    quantizer, states = doq.Quantizer(doq.Problem(utility, doq.spaces.Sphere(2)), normals(8, 2)), normals(SMALL, 4)
    with pytest.warns(UserWarning, match="sign or a phase"):
        assert_agrees(quantizer, states.reshape(-1, 2, 2), tmp_path, state=np.eye(2))


def test_a_loaded_quantizer_gives_the_same_files_and_two_link_together(book, tmp_path):
    doq.export(book, tmp_path / "two-bands.c")
    first = (tmp_path / "two-bands.c").read_text()
    doq.export(reloaded(book, tmp_path), tmp_path / "two-bands.c")
    assert (tmp_path / "two-bands.c").read_text() == first and "void two_bands_encode(" in first
    doq.export(doq.Quantizer(EE, POWERS), tmp_path / "other.c", state=np.ones(2))
    subprocess.run(["cc", *FLAGS, "-shared", "-fPIC", "two-bands.c", "other.c"], cwd=tmp_path, check=True)


def test_the_program_in_the_manual_prints_what_it_says(tmp_path, monkeypatch):
    page = (Path(__file__).parent.parent / "docs/device.md").read_text()
    python, program, command, output = re.findall(r"```\w+\n(.*?)```", page, re.S)[:4]
    monkeypatch.chdir(tmp_path)
    exec(python, {})
    Path("main.c").write_text(program)
    assert subprocess.check_output(command, shell=True, text=True) == output
