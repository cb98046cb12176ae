"""Decision-oriented quantization: the few decisions, and the map to them, that lose the least utility."""

import importlib
from typing import Any

__version__ = "0.3.0"

# Names load on first use, so that the command line answers --help without importing JAX.
_MODULES = ("baselines", "channels", "codes", "methods", "networks", "paper", "plot", "problems", "spaces", "standards")
_HOMES = {
    "Problem": "problem",
    "Quantizer": "quantizer",
    "Limit": "limits",
    "design": "designer",
    "Solver": "designer",
    "evaluate": "analysis.evaluation",
    "Report": "analysis.report",
    "sweep": "analysis.sizes",
    "smallest": "analysis.sizes",
    "compare": "analysis.comparison",
    "lower_bound": "analysis.bounds",
    "learn": "neural.learning",
    "fit_utility": "neural.surrogate",
    "save": "files.archive",
    "load": "files.archive",
    "read_states": "files.reading",
    "export": "files.exporting",
    "use_cache": "cache",
}
__all__ = [*_HOMES, *_MODULES]


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"doqjax.{_HOMES[name]}"), name)
    if name in _MODULES:
        return importlib.import_module(f"doqjax.{name}")
    raise AttributeError(f"module 'doqjax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
