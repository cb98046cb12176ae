"""Built-in problems. They use only what a user's own `Problem` may use."""

from doqjax.problems.distortion import squared_error
from doqjax.problems.loads import load_scheduling
from doqjax.problems.mimo import beamforming, equal_gain, mimo_ee, precoding, wideband
from doqjax.problems.multiband import multiband_ee, sum_rate, thresholds
from doqjax.problems.sharing import interference, multiuser
from doqjax.problems.storage import battery

__all__ = [
    "battery",
    "beamforming",
    "equal_gain",
    "interference",
    "load_scheduling",
    "mimo_ee",
    "multiband_ee",
    "multiuser",
    "precoding",
    "squared_error",
    "sum_rate",
    "thresholds",
    "wideband",
]
