"""Classical quantization, where the decision is an estimate of the state."""

import jax.numpy as jnp

from doqjax.problem import Problem
from doqjax.problems.registry import built_in
from doqjax.spaces import Reals, power


@built_in
def squared_error(dim: int) -> Problem:
    """u = −‖x − g‖², which makes `design` k-means. Decisions are complex if the states are.

    Args:
        dim: States and decisions have shape (dim,).

    Example:
        >>> centroids = doq.design(doq.problems.squared_error(2), states, 4).decisions
    """
    # Not expanded into a matrix product, which would cancel where states lie far from the origin.
    return Problem(
        lambda x, g: -power(x - g).sum(),
        lambda g: Reals(dim, complex if g is not None and jnp.iscomplexobj(g) else float),
        optimum=lambda g: g,
        state_shape=(dim,),
    )
