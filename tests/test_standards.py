"""The standards against their bit counts, published figures, and precoders that they can send exactly."""

import itertools

import jax
import numpy as np
import pytest
from conftest import channels, reloaded

import doqjax as doq
from doqjax import standards

# (L, p, β), bits, and the similarity on CDL-C and on mixed channels that two independent implementations give.
ETYPE_II = [
    ((2, 1 / 4, 1 / 4), 34, 0.710, 0.687),
    ((2, 1 / 4, 1 / 2), 49, 0.851, 0.794),
    ((4, 1 / 4, 1 / 2), 90, 0.899, 0.865),
    ((4, 1 / 4, 3 / 4), 119, 0.915, 0.888),
    ((4, 1 / 2, 1 / 2), 166, 0.935, 0.909),
]
DRAWS = 2000


@pytest.fixture(scope="module")
def vectors():
    return [np.asarray(doq.channels.cdl(jax.random.key(3), DRAWS, name, vectors=True)) for name in ("C", "mixed")]


def similarity(quantizer, states):
    return np.mean(abs((states.conj() * np.asarray(quantizer(states))).sum(-1)) ** 2)


def test_bit_counts():
    assert [standards.etype_ii(*row[0]).bits for row in ETYPE_II] == [row[1] for row in ETYPE_II]
    assert [standards.type_i(subbands=s).bits for s in (8, 13)] == [8 + 2 * 8, 8 + 2 * 13]
    assert standards.type_i(columns=8, rows=1).bits == 5 + 16
    assert [standards.givens(tx=tx).bits for tx in (4, 8)] == [18, 42]
    assert standards.givens(tx=3, angle_bits=(9, 7)).bits == 32


@pytest.mark.parametrize(
    ("settings", "figures"),
    [pytest.param(row[0], row[2:], marks=[pytest.mark.slow] * (row[1] != 90)) for row in ETYPE_II],
)
def test_etype_ii_gives_the_known_similarity(vectors, settings, figures):
    quantizer = standards.etype_ii(*settings)
    assert [similarity(quantizer, states) for states in vectors] == pytest.approx(figures, abs=0.015)


def test_type_i_gives_the_known_similarity(vectors):
    assert [similarity(standards.type_i(), states) for states in vectors] == pytest.approx([0.627, 0.62], abs=0.015)


def test_type_i_is_the_best_of_its_precoders():
    states, quantizer = channels(50, 2, 4), standards.type_i(columns=2, rows=1, subbands=2)
    beams = np.exp(2j * np.pi * np.outer(np.arange(8), np.arange(2)) / 8)
    every = [[[*b, *(1j**n * b)] for n in ns] for b in beams for ns in itertools.product(range(4), repeat=2)]
    np.testing.assert_allclose(quantizer.decisions, np.array(every) / 2, atol=1e-6)
    directions = states / np.linalg.norm(states, axis=-1, keepdims=True)
    best = (abs(np.einsum("nsp,ksp->nks", directions.conj(), np.array(every) / 2)) ** 2).mean(-1).max(1)
    assert similarity(quantizer, directions) == pytest.approx(best.mean(), rel=1e-5)


def test_any_bits_of_etype_ii_decode_to_unit_beams():
    quantizer = standards.etype_ii()
    beams = quantizer.decode(quantizer.from_bits(np.random.default_rng(0).integers(0, 2, (DRAWS, 90))))
    np.testing.assert_allclose(np.linalg.norm(beams, axis=-1), 1, rtol=1e-5)


@pytest.mark.parametrize(("tx", "loss"), [(4, 0.0332), pytest.param(8, 0.0597, marks=pytest.mark.slow)])
def test_wifi_angles_lose_what_is_known(tx, loss):
    report = doq.evaluate(standards.givens(tx=tx), channels(20_000, tx))
    assert report.relative_loss == pytest.approx(loss, abs=0.001)


def test_wifi_angles_are_the_standards_product_of_rotations(tmp_path):
    quantizer = reloaded(standards.givens(tx=3, angle_bits=(6, 4)), tmp_path)
    indices = np.array([[5, 60, 3, 14]])
    phi, psi = (indices[0, :2] + 0.5) * 2 * np.pi / 64, (indices[0, 2:] + 0.5) * np.pi / 32
    matrix = np.diag(np.exp(1j * np.append(phi, 0)))
    for row, angle in enumerate(psi, 1):
        rotation = np.eye(3)
        rotation[np.ix_([0, row], [0, row])] = [[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]]
        matrix = matrix @ rotation.T
    np.testing.assert_allclose(quantizer.decode(indices)[0], matrix[:, 0], atol=1e-6)
    assert quantizer.encode(3j * matrix[None, :, 0].conj()).tolist() == indices.tolist()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: standards.givens(tx=1), "tx must be"),
        (lambda: standards.givens(tx=4, angle_bits=(3, 3)), "angle_bits must be"),
        (lambda: standards.etype_ii(subbands=20), "at most 19 subbands"),
        (lambda: standards.etype_ii(beta=2), "beta is a share"),
        (lambda: standards.etype_ii(4, columns=2, rows=1), "take fewer"),
        (lambda: standards.type_i().encode(channels(5, 32, 8)), "swapped"),
        (lambda: standards.type_i().encode(np.zeros((5, 8, 32))), "no direction"),
    ],
)
def test_bad_settings(build, message):
    with pytest.raises(ValueError, match=message):
        build()
