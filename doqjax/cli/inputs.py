"""From the command line's words to the arguments of `design` and `evaluate`."""

import functools
import re
import runpy
import sys
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import doqjax as doq
from doqjax.cli import catalogue
from doqjax.cli.arguments import VIEWS, value_of
from doqjax.files.reading import ARRAYS, TABLES
from doqjax.problem import Problem
from doqjax.quantizer import Quantizer
from doqjax.trees import Tree, length

TRAIN, TEST = 0, 1
"""The streams of random numbers."""

_FILE = re.compile(rf"(.*(?:{'|'.join(map(re.escape, ('.py', *TABLES, *ARRAYS)))}))(?::(.*))?", re.IGNORECASE)
_READING = ("sample_axis", "fold", "header", "decimal", "date_order", "sheet")
_NAMING_FILES = ("problem", "states", "test", "quantizer", "code", "cost", "link", "other")
_COSTS = {
    "sum": lambda x, g: sum(leaf.sum() for leaf in jax.tree.leaves(x)),
    "energy": lambda x, g: sum((leaf * jnp.conj(leaf)).real.sum() for leaf in jax.tree.leaves(x)),
}


def file_and_name(source: str) -> tuple[str | None, str | None]:
    """The parts of FILE, FILE:NAME or NAME."""
    return (found[1], found[2]) if (found := _FILE.fullmatch(source)) else (None, source)


class Inputs:
    """Reads what the options name. Each file is read, and each of the user's programs run, only once."""

    def __init__(self, options: Namespace) -> None:
        self.options, self.key = options, jax.random.key(options.seed)
        self._programs: dict[Path, dict[str, Any]] = {}
        self._arrays: dict[str, np.ndarray] = {}
        self._draw = functools.lru_cache(2)(self._draw_anew)

    def _listed(self, name: str) -> list[str]:
        given = getattr(self.options, name, None)
        return [] if given is None else given if isinstance(given, list) else [given]

    @property
    def files(self) -> list[Path]:
        """The files that the options name, and the neighbours that the user's programs have imported."""
        names = [*_NAMING_FILES, *VIEWS, *(f"test_{name}" for name in VIEWS)]
        words = [word for name in names for word in self._listed(name)]
        words += [pair.rpartition("=")[0] for pair in self._listed("limit") + self._listed("index_limit")]
        named = [Path(file_and_name(word)[0] or word) for word in words]
        folders = {path.parent for path in self._programs}
        for name, module in list(sys.modules.items()):
            path = Path(getattr(module, "__dict__", {}).get("__file__") or "")
            if any(path.is_relative_to(folder / name.partition(".")[0]) or path.parent == folder for folder in folders):
                named.append(path)
        return sorted({path for path in named if path.is_file()})

    def own(self, source: str) -> Any:
        """What file.py:name stands for."""
        path, name = file_and_name(source)
        if not (path and name and path.endswith(".py")):
            raise ValueError(f"expected file.py:name, got {source!r}")
        if (program := Path(path).resolve()) not in self._programs:
            sys.path.insert(0, str(program.parent))  # So that it can import its neighbours, as a script can.
            self._programs[program] = runpy.run_path(path)
        if name not in self._programs[program]:
            raise ValueError(f"{path} has nothing named {name!r}")
        return self._programs[program][name]

    def read(self, path: str, variable: str | None, shape: Any = None, **changes: Any) -> np.ndarray:
        """An array from a file. `shape` is that of one row, or a list of those that it may have."""
        arguments = {name: getattr(self.options, name) for name in _READING} | changes | {"state_shape": shape}
        arguments["variable"] = variable.split(",") if variable and "," in variable else variable
        if (key := repr((path, arguments))) not in self._arrays:
            self._arrays[key] = doq.read_states(path, **arguments)
        return self._arrays[key]

    def table(self, source: str) -> np.ndarray:
        """A file whose rows are not states, such as a link's matrix."""
        path, name = file_and_name(source)
        return self.read(path or source, name if path else None, **dict.fromkeys(_READING) | {"sample_axis": 0})

    def params(self) -> dict[str, Any]:
        params = {}
        for pair in self._listed("param"):
            name, _, value = pair.partition("=")
            try:
                params[name.replace("-", "_")] = value_of(value)
            except ValueError:
                raise ValueError(
                    f"--param {pair}: expected NAME=VALUE, with a number, a [list], true or false"
                ) from None
        return params

    def own_problem(self, params: dict[str, Any]) -> Problem:
        if ".py:" not in (source := self.options.problem):
            raise ValueError(
                f"unknown problem {source!r}: choose from {', '.join(catalogue.CATALOGUE)}, or give file.py:name"
            )
        found = self.own(source)
        problem = found(**params) if callable(found) else found
        if not isinstance(problem, Problem):
            raise ValueError(f"{source} is neither a Problem nor a function that returns one")
        return problem if callable(found) else problem.replace(**params)

    def _draw_anew(self, definition: Any, stream: int) -> Array:
        return catalogue.draw(definition, jax.random.fold_in(self.key, stream), self.options.samples)

    def states(self, problem: Problem | None, path: str | None, stream: int) -> Tree:
        """Those of a file, or else drawn ones."""
        if path or problem is None:
            return self.read(path or "", self.options.variable, problem and problem.definition.state_shape)
        return self._draw(problem.definition, stream)

    def beside(self, states: Tree, path: str | None, stream: int, is_test: bool = False) -> dict[str, Any]:
        """The options that go row by row with these states, which came from `path`."""
        found: dict[str, Any] = {}
        for at, name in enumerate(VIEWS):
            sources = self._listed(name)
            if is_test and self._listed(f"test_{name}"):
                sources = self._listed(f"test_{name}")
            elif is_test and any(not (file_and_name(source)[0] or ".py").endswith(".py") for source in sources):
                raise ValueError(f"--{name} names a file for the training states only: give --test-{name} too")
            key = jax.random.fold_in(self.key, 2 + 2 * at + stream)
            views = [self._view(source, states, path, jax.random.fold_in(key, k)) for k, source in enumerate(sources)]
            if views and name == "sender":
                found["senders"] = views
            elif views:
                found[name] = np.ravel(views[0]) if name == "weights" else views[0]
        return found

    def _view(self, source: str, states: Tree, path: str | None, key: Array) -> Tree:
        if source.startswith("["):
            return _part(source, states)
        file, name = file_and_name(source)
        if file and file.endswith(".py"):
            return self.own(source)(key, states)
        if not (file := file or path):
            raise ValueError(
                f"{source!r} is not a file or a [part] of a state, and drawn states have no arrays by name"
            )
        # An array with other axes than the states', such as their weights, may have its samples elsewhere.
        complaints = []
        for axis in [self.options.sample_axis, None, 0, -1]:
            try:
                if len(view := self.read(file, name, sample_axis=axis)) == length(states):
                    return view
                complaints.append(f"{source} has {len(view)} rows, for {length(states)} states")
            except ValueError as error:
                complaints.append(str(error))
        raise ValueError(complaints[0])

    def link(self) -> Any:
        def one(source: str) -> Any:
            if file_and_name(source)[0]:
                return self.table(source)
            try:
                return float(source)
            except ValueError:
                raise ValueError(f"--link {source}: expected a chance such as 0.01, or a file with a matrix") from None

        links = [one(source) for source in self._listed("link")]
        if len(links) > 1 and len(links) != len(self._listed("sender")):
            raise ValueError(f"give --link once, or once for each --sender; got it {len(links)} times")
        return links[0] if len(links) == 1 else links or None

    def _limit(self, pair: str, per_index: bool) -> Any:
        cost, _, most = pair.rpartition("=")
        if not (cost in _COSTS or ".py:" in cost) or not re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", most):
            raise ValueError(f"expected a limit such as sum=3, energy=0.5 or file.py:function=0.1, got {pair!r}")
        return doq.Limit(_COSTS.get(cost) or self.own(cost), float(most), per_index=per_index)

    def study(self, point: dict[str, Any]) -> dict[str, Any]:
        """The arguments of `sweep` and `compare` but for the sizes, at one point of the grid."""
        options, params = self.options, self.params()
        limits = [
            self._limit(pair, name != "limit") for name in ("limit", "index_limit") for pair in self._listed(name)
        ]
        shared = {"link": self.link(), "max_entropy": options.max_entropy}
        if twice := [name for name in point if name in params or shared.get(name) is not None]:
            raise ValueError(f"{twice[0]} is in the grid, and has a value of its own too")
        shared |= {name: value for name, value in point.items() if name in shared}
        params |= {name: value for name, value in point.items() if name not in shared}

        if (name := options.problem.replace("-", "_")) in catalogue.CATALOGUE:
            path = options.states or options.test
            given = self.read(path, options.variable, catalogue.shapes(name, params)) if path else None
            problem = catalogue.build(name, params, None if given is None else given.shape)
        else:
            problem, given = self.own_problem(params), None
        states = given if options.states and given is not None else self.states(problem, options.states, TRAIN)
        arguments = {"problem": problem, "states": states, "objective": options.objective, "key": self.key}
        arguments |= shared | {"constraint": limits or None, "test": None, "test_options": None, "folds": options.folds}
        if options.test or not (options.states or options.folds is not None):
            test = self.states(problem, options.test, TEST)
            arguments |= {"test": test, "test_options": self.beside(test, options.test, TEST, is_test=True)}
        elif unused := [name for name in VIEWS if self._listed(f"test_{name}")]:
            raise ValueError(f"--test-{unused[0]} goes with the states of --test, which is missing")
        return arguments | self.beside(states, options.states, TRAIN)

    def quantizer(self) -> Quantizer:
        options = self.options
        quantizer = doq.load(
            options.quantizer,
            problem=options.problem and self.own_problem({}),
            cost=[self.own(source) for source in self._listed("cost")] or None,
            rule=options.code and self.own(options.code),
        )
        if quantizer.problem is None and (options.command == "evaluate" or quantizer.encoder.needs_model):
            raise ValueError(
                f"{options.quantizer} was designed for your own problem: give it as --problem file.py:name"
            )
        return quantizer

    def others(self, problem: Problem, sources: Iterable[str]) -> dict[str, Any]:
        """The further rows of a comparison, by the names that they were given."""

        def other(source: str) -> Any:
            if ".py:" in source:
                return self.own(source)
            if not source.lower().endswith(".npz"):
                return self.table(source)
            quantizer = doq.load(source)
            return quantizer if quantizer.problem is not None else doq.load(source, problem=problem)

        return {source: other(source) for source in sources}


def _part(source: str, states: Tree) -> Any:
    """The same part of each state, written as a NumPy index."""
    try:
        entries = [[int(end) if end.strip() else None for end in axis.split(":")] for axis in source[1:-1].split(",")]
        if not source.endswith("]") or [None] in entries:
            raise ValueError("it is not an index")
        part = np.asarray(states)[:, *(slice(*ends) if len(ends) > 1 else ends[0] for ends in entries)]
        if not part.size:
            raise ValueError("it is empty")
    except (ValueError, IndexError, TypeError):
        shape = np.shape(states)[1:]
        raise ValueError(f"{source} is no part of a state of shape {shape}; write one as [0] or [:,2:4]") from None
    return part
