"""Saves and loads quantizers. `docs/file-format.md` describes the file."""

import dataclasses
import json
import zipfile
import zlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from doqjax.encoders import BestUtility, Encoder, Nearest, Priced
from doqjax.engine.goal import Goal
from doqjax.engine.model import Layout
from doqjax.files.safety import PathLike, open_npz, replacing
from doqjax.problem import Problem
from doqjax.problems.registry import BUILT_IN
from doqjax.quantizer import Info, Quantizer
from doqjax.trees import Tree, replace

VERSION = 1


def save(quantizer: Quantizer, path: PathLike) -> None:
    """Write a quantizer to an .npz file. An existing file is replaced only once the new one is whole."""
    if not isinstance(quantizer, Quantizer):
        raise ValueError(f"save takes a quantizer and then a path, got {quantizer!r} first")
    arrays: dict[str, Any] = {}

    def pack(tree: Tree, name: str) -> Any:
        if tree is None:
            return None
        if not _is_plain(tree):
            raise ValueError(f"{name} must be made of arrays, tuples, lists and dicts with text keys to be saved")
        if isinstance(tree, dict):
            return {"dict": {key: pack(part, f"{name}.{key}") for key, part in tree.items()}}
        if isinstance(tree, tuple | list):
            return {type(tree).__name__: [pack(part, f"{name}.{at}") for at, part in enumerate(tree)]}
        while name in arrays:
            name += "_"
        arrays[name] = np.asarray(tree)
        return name

    encoder, encoder_arrays = _describe_encoder(quantizer.encoder)
    header = {
        "format": "doqjax",
        "version": VERSION,
        "decisions": pack(quantizer.decisions, "decisions"),
        "inputs": quantizer.inputs and pack(_blank(quantizer.inputs), "inputs"),
        "observes": quantizer.observes,
        "problem": _describe_problem(quantizer.problem, pack),
        "encoder": encoder | {"arrays": pack(encoder_arrays, "encoder")},
        "info": pack(quantizer.info and vars(quantizer.info), "info"),
    }
    with replacing(path) as file:
        np.savez(file, allow_pickle=False, header=np.array(json.dumps(header, default=float)), **arrays)


def _is_plain(tree: Tree) -> bool:
    if type(tree) is dict:
        return all(isinstance(key, str) and _is_plain(part) for key, part in tree.items())
    return (
        all(map(_is_plain, tree)) if type(tree) in (tuple, list) else tree is None or jax.tree_util.all_leaves([tree])
    )


def _blank(inputs: Layout) -> Tree:
    """Zero inputs, which keep their shapes and types. Of a class of the user's only the leaves can be kept."""
    blank = jax.tree.map(lambda leaf: np.zeros((0, *leaf.shape), leaf.dtype), inputs.tree)
    return blank if _is_plain(blank) else tuple(jax.tree.leaves(blank))


def _describe_problem(problem: Problem | None, pack: Callable[[Tree, str], Any]) -> dict[str, Any] | None:
    if problem is None or problem.definition.recipe is None:
        return None
    name, arguments = problem.definition.recipe
    return {
        "name": name,
        "arguments": dict(arguments),
        "params": pack(problem.params, "params"),
        "members": pack(problem.members, "members"),
    }


def _describe_encoder(encoder: Any) -> tuple[dict[str, Any], dict[str, Tree]]:
    if isinstance(encoder, BestUtility):
        return {"kind": "best"}, {}
    if isinstance(encoder, Nearest):
        return {"kind": "nearest"}, {"centroids": encoder.centroids}
    if isinstance(encoder, Priced):
        goal = encoder.goal
        own_cost = goal.cost is not None or encoder.lacks_cost
        arrays = {name: getattr(encoder, name) for name in ("prices", "anchors", "costs", "limit")}
        arrays |= {"unit": goal.unit, "link": goal.link, "price": goal.price}
        return {"kind": "priced", "objective": goal.objective, "own_cost": own_cost}, arrays
    module, name = encoder.module, type(encoder.module).__name__
    built_in = type(module).__module__ == "doqjax.neural.modules"
    shape = (
        {"name": name, "outputs": module.outputs, "width": module.width, "depth": module.depth} if built_in else None
    )
    description = {"kind": "network", "module": shape, "reads_features": encoder.needs_model}
    return description, {"params": encoder.params, "scaling": dataclasses.asdict(encoder.scaling)}


def load(
    path: PathLike, *, problem: Problem | None = None, module: Any = None, cost: Callable[..., Any] | None = None
) -> Quantizer:
    """Read a saved quantizer. A file holds no code, so to encode it needs back whatever code was yours.

    Args:
        path: The file.
        problem: Your own problem. Without it the quantizer still decodes.
        module: Your own flax module.
        cost: The cost of a `constraint`, if it depends on the state.
    """
    try:
        with open_npz(path) as archive:
            header = json.loads(str(archive["header"]))
            if header["format"] != "doqjax":
                raise ValueError(f"its format is {header['format']!r}")
            newer = header["version"] > VERSION
            saved = None if newer else _read(header, archive, module)
    except (zipfile.BadZipFile, zlib.error, EOFError, LookupError, TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not a whole doqjax quantizer file: {error}") from error
    if saved is None:
        raise ValueError(f"{path} has format version {header['version']}, newer than {VERSION}: upgrade doqjax")

    problem = problem or saved.problem
    quantizer = replace(saved, problem=problem, decisions=Quantizer(problem, saved.decisions).decisions)
    if cost is not None and isinstance(encoder := quantizer.encoder, Priced) and encoder.lacks_cost:
        assert quantizer.inputs
        goal = replace(encoder.goal, cost=quantizer.model(quantizer.inputs).measure(cost, "cost"))
        quantizer = replace(quantizer, encoder=replace(encoder, goal=goal, lacks_cost=False))
    return quantizer


def _read(header: dict[str, Any], archive: Any, module: Any) -> Quantizer:
    def unpack(node: Any) -> Tree:
        if node is None or isinstance(node, str):
            return node and archive[node]
        ((kind, parts),) = node.items()
        if kind == "dict":
            return {key: unpack(part) for key, part in parts.items()}
        return {"tuple": tuple, "list": list}[kind](map(unpack, parts))

    problem = None
    if described := header["problem"]:
        problem = BUILT_IN[described["name"]](**described["arguments"], **unpack(described["params"]))
        if described["members"]:
            problem = problem.restrict(unpack(described["members"]))
    encoder = _build_encoder(header["encoder"], unpack(header["encoder"]["arrays"]), module)
    return replace(
        Quantizer(problem, unpack(header["decisions"]), encoder=encoder),
        info=header["info"] and Info(**unpack(header["info"])),
        inputs=header["inputs"] and Layout.of(unpack(header["inputs"]), 1),
        observes=header["observes"],
    )


def _build_encoder(description: dict[str, Any], arrays: dict[str, Tree], module: Any) -> Encoder:
    kind = description["kind"]
    if kind == "priced":
        goal = Goal(description["objective"], arrays.pop("unit"), arrays.pop("link"), None, arrays.pop("price"))
        return Priced(goal, **arrays, lacks_cost=description["own_cost"])
    if kind != "network":
        return {"best": BestUtility, "nearest": Nearest}[kind](**arrays)
    from doqjax.neural.modules import Gated, Learned, Logistic, Scaling  # flax is slow to import.

    if shape := description["module"]:
        module = {"Gated": Gated, "Logistic": Logistic}[shape["name"]](shape["outputs"], shape["width"], shape["depth"])
    return Learned(arrays["params"], Scaling(**arrays["scaling"]), module, description["reads_features"])
