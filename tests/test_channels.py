import jax
import jax.numpy as jnp
import numpy as np
import pytest

from doqjax import channels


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
        (lambda: channels.binary_symmetric(6, 0.1), "power of two"),
        (lambda: channels.correlated(jax.random.key(0), (5, 3), tx=1.5), "semidefinite"),
    ],
)
def test_bad_settings(build, message):
    with pytest.raises(ValueError, match=message):
        build()
