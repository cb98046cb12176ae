import jax
import jax.numpy as jnp
import numpy as np
import pytest

from doqjax import channels

KEY = jax.random.key(0)


def test_channel_moments():
    key, shape = jax.random.key(0), (100_000, 2, 3)
    h = np.asarray(channels.correlated(key, shape, tx=0.7, rx=0.4))
    distance = abs(np.arange(3) - np.arange(3)[:, None])
    np.testing.assert_allclose(np.einsum("nri,nrj->ij", h.conj(), h) / 2e5, 0.7**distance, atol=0.02)
    np.testing.assert_allclose((h[:, 0] * h[:, 1].conj()).mean(), 0.4, atol=0.02)
    h = channels.rician(key, shape, 3.0)
    np.testing.assert_allclose([h.mean().real, jnp.var(h)], [0.75**0.5, 0.25], atol=0.01)
    assert (channels.exponential(key, shape, mean=2.0) > 2).mean() == pytest.approx(np.exp(-1), abs=0.01)
    np.testing.assert_allclose(channels.binary_symmetric(4, 0.1)[0], [0.81, 0.09, 0.09, 0.01], rtol=1e-6)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: channels.cdl(KEY, 5, "F"), "one of A, B, C, D, E, mixed"),
        (lambda: channels.cdl(KEY, 5, subbands=7), "do not divide into 7"),
        (lambda: channels.cdl(KEY, 5, delay_spread=-1), "delay_spread must be finite"),
        (lambda: channels.cdl(KEY, 5, turn=[0, 60]), "turn must be one number"),
        (lambda: channels.multipath(KEY, (5, 32)), "n must be a whole number"),
        (lambda: channels.multipath(KEY, 5, paths=0), "paths must be"),
        (lambda: channels.multipath(KEY, 5, spread=np.nan), "spread must be finite"),
        (lambda: channels.binary_symmetric(6, 0.1), "power of two"),
        (lambda: channels.correlated(jax.random.key(0), (5, 3), tx=1.5), "semidefinite"),
    ],
)
def test_bad_settings(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize("spread", [10.0, None])
def test_multipath_correlation_is_the_mean_steering_vector(spread):
    h = np.asarray(channels.multipath(KEY, 50_000, antennas=6, users=2, max_angle=40, spread=spread))
    random = np.random.default_rng(0)
    angles = np.radians(random.uniform(-40, 40, 200_000) + (spread or 0) * random.normal(size=200_000))
    expected = np.exp(1j * np.pi * np.outer(np.sin(angles), np.arange(6))).mean(0)
    np.testing.assert_allclose((h * h[..., :1].conj()).mean((0, 1)), expected, atol=0.015)
    assert abs((h[:, 0] * h[:, 1].conj()).mean()) < 0.01
    assert len(np.unique(h[:, 0, 0])) == len(h) and (h != 0).all()  # Every block is filled, and differs.


def test_paths_without_a_spread_are_one_plane_wave():
    h = np.asarray(jax.jit(lambda key, spread: channels.multipath(key, 10, spread=spread))(KEY, 0.0))
    np.testing.assert_allclose(h[:, 2:] * h[:, :-2], h[:, 1:-1] ** 2, atol=1e-4)


@pytest.mark.parametrize(("profile", "published"), [("C", 0.627), ("mixed", 0.62)])
def test_cdl_gives_the_known_similarity_of_type_i_feedback(profile, published):
    v = np.asarray(channels.cdl(KEY, 2000, profile, vectors=True))
    line = np.exp(2j * np.pi * np.outer(np.arange(4), np.arange(16)) / 16) / 2
    first, second = np.moveaxis(v.conj().reshape(-1, 8, 2, 16) @ np.kron(line, line), 2, 0)
    by_beam = np.max([abs(first + 1j**n * second) ** 2 / 2 for n in range(4)], 0).mean(1)
    assert by_beam.max(1).mean() == pytest.approx(published, abs=0.015)


def test_a_line_of_sight_channel_and_its_singular_vectors():
    options = {"profile": "D", "columns": 2, "rows": 3, "subbands": 2, "subcarriers": 24}
    h, v = (np.asarray(channels.cdl(KEY, 2000, vectors=vectors, **options)) for vectors in (False, True))
    assert h.shape == (2000, 2, 2, 12)
    np.testing.assert_allclose(np.linalg.norm(h @ v[..., None], axis=(2, 3)), np.linalg.svdvals(h)[..., 0], rtol=1e-5)
    # The direct ray has 88.8% of the power, leaves at a zenith of 98.5°, and swaps the two slants.
    gain = 0.888 * 10 ** ((8 - 12 * (8.5 / 65) ** 2) / 10)
    steering = np.tile(np.exp(1j * np.pi * np.cos(np.radians(98.5)) * np.arange(3)), 2)
    swapped, kept = h[:, :, 0, 6:] * h[:, :, 1, :1].conj(), h[:, :, 0, :6] * h[:, :, 1, 6:7].conj()
    np.testing.assert_allclose((swapped - kept).mean((0, 1)), gain * steering, rtol=0.03)  # Scattering cancels.
