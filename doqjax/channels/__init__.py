"""Random channels. Each sampler takes a JAX key, and then the number of draws or a shape that starts with it."""

from doqjax.channels.clustered import cdl
from doqjax.channels.fading import correlated, exponential, rayleigh, rician
from doqjax.channels.line import multipath
from doqjax.channels.links import binary_symmetric

__all__ = ["binary_symmetric", "cdl", "correlated", "exponential", "multipath", "rayleigh", "rician"]
