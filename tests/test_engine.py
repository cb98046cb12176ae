import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import EE, channels, gains
from hypothesis import given
from hypothesis import strategies as st

import doqjax as doq
from doqjax.engine import scoring
from doqjax.engine.layout import Layout
from doqjax.engine.logarithms import sum_of_logs

FUNCTIONS = {
    "rates": lambda x, h: jnp.log2(1 + abs(x)).sum() + (0.5 * jnp.log1p(abs(h[0]) ** 2)).sum(),
    "products": lambda x, h: jnp.linalg.norm(h @ x) + jnp.vdot(h[0], x).real + (h.conj().T @ h).imag,
    "layout": lambda x, h: jnp.concatenate([x[::-1], jnp.pad(x, (1, 2)), *jnp.split(x, [1]), h.T.ravel()[1::2]]),
    "reductions": lambda x, h: jnp.stack([x.max(), x.prod(), h.real.min(0).mean(), (x > 0).all() * 1.0]),
    "unknown": lambda x, h: jnp.sort(x) * jnp.cumsum(x)[x.argmax()] + jnp.linalg.slogdet(h[:, :2])[1],
    "determinants": lambda x, h: jnp.stack(
        [
            *jnp.linalg.slogdet(jnp.vstack([h, x])),
            *jnp.linalg.slogdet(h.real[:, 1:]),
            jnp.linalg.slogdet(0 * h[:, 1:])[1],
        ]
    ),
    "custom rules": lambda x, h: jax.grad(lambda x: (jax.nn.softplus(x) * jax.nn.relu(x)).sum())(x),
    "complex": lambda x, h: jnp.exp(1j * x) * h / (2 + h) - jnp.where(x > 0, h, 1),
    "loops": lambda x, h: jax.lax.scan(lambda carry, v: (carry * v + 1, carry), 0.0, x)[1],
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_scalar_code_matches_vmap(name):
    x, h = channels(3, 50).real, channels(2, 3, 50, seed=1)
    ours = jax.jit(lambda *args: scoring.per_state(FUNCTIONS[name], *args))(x, h)
    np.testing.assert_allclose(ours, jax.jit(jax.vmap(FUNCTIONS[name], -1, -1))(x, h), rtol=2e-5, atol=2e-6)


merged = jax.jit(lambda numbers, plus_one: sum_of_logs(list(numbers), plus_one), static_argnums=1)
extreme = st.sampled_from([0.0, -0.5, -1.0, -3.0, np.inf, np.nan, 1e-30, 1e-9, 1e30, 3e38])


@pytest.mark.parametrize("plus_one", [False, True])
@given(numbers=st.lists(st.lists(extreme | st.floats(1e-6, 1e6), min_size=30, max_size=30), min_size=4, max_size=4))
def test_merged_logarithms_keep_range_and_special_values(plus_one, numbers):
    numbers = np.array(numbers, np.float32)
    with np.errstate(all="ignore"):
        terms = (np.log1p if plus_one else np.log)(numbers.astype(float))
        np.testing.assert_allclose(merged(numbers, plus_one), terms.sum(0), rtol=1e-5, atol=1e-5)


def test_merged_logarithms_keep_tiny_rates():
    assert merged(np.array([1e-9, 2e-9, 0, 0], np.float32), True) == pytest.approx(3e-9, rel=1e-6, abs=0)


pick = jax.jit(lambda values, used: scoring.choose_in(values, used=used))


@given(seed=st.integers(0, 2**31), used=st.integers(8, 19))
def test_choice_matches_numpy_with_ties_and_nan(seed, used):
    values = np.random.default_rng(seed).choice([0, 1, 2, 3, 4, 5, -np.inf, np.nan], (19, 40))
    cells, best, second = pick(values, used)
    ranked = np.where(np.isnan(values), -1e9, np.maximum(values, -1e6))[:used]
    np.testing.assert_array_equal(cells, ranked.argmax(0))
    np.testing.assert_array_equal(np.maximum(second, -1), np.maximum(np.sort(ranked, 0)[-2], -1))


def test_no_table_of_states_by_decisions_is_held():
    states = jax.ShapeDtypeStruct((1_000_000, 2), np.float32)
    for function in (doq.Quantizer(EE, gains(256)).encode, lambda g: doq.design(EE, g, 256).decisions):
        memory = jax.jit(function).lower(states).compile().memory_analysis()
        assert memory.temp_size_in_bytes < 1_000_000 * 256 * 4 / 8


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_lowers_for_accelerators_with_their_blocks_and_full_precision(platform, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: {"cuda": "gpu"}.get(platform, platform))
    problem = doq.Problem(lambda x, g: -(((g @ jnp.ones((70, 70))) @ x) ** 2), doq.spaces.Sphere(70))

    def everything(states):
        quantizer = doq.design(problem, states, 4)
        return quantizer(states), doq.evaluate(quantizer, states)

    states = jax.ShapeDtypeStruct((99_991, 70), np.float32)
    text = jax.jit(everything).trace(states).lower(lowering_platforms=(platform,)).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line and "stablehlo" in line]
    assert products and all("HIGHEST" in line for line in products)
    assert "inlineable" not in text


def test_flat_decisions_round_trip():
    tree = {"beam": channels(4, 2, 3), "power": gains(4, 1)[:, 0]}
    layout = Layout.of(tree, 1)
    back = layout.unravel(layout.ravel(tree, np))
    assert back["power"].dtype.kind == "f"
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-6), back, tree)
