"""What each command of the command line does."""

import inspect
import json
import runpy
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import jax
import numpy as np

import doqjax as doq
from doqjax.files.safety import replacing
from doqjax.problem import Problem
from doqjax.problems.registry import BUILT_IN

# The paper's settings, and the dimensions to use when no file gives them.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "multiband_ee": {"bands": 2, "noise": 1.0, "max_power": 5.0},
    "sum_rate": {"bands": 2, "noise": 1.0, "max_power": 5.0},
    "mimo_ee": {"rx": 2, "tx": 3, "noise": 5.0, "circuit_power": 10.0, "max_power": 10.0},
    "beamforming": {"tx": 4},
    "load_scheduling": {"slots": 48, "energy": 20.0, "norm": 20},
    "squared_error": {"dim": 1},
}
_SAMPLERS = {
    "multiband_ee": doq.channels.exponential,
    "sum_rate": doq.channels.exponential,
    "mimo_ee": doq.channels.rayleigh,
    "beamforming": doq.channels.rayleigh,
    "squared_error": jax.random.normal,
}
_PLOTS = (".png", ".pdf", ".svg")


def design(options: Namespace) -> None:
    _check_outputs(options, out=(".npz", ".mat", ".csv", ".npy", ".jax"), plot=_PLOTS)
    problem, train, test = _setting(options)
    quantizer = doq.design(problem, train, options.size, objective=options.objective, key=jax.random.key(options.seed))
    if options.out:
        (doq.save if options.out.lower().endswith(".npz") else doq.export)(quantizer, options.out)
    report = doq.evaluate(quantizer, train if test is None else test)
    judged = "training" if test is None else "test"
    _show(
        options,
        f"{problem}, {options.size} decisions, on the {judged} states\n{report}",
        report.to_dict() | {"judged_on": judged},
    )
    _draw(options, "codebook", quantizer)


def sweep(options: Namespace) -> None:
    _check_outputs(options, plot=_PLOTS)
    problem, train, test = _setting(options)
    results = doq.sweep(
        problem, train, options.sizes, test=test, objective=options.objective, key=jax.random.key(options.seed)
    )
    judged = "training" if test is None else "test"
    rows = [{"size": len(quantizer), "judged_on": judged} | report.to_dict() for quantizer, report in results]
    _show(options, f"{problem}, on the {judged} states\n{results}", rows)
    _draw(options, "loss", results)


def evaluate(options: Namespace) -> None:
    _check_outputs(options, plot=_PLOTS)
    quantizer = _load(options)
    params = _params(options)
    states = (
        _read(options, options.states, quantizer.problem) if options.states else _sample(options, quantizer.problem, 1)
    )
    report = doq.evaluate(quantizer, states, problem=quantizer.problem.replace(**params) if params else None)
    _show(options, str(report), report.to_dict())
    _draw(options, "regret", report)


def encode(options: Namespace) -> None:
    _check_outputs(options, out=(".npy", ".csv", ".txt"))
    quantizer = _load(options)
    indices = np.atleast_1d(quantizer.encode(_read(options, options.states, quantizer.problem))).ravel()
    if options.out is None:
        _show(options, "\n".join(map(str, indices.tolist())), indices.tolist())
        return
    with replacing(options.out) as file:
        if options.out.lower().endswith(".npy"):
            np.save(file, indices)
        else:
            file.write("".join(map("{}\n".format, indices.tolist())).encode())
    _show(options, f"wrote {len(indices):,} indices to {options.out}", {"states": len(indices), "out": options.out})


def paper(options: Namespace) -> None:
    numbers = doq.paper.reproduce(options.out, quick=options.quick)
    _show(options, f"wrote {', '.join(numbers)} as .png and .json to {options.out}", numbers)


def _show(options: Namespace, text: str, data: Any) -> None:
    print(json.dumps(data, default=float) if options.json else text)


def _draw(options: Namespace, kind: str, subject: Any) -> None:
    if options.plot:
        from matplotlib.figure import Figure

        figure = Figure((5.5, 4), layout="constrained")
        getattr(doq.plot, kind)(subject, ax=figure.add_subplot())
        with replacing(options.plot) as file:
            figure.savefig(file, format=Path(options.plot).suffix[1:], dpi=150)


def _check_outputs(options: Namespace, **suffixes: tuple[str, ...]) -> None:
    """Refuse an output that cannot be written, or that is an input, before any work is done."""
    inputs = [Path(given) for name in ("states", "test", "quantizer") if (given := getattr(options, name, None))]
    for name, allowed in suffixes.items():
        if getattr(options, name) is None:
            continue
        path = Path(getattr(options, name))
        if path.suffix.lower() not in allowed:
            raise ValueError(f"--{name} {path} must end in one of {', '.join(allowed)}")
        if not path.resolve().parent.is_dir():
            raise ValueError(f"--{name} {path}: there is no folder {path.parent}")
        if path.exists() and any(given.exists() and path.samefile(given) for given in inputs):
            raise ValueError(f"--{name} {path} is also an input, which it would overwrite")


def _read(options: Namespace, path: str, problem: Problem | None, shapes: Any = None) -> np.ndarray:
    """The states in a file. The problem's shape, or else those that it may still take, settle their axes."""
    variable = options.variable.split(",") if "," in (options.variable or "") else options.variable
    shape = shapes if problem is None else problem.definition.state_shape
    rest = {
        name: getattr(options, name) for name in ("sample_axis", "fold", "header", "decimal", "date_order", "sheet")
    }
    return doq.read_states(path, variable=variable, state_shape=shape, **rest)


def _params(options: Namespace) -> dict[str, Any]:
    params = {}
    for pair in getattr(options, "param", []):
        name, _, value = pair.partition("=")
        try:
            parsed = json.loads(value.lower()) if value.isdigit() or value[:1] in "[tTfF" else float(value)
        except ValueError:
            raise ValueError(f"--param {pair}: expected NAME=VALUE, with a number, a [list], true or false") from None
        params[name.replace("-", "_")] = parsed
    return params


def _setting(options: Namespace) -> tuple[Problem, Any, Any]:
    """The problem, and the states to design on and to judge on."""
    name, params = options.problem.replace("-", "_"), _params(options)
    if name in BUILT_IN:
        known = inspect.signature(BUILT_IN[name]).parameters
        if unknown := params.keys() - known.keys():
            raise ValueError(f"{name} has no parameter {', '.join(unknown)}; it has {', '.join(known)}")
        path = options.states or options.test
        given = _read(options, path, None, _shapes(name, params)) if path else None
        problem = BUILT_IN[name](**_DEFAULTS[name] | ({} if given is None else _dimensions(name, given.shape)) | params)
        train, test = (given, None) if options.states else (None, given)
    else:
        problem = _own_problem(options.problem, params)
        train, test = _read(options, options.states, problem) if options.states else None, None
    if options.test and test is None:
        test = _read(options, options.test, problem)
    if train is None:
        train, test = _sample(options, problem, 0), _sample(options, problem, 1) if test is None else test
    return problem, train, test


def _shapes(name: str, params: dict[str, Any]) -> list[tuple[int | None, ...]]:
    """The shapes that a built-in problem's state may have, with None for the lengths that the file will give."""
    if "tx" not in _DEFAULTS[name]:
        return [(params.get(next(iter(_DEFAULTS[name]))),)]
    matrix = (params.get("rx"), params.get("tx"))
    return [matrix[1:], matrix] if name == "beamforming" and "rx" not in params else [matrix]


def _dimensions(name: str, shape: tuple[int, ...]) -> dict[str, int]:
    if "tx" not in _DEFAULTS[name]:
        return {next(iter(_DEFAULTS[name])): shape[-1] if len(shape) > 1 else 1}
    if len(shape) != 3 and (name, len(shape)) != ("beamforming", 2):
        raise ValueError(
            f"{name} takes states of shape (n, rx, tx), got {shape}; --sample-axis 0,1 merges axes of samples, "
            "and -p rx=N tells which axes of length 1 to drop"
        )
    return dict(zip(("tx", "rx"), shape[:0:-1], strict=False))


def _own_problem(spec: str, params: dict[str, Any]) -> Problem:
    path, _, name = spec.rpartition(":")
    if not path.endswith(".py"):
        raise ValueError(f"unknown problem {spec!r}: choose from {', '.join(BUILT_IN)}, or give file.py:name")
    sys.path.insert(0, str(Path(path).resolve().parent))  # So that it can import its neighbours, as a script can.
    found = runpy.run_path(path).get(name)
    problem = found(**params) if callable(found) else found
    if not isinstance(problem, Problem):
        raise ValueError(f"{path} has no Problem, or function that returns one, named {name!r}")
    return problem if callable(found) else problem.replace(**params)


def _sample(options: Namespace, problem: Problem, stream: int) -> Any:
    recipe = problem.definition.recipe
    if recipe is None or recipe[0] not in _SAMPLERS or problem.definition.state_shape is None:
        raise ValueError("this problem has no distribution to draw states from: give --states FILE")
    if options.samples < 1:
        raise ValueError(f"--samples must be at least 1, got {options.samples}")
    key = jax.random.fold_in(jax.random.key(options.seed), stream)
    return _SAMPLERS[recipe[0]](key, (options.samples, *problem.definition.state_shape))


def _load(options: Namespace) -> Any:
    quantizer = doq.load(options.quantizer, problem=options.problem and _own_problem(options.problem, {}))
    if quantizer.problem is None and (options.command == "evaluate" or quantizer.encoder.needs_model):
        raise ValueError(f"{options.quantizer} was designed for your own problem: give it as --problem file.py:name")
    return quantizer
