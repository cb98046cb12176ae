"""The JAX script that a researcher would write without doqjax, and the utilities as they would write them."""

import functools

import jax
import jax.numpy as jnp
import optax


def energy_efficiency(p, g, noise=1.0):
    return jnp.sum(jnp.exp(-noise / jnp.maximum(p * g, 1e-12))) / jnp.maximum(jnp.sum(p), 1e-12)


def sum_rate(p, g, noise=1.0):
    return jnp.sum(jnp.log1p(p * g / noise))


def mimo_ee(p, h, noise=5.0, circuit_power=10.0):
    gram = jnp.eye(len(h)) + (h * p) @ h.conj().T / noise
    return jnp.linalg.slogdet(gram)[1] / jnp.log(2) / (jnp.sum(p) + circuit_power)


def beamforming(w, h):
    return jnp.sum(jnp.abs(h @ w) ** 2)


def squared_error(x, g):
    return -jnp.sum((x - g) ** 2)


def load_scheduling(x, g, norm=20):
    return -(jnp.sum(jnp.abs(x + g) ** norm) ** (1 / norm))


def _table(utility, decisions, states):
    return jax.vmap(lambda g: jax.vmap(lambda x: utility(x, g))(decisions))(states)


@functools.partial(jax.jit, static_argnums=0)
def encode(utility, decisions, states):
    return _table(utility, decisions, states).argmax(1)


@functools.partial(jax.jit, static_argnums=0)
def design(utility, space, states, scale, start, key):
    """Softmax cells, annealing, and 600 Adam steps on batches of 4,096. Utilities are divided by `scale`."""
    optimizer = optax.adam(optax.cosine_decay_schedule(0.05 * jnp.std(start), 600))

    def step(carry, inputs):
        (decisions, state), (key, temperature) = carry, inputs
        rows = jax.random.randint(key, (4096,), 0, len(states))

        def loss(decisions):
            values = _table(utility, decisions, states[rows]) / scale[rows, None]
            return -(jax.nn.softmax(jax.lax.stop_gradient(values) / temperature) * values).sum(1).mean()

        updates, state = optimizer.update(jnp.nan_to_num(jax.grad(loss)(decisions)).conj(), state)
        return (jax.vmap(space.project)(decisions + updates), state), None

    schedule = (jax.random.split(key, 600), jnp.geomspace(1e-2, 1e-4, 600))
    return jax.lax.scan(step, (start, optimizer.init(start)), schedule)[0][0]
