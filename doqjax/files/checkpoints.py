"""Lets `flax.serialization` save a solver's state, and resume one that version 0.2.0 saved."""

import functools
from typing import Any

import numpy as np

from doqjax.solvers.driver import State
from doqjax.trees import Numbers, replace


@functools.cache
def register_state() -> None:
    from flax import serialization  # flax is slow to import, and only those who own the loop need it.

    def restore(target: State, saved: dict[str, Any]) -> State:
        if "extra" in saved:
            return _from_decisions(target, np.asarray(saved["decisions"]).T, ~np.isnan(saved["prices"]))
        return replace(target, **serialization.from_state_dict(dict(vars(target)), saved))

    serialization.register_serialization_state(
        State, lambda state: serialization.to_state_dict(dict(vars(state))), restore
    )


def _from_decisions(target: State, decisions: Numbers, used: Numbers) -> State:
    """A state before the first round that starts from these decisions."""
    spare = len(target.start.decisions) - used.sum()
    rows: Numbers = np.pad(decisions[used] / np.asarray(target.unit), [(0, spare), (0, 0)])
    shares: Numbers = np.pad(
        np.full(used.sum(), 1 / max(1, used.sum()), rows.dtype), (0, spare), constant_values=np.nan
    )
    draft = target.start._replace(decisions=rows, shares=shares)
    counters = {
        name: np.zeros_like(getattr(target, name)) for name in ("stage", "tries", "idle", "round", "steps", "done")
    }
    return replace(target, best=draft, start=draft, **counters)
