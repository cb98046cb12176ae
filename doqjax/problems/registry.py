"""Names the built-in problems, so that a saved file can rebuild them without holding code."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec

from doqjax.checks import check_count
from doqjax.problem import Problem
from doqjax.trees import replace

P = ParamSpec("P")

BUILT_IN: dict[str, Callable[..., Problem]] = {}
_COUNTS = {"bands", "dim", "links", "ports", "rank", "rx", "slots", "subbands", "tx", "users"}


def built_in(build: Callable[P, Problem]) -> Callable[P, Problem]:
    """Record, in each problem that `build` returns, the arguments that are not its parameters."""

    @functools.wraps(build)
    def named(*args: P.args, **kwargs: P.kwargs) -> Problem:
        given = inspect.signature(build).bind(*args, **kwargs)
        given.apply_defaults()
        for name in given.arguments.keys() & _COUNTS:
            if given.arguments[name] is not None:
                given.arguments[name] = check_count(name, given.arguments[name])
        problem = build(*given.args, **given.kwargs)
        rest: dict[str, Any] = {k: v for k, v in given.arguments.items() if k not in problem.params}
        recipe = (build.__name__, tuple(rest.items()))
        return replace(problem, definition=dataclasses.replace(problem.definition, recipe=recipe))

    BUILT_IN[build.__name__] = named
    return named
