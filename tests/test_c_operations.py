"""Each operation that can be translated gives in C what it gives in JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiling import called, compiled, needs_compiler, packed
from jax import lax

from doqjax.engine.layout import Layout
from doqjax.files.c.library import DECISION, STATE, source_of, translated
from doqjax.files.c.translation import Translator

pytestmark = needs_compiler
TABLE = np.random.default_rng(0).normal(size=(4, 5)).astype(np.float32)


def whole(x, scale=4):
    return (x * scale).astype(int)


def of_single_numbers(x):
    a, b = x[0], x[1]
    small, size = jnp.tanh(a) * 0.9, abs(a) + 1
    names = "sin cos tan sinh cosh arcsinh arctan exp exp2 expm1 cbrt floor ceil round sign square isfinite"
    return [
        *(getattr(jnp, name)(a) for name in names.split()),
        *(getattr(jnp, name)(small) for name in ("arcsin", "arccos", "arctanh", "log1p")),
        *(f(size) for f in (jnp.log, jnp.log2, jnp.log10, jnp.sqrt, jnp.arccosh, lax.rsqrt, lax.lgamma)),
        *(f(a) for f in (lax.erf, lax.erfc, jax.nn.sigmoid, jax.nn.softplus, jax.nn.gelu, jax.nn.softmax)),
        *(f(a, b) for f in (jnp.arctan2, jnp.hypot, jnp.logaddexp, jnp.mod, lax.nextafter)),
        *(
            size**b,
            size**-3,
            a**0,
            a**7,
            size ** whole(b),
            jnp.negative(-a) - (a - b) / (b / a),
            lax.clamp(-0.5, a, 0.2),
        ),
        *(jnp.round(whole(a) / 2), lax.round(whole(a) / 2)),
    ]


def of_whole_numbers(x):
    a, b = whole(x[0], 40), whole(x[1])
    bits, byte = lax.bitcast_convert_type(x[2], jnp.uint32), a.astype(jnp.int8)
    return [
        *(a // b, a % b, a & b, a | b, a ^ b, ~a, abs(a), jnp.sign(a), a << abs(b), a >> abs(b), a**2, a == a),
        *(bits >> 20, (bits * np.uint32(2654435761)) >> 16, byte * byte, (x[0] * 1e12).astype(int)),
        *(
            (a > 0) ^ (b > 0),
            ~(a > 0) | (b < 1),
            (x > 0).all(0),
            (x > 1).any(1),
            a.max(),
            b.min(),
            (a * b).astype(bool),
        ),
        lax.select_n(abs(b) % 3, x[0], x[1], x[2]),
    ]


def of_nan_and_infinity(x):
    x = jnp.where(x > 1, jnp.nan, jnp.where(x < -1, -jnp.inf, x))
    a, b = x[0], x[1]
    orders = [x.argmax(1), x.argmin(0), jnp.sort(a), jnp.argsort(b), jnp.nanargmax(x, 0)]
    return [jnp.maximum(a, b), jnp.minimum(a, b), x.max(1), jnp.sign(a), a.astype(int), jnp.nan_to_num(a), *orders]


def of_complex_numbers(x):
    a, b = x[0] + 1j * x[1], x[2] + 1j * x[3]
    functions = (abs, jnp.angle, jnp.exp, jnp.log, jnp.sqrt, jnp.sign, jnp.conj, jnp.prod, jnp.cumsum, jnp.negative)
    return [*(f(a) for f in functions), a * b - a / b, a**3, a**b, a @ TABLE.T, a != b, jnp.where(x[0] > 0, a, 2j)]


def of_shapes(x):
    return [
        *(x.T.reshape(2, 10), (x * 2).reshape(2, 2, 5, 1)[1], x[::-1, 1::2], jnp.roll(x, 2, 1), jnp.tile(x[0], (2, 2))),
        *(*jnp.split(x, [1, 1, 3], 1), jnp.stack(jnp.unstack(x), 1), jnp.concatenate([x, TABLE[:0], TABLE])),
        *(lax.pad(x, x[0, 0], [(1, -1, 1), (-2, 2, 0)]), jnp.diagonal(x), jnp.triu(x), x[:0].sum(0), x * TABLE[::-1]),
        *(x.cumsum(1), lax.cummax(x, 0, reverse=True), x.prod(0), x.std(), jnp.einsum("ab,cb,ad->dcb", x, TABLE, x)),
        x[:, None] * (TABLE.T.reshape(4, 5) + np.arange(5)),
    ]


def of_indices(x):
    at = whole(x[0], 3)  # Some are out of range.
    tied = jnp.round(x)
    return [
        *(
            x[at],
            x[at[:2], at[2:4]],
            jnp.take(x, at, 1),
            jnp.take_along_axis(x, abs(at[None]), 0),
            jnp.array(TABLE)[at],
        ),
        *(x.at[at].add(1.0), x.at[at[0], 1:3].set(9.0), x.at[:, at].max(x), x.at[at].mul(2.0, mode="clip")),
        *(lax.dynamic_slice(x, at[:2], (2, 3)), lax.dynamic_update_slice(x, TABLE[:2, :2], at[:2])),
        *(*lax.top_k(tied + 0.25, 3), jnp.argsort(tied, 0), jnp.lexsort(tied[:2]), jnp.median(x)),
        *(jnp.interp(x[0], np.arange(5.0) - 2, TABLE[0]), jax.vmap(lambda row, i: row.at[i].set(0.0))(x, at[:4])),
        jax.grad(lambda x: (x[at] ** 2).max())(x),
    ]


def of_loops(x):
    def swap(carry, row):
        return (carry[1][::-1] + row, carry[0], carry[2][::-1]), carry[0].sum()

    def halvings(number):
        return lax.while_loop(lambda c: c[0] > 0.1, lambda c: (c[0] / 2, c[1] + 1), (abs(number), 0))

    return [
        lax.scan(swap, (x[0], x[1], x[2]), x, reverse=True),
        *(halvings(x[0, 0]), jax.vmap(halvings)(x[1]), jax.checkpoint(jnp.sin)(x[0])),
        lax.switch(whole(x[0, 0], 2), [jnp.sin, lambda x: x.T.reshape(4, 5), jnp.zeros_like], x),
        lax.fori_loop(0, whole(x[0, 1]), lambda i, a: a * 0.5 + i, x[0]),
    ]


def of_matrices(x):
    h = x[:3, :3] + 1j * x[1:, 2:]
    positive = h @ h.conj().T + jnp.eye(3)
    values, vectors = jnp.linalg.eigh(h)
    left, _, right = jnp.linalg.svd(h[:2], full_matrices=False)
    return [
        *(jnp.linalg.solve(h + 5 * jnp.eye(3)[::-1], h[0]), jnp.linalg.inv(positive), *jnp.linalg.slogdet(x[:, :4])),
        *(jnp.linalg.cholesky(positive), values, (vectors * abs(values)) @ vectors.conj().T, left @ right),
        *(jnp.linalg.svdvals(x.T), jnp.linalg.eigvalsh(jnp.stack([x[:2, :2], x[2:, 2:4] * 0]))),
        lax.linalg.triangular_solve(positive, h, left_side=False, transpose_a=True, conjugate_a=True),
    ]


def of_signals(x):
    images = x.reshape(1, 2, 2, 5)
    return [
        *(jnp.fft.fft2(x), jnp.fft.ifft(x[0]), jnp.fft.rfft(x), jnp.fft.irfft(x[0] + 1j * x[1]), jnp.fft.irfft(x, 9)),
        *(jnp.convolve(x[0], x[1, :3]), lax.conv_general_dilated(images, images * 2, (1, 2), [(1, 1), (3, 3)], (2, 1))),
    ]


@pytest.mark.parametrize(
    "function",
    [
        *(
            of_single_numbers,
            of_whole_numbers,
            of_nan_and_infinity,
            of_complex_numbers,
            of_shapes,
            of_indices,
            of_loops,
        ),
        *(pytest.param(function, marks=pytest.mark.slow) for function in (of_matrices, of_signals)),
    ],
)
def test_c_computes_what_jax_does(function, tmp_path):
    inputs = np.random.default_rng(1).normal(size=(40, 4, 5)).astype(np.float32)
    writer = Translator()
    written = translated(writer, "f", lambda _, x: function(x), (), Layout.of(inputs, 1), STATE, DECISION)
    (tmp_path / "f.c").write_text(source_of(writer, [written]))
    expected = jax.tree.leaves(jax.jit(lambda inputs: lax.map(function, inputs))(inputs))
    found = called(compiled(tmp_path / "f.c").f, packed(inputs), sum(written.result.sizes), np.float32)
    for number, part in enumerate(np.split(found, np.cumsum(written.result.sizes)[:-1], 1)):
        if part.size:
            np.testing.assert_allclose(part, packed(expected[number]), 2e-5, 2e-5, err_msg=f"result {number}")
