"""All that differs between a CPU and an accelerator: the shapes of blocks, and how loops end."""

import contextlib
import contextvars
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import get_opaque_trace_state

from doqjax.trees import Scalar, Tree, length, where

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

KEPT_PROGRAMS = 128
"""Compiled programs that are kept. Each holds up to 400 memory maps, and Linux allows a process 65,530."""


class Hardware(NamedTuple):
    tile: int  # Decisions scored at once.
    product_tile: int  # The same in a matrix product.
    few: int  # Up to so many decisions meet states that are scored only once in a single product.
    values: int  # Intermediate numbers held at once. This sets the states in a block.
    batch: int  # The most states in a block of a working set.
    rivals: int  # Attempts of a search that run side by side.
    speed: int  # How many times more work counts as cheap.
    accelerator: bool


# A CPU's block fits in its cache, and an accelerator's fills the chip.
CPU = Hardware(tile=8, product_tile=16, few=512, values=2**21, batch=4096, rivals=1, speed=1, accelerator=False)
ACCELERATOR = Hardware(
    tile=256, product_tile=1024, few=0, values=2**27, batch=8192, rivals=8, speed=64, accelerator=True
)
# Loops over whole arrays, as the user wrote them, for translation to C.
PLAIN = CPU._replace(tile=1, product_tile=1, few=0)

_plain = contextvars.ContextVar("plain", default=False)


@contextlib.contextmanager
def plainly() -> Iterator[None]:
    """Trace for `PLAIN` hardware."""
    token = _plain.set(True)
    try:
        yield
    finally:
        _plain.reset(token)


def platform() -> str:
    """Where new work runs, which `jax.default_device` can change."""
    device = jax.config.jax_default_device  # type: ignore[attr-defined]
    return getattr(device, "platform", device) or jax.default_backend()


def hardware() -> Hardware:
    """The path to take. `DOQJAX_AS_ACCELERATOR=1` takes an accelerator's on a CPU, to test it there."""
    if _plain.get():
        return PLAIN
    return CPU if platform() == "cpu" and os.environ.get("DOQJAX_AS_ACCELERATOR") != "1" else ACCELERATOR


def compiled(function: F) -> F:
    """`jax.jit` with full-precision products and a bounded cache. Keyword arguments are static."""

    @functools.wraps(function)
    def call(*args: Tree, **settings: Any) -> Any:
        leaves, structure = jax.tree.flatten(args)
        shapes = tuple(getattr(leaf, "shape", ()) for leaf in leaves)
        path = (platform(), hardware(), _is_outermost())
        return _program(function, structure, tuple(settings.items()), shapes, path)(*leaves)

    return cast(F, call)


@functools.lru_cache(KEPT_PROGRAMS)
def _program(function: Callable[..., Any], structure: Any, settings: Any, shapes: Any, path: Any) -> Any:
    """JAX frees a program together with the function that it came from, so each gets a function of its own."""

    def run(*leaves: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return function(*structure.unflatten(leaves), **dict(settings))

    run.__name__ = function.__name__
    # XLA uses half of an AVX-512 register unless it is told otherwise. Only the outermost program may tell it.
    return jax.jit(run, compiler_options={"xla_cpu_prefer_vector_width": 512} if path[-1] else None)


def _is_outermost() -> bool:
    now = get_opaque_trace_state()
    with jax.core.eval_context():
        return bool(now == get_opaque_trace_state())


def fenced(function: Callable[..., T], *args: Tree) -> T:
    """Call a function whose inputs and result are real arrays in memory.

    On a CPU, XLA would fuse it with its neighbours, and then compute it once for each reader or, after a
    slice or before a transpose, one number at a time.
    """
    if platform() != "cpu":
        return function(*args)
    # XLA would copy an array only to give its axes of length 1 another place in the layout.
    leaves, structure = jax.tree.flatten(args)
    shapes = [jnp.shape(leaf) for leaf in leaves]

    def restored(*squeezed: Any) -> T:
        return function(*jax.tree.unflatten(structure, map(jnp.reshape, squeezed, shapes)))

    squeezed = [jnp.reshape(leaf, [n for n in jnp.shape(leaf) if n != 1]) for leaf in leaves]
    return set_xla_metadata(jax.jit(restored)(*squeezed), inlineable="false")


@jax.tree_util.register_static
class _Fixed(int):
    """A whole number that is compiled into a program."""


Count = Any
"""The length of a loop, from `count`."""


def count(steps: float) -> Count:
    """A loop's length. An accelerator waits for the host in every step unless that is known when compiling.

    A CPU takes it as an argument, so that one program serves all lengths.
    """
    return _Fixed(steps) if hardware().accelerator else np.int32(steps)


def repeat(
    steps: Count, step: Callable[[Array, T], T], carry: T, busy: Callable[[Array, T], Scalar] | None = None
) -> T:
    """Apply `step(index, carry)` up to `steps` times, for as long as `busy(index, carry)`.

    On an accelerator the loop always runs to its end, and the steps that are not needed change nothing.
    """
    if busy is None:
        return lax.fori_loop(0, steps, step, carry)
    if isinstance(steps, int) and hardware().accelerator:
        return lax.fori_loop(0, steps, lambda i, old: where(busy(i, old), step(i, old), old), carry)
    first = (jnp.zeros((), int), carry)
    return lax.while_loop(lambda c: (c[0] < steps) & busy(*c), lambda c: (c[0] + 1, step(*c)), first)[1]


def best_attempt(attempt: Callable[[Array], T], worth: Callable[[T], Array], seeds: Array) -> T:
    """Run `attempt(seed)` side by side for all the seeds, and return the result with the highest `worth`."""
    if length(seeds) == 1:
        return attempt(seeds[0])
    results = jax.vmap(attempt)(seeds)
    winner = jnp.nanargmax(worth(results))
    return jax.tree.map(lambda leaf: leaf[winner], results)


def on_device_of(states: Tree) -> contextlib.AbstractContextManager[Any]:
    """Work follows states that lie on one device. Under `jit` it follows them onto their explicit mesh."""
    for leaf in jax.tree.leaves(states):
        if isinstance(leaf, jax.core.Tracer):
            if (mesh := jax.typeof(leaf).sharding.mesh).explicit_axes:
                return jax.sharding.use_abstract_mesh(mesh)
        elif isinstance(leaf, jax.Array) and len(leaf.devices()) == 1 and leaf.device != jax.local_devices()[0]:
            return jax.default_device(*leaf.devices())
    return contextlib.nullcontext()
