"""Saves and loads quantizers. `docs/file-format.md` describes the file."""

import importlib
import json
import zipfile
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from doqjax.encoders import BestUtility, Encoder, Nearest, Priced
from doqjax.engine.layout import Layout
from doqjax.files.safety import PathLike, open_npz, replacing
from doqjax.limits import Entropy, MeanCost
from doqjax.links import loaded_link, saved_link
from doqjax.objective import Objective
from doqjax.problem import Problem
from doqjax.problems.registry import BUILT_IN
from doqjax.quantizer import Info, Quantizer
from doqjax.trees import Tree, replace

VERSION = 2

_FAMILIES = {"parts": "doqjax.parts", "team": "doqjax.teams", "standard": "doqjax.standards"}
"""Quantizers that are more than a table describe themselves, and these modules `restore` them."""


def save(quantizer: Quantizer, path: PathLike) -> None:
    """Write a quantizer to an .npz file. An existing file is replaced only once the new one is whole.

    Args:
        quantizer: What to write.
        path: The file.

    Example:
        >>> doq.save(quantizer, "book.npz")
    """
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

    header = {
        "format": "doqjax",
        "version": VERSION,
        "inputs": quantizer.inputs and pack(_blank(quantizer.inputs), "inputs"),
        "observes": quantizer.observes,
        "problem": _describe_problem(quantizer.problem, pack),
        "info": pack(quantizer.info and vars(quantizer.info), "info"),
    }
    if hasattr(quantizer, "saved"):
        description, own_arrays = quantizer.saved()
        header["family"] = description | {"arrays": pack(own_arrays, "family")}
    else:
        encoder, own_arrays = quantizer.encoder.saved()
        header["decisions"], header["link"] = (
            pack(quantizer.decisions, "decisions"),
            pack(saved_link(quantizer.link), "link"),
        )
        header["encoder"] = encoder | {"arrays": pack(own_arrays, "encoder")}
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
    blank = inputs.blank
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


def load(
    path: PathLike, *, problem: Problem | None = None, module: Any = None, cost: Any = None, rule: Any = None
) -> Quantizer:
    """Read a saved quantizer. A file holds no code, so to encode it needs back whatever code was yours.

    Args:
        path: The file.
        problem: Your own problem. Without it the quantizer still decodes.
        module: Your own flax module.
        cost: The cost of a `constraint`, if it depends on the state. Several such costs go in a list, in order.
        rule: The `codes.Rule` that it was designed with.

    Example:
        >>> doq.save(quantizer, "book.npz")
        >>> len(doq.load("book.npz"))
        3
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

    if isinstance(saved, _Family):
        restore = importlib.import_module(_FAMILIES[saved.description["name"]]).restore
        return restore(
            problem or saved.problem, saved.description, saved.arrays, saved.common, module=module, cost=cost, rule=rule
        )
    problem = problem or saved.problem
    quantizer = replace(saved, problem=problem, code=Quantizer(problem, saved.decisions).code)
    if isinstance(encoder := quantizer.encoder, Priced) and (inputs := quantizer.inputs):
        return replace(quantizer, encoder=encoder.with_costs(cost, lambda: quantizer.model(inputs)))
    return quantizer


class _Family(NamedTuple):
    problem: Problem | None
    description: dict[str, Any]
    arrays: Tree
    common: dict[str, Any]  # The fields that every quantizer has.


def _read(header: dict[str, Any], archive: Any, module: Any) -> Quantizer | _Family:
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
    common = {
        "info": header["info"] and Info(**unpack(header["info"])),
        "inputs": header["inputs"] and Layout.of(unpack(header["inputs"]), 1),
        "observes": header["observes"],
    }
    if family := header.get("family"):
        if family["name"] not in _FAMILIES:
            raise ValueError(f"it holds an unknown kind of quantizer, {family['name']!r}")
        return _Family(problem, family, unpack(family["arrays"]), common)
    described, arrays = header["encoder"], unpack(header["encoder"]["arrays"])
    if header["version"] == 1:
        described, arrays, link = _from_version_1(described, arrays)
    else:
        link = unpack(header["link"])
    encoder = build_encoder(described, arrays, module)
    return replace(Quantizer(problem, unpack(header["decisions"]), encoder=encoder), link=loaded_link(link), **common)


def _from_version_1(described: dict[str, Any], arrays: dict[str, Tree]) -> tuple[dict[str, Any], dict[str, Tree], Any]:
    """An encoder and the link, from a file that had room for one limit, and kept a link only in a priced encoder."""
    if described["kind"] != "priced":
        return described, arrays, None
    limits = (
        []
        if arrays["limit"] is None
        else [{"limit": arrays["limit"], "price": arrays["price"], "table": arrays["costs"]}]
    )
    return described | {"optimum_is": None}, arrays | {"tolls": arrays["prices"], "limits": limits}, arrays["link"]


def build_encoder(description: dict[str, Any], arrays: dict[str, Tree], module: Any) -> Encoder:
    kind = description["kind"]
    if kind == "priced":
        costs = sum("table" in limit for limit in arrays["limits"])
        limits = tuple(
            MeanCost(cost=None, name="constraint" if costs == 1 else f"constraint[{at}]", **limit)
            if "table" in limit
            else Entropy(**limit)
            for at, limit in enumerate(arrays["limits"])
        )
        objective = Objective(description["objective"], arrays["unit"], loaded_link(arrays["link"]), limits)
        return Priced(objective, arrays["tolls"], arrays["anchors"], description["optimum_is"])
    if kind != "network":
        return {"best": BestUtility, "nearest": Nearest}[kind](**arrays)
    from doqjax.neural.modules import Gated, Learned, Logistic, Scaling  # flax is slow to import.

    if shape := description["module"]:
        module = {"Gated": Gated, "Logistic": Logistic}[shape["name"]](shape["outputs"], shape["width"], shape["depth"])
    return Learned(arrays["params"], Scaling(**arrays["scaling"]), module, description["reads_features"])
