"""Sets of feasible decisions.

A space has `project(x)`, the nearest feasible decision, and `sample(key)`, a random one. Any object with
these two methods is a space, and a dict of spaces is their product.

Projections run inside hot loops, so their own loops have a fixed length: a GPU would otherwise wait for the host
on every iteration.
"""

from doqjax.spaces.base import Space as Space
from doqjax.spaces.base import power as power
from doqjax.spaces.covariance import Covariance
from doqjax.spaces.entrywise import Box, Integers, Phases, Reals
from doqjax.spaces.orthonormal import Sphere, Stiefel
from doqjax.spaces.polytope import Polytope
from doqjax.spaces.sets import Finite
from doqjax.spaces.sets import Product as Product
from doqjax.spaces.sets import as_space as as_space
from doqjax.spaces.sets import fit_decisions as fit_decisions
from doqjax.spaces.sets import stacked as stacked
from doqjax.spaces.simplex import Budget, Simplex

__all__ = [
    "Box",
    "Budget",
    "Covariance",
    "Finite",
    "Integers",
    "Phases",
    "Polytope",
    "Reals",
    "Simplex",
    "Sphere",
    "Stiefel",
]
