"""Built-in problems. They use only what a user's own `Problem` may use."""

from doqjax.problems.distortion import squared_error
from doqjax.problems.loads import load_scheduling
from doqjax.problems.mimo import beamforming, equal_gain, mimo_ee
from doqjax.problems.multiband import multiband_ee, sum_rate, thresholds

__all__ = [
    "beamforming",
    "equal_gain",
    "load_scheduling",
    "mimo_ee",
    "multiband_ee",
    "squared_error",
    "sum_rate",
    "thresholds",
]
