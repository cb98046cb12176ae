"""How a file holds a team or one of its senders. `docs/file-format.md` describes it."""

from typing import Any

import numpy as np

from doqjax import parts
from doqjax.checks import check_count
from doqjax.encoders import Encoder, Priced
from doqjax.engine.layout import Layout
from doqjax.engine.model import Model, model_of
from doqjax.limits import Entropy, MeanCost, PricedLimit, with_costs
from doqjax.links import Perfect, as_link, matrix_of
from doqjax.problem import Problem
from doqjax.quantizer import Quantizer
from doqjax.teams.encoders import Lookup, PricedByIndex, Thresholds
from doqjax.teams.links import Links
from doqjax.teams.team import Joint, Sender, Team, Together, joint_central
from doqjax.trees import Tree, length

Saved = tuple[dict[str, Any], dict[str, Tree]]


def _saved(quantizer: Sender | Team, encoders: tuple[Encoder, ...]) -> Saved:
    descriptions, arrays = zip(*(encoder.saved() for encoder in encoders), strict=True)
    limits = [{"name": each.name, "per_index": each.per_index} for each in quantizer.priced]
    numbers = [
        {"limit": each.limit, "price": each.price, "table": getattr(each, "table", None)} for each in quantizer.priced
    ]
    layout = quantizer.state
    state = layout and layout.blank
    description = {"name": "team", "encoders": list(descriptions), "limits": limits}
    return description, {
        "encoders": list(arrays),
        "limits": numbers,
        "state": state if limits or isinstance(quantizer, Team) else None,
    }


def saved_sender(sender: Sender) -> Saved:
    description, arrays = _saved(sender, (sender.encoder,))
    return description | {"sizes": None}, arrays | {"decisions": sender.decisions, "link": matrix_of(sender.link)}


def saved_team(team: Team) -> Saved:
    description, arrays = _saved(team, team.encoder.encoders)
    code, tables = (None, team.central.decisions) if isinstance(team.code, Joint) else team.central.saved()
    description |= {"sizes": list(team.sizes), "one_view": team.encoder.one_view, "code": code}
    return description, arrays | {"decisions": tables, "link": getattr(team.link, "matrices", None)}


def _encoder(description: dict[str, Any], arrays: dict[str, Tree], size: int, module: Any) -> Encoder:
    from doqjax.files.archive import build_encoder  # It imports this package.

    kind = description["kind"]
    if kind == "keys":
        from doqjax.teams.network import Network  # flax is slow to import.

        if length(arrays["params"]["keys"]) != size:
            raise ValueError(f"a network for {size} indices has {length(arrays['params']['keys'])} keys")
        return Network.restore(description, arrays)
    if kind == "priced by index":
        return PricedByIndex(**vars(build_encoder(description | {"kind": "priced"}, arrays, module)))
    if kind not in ("thresholds", "lookup"):
        return build_encoder(description, arrays, module)
    indices, count = arrays["indices"], len(arrays["categories"]) if kind == "lookup" else len(arrays["thresholds"]) + 1
    if indices.shape != (count,) or not np.isin(indices, np.arange(size)).all():
        raise ValueError(f"an encoder needs {count} indices below {size}")
    return Lookup(**arrays) if kind == "lookup" else Thresholds(**arrays)


def _limit(description: dict[str, Any], numbers: dict[str, Any]) -> PricedLimit:
    if description["name"] == Entropy.name:
        return Entropy(numbers["limit"], numbers["price"])
    return MeanCost(cost=None, name=str(description["name"]), per_index=bool(description["per_index"]), **numbers)


def restore(
    problem: Problem | None,
    description: dict[str, Any],
    arrays: dict[str, Tree],
    common: dict[str, Any],
    *,
    module: Any = None,
    cost: Any = None,
    rule: Any = None,
) -> Quantizer:
    """The quantizer that `saved` described."""
    try:
        is_team, decisions, link = description["sizes"] is not None, arrays["decisions"], arrays["link"]
        sizes = tuple(check_count("a size", size) for size in description["sizes"] or [length(decisions)])
        each = zip(description["encoders"], arrays["encoders"], sizes, strict=True)
        encoders = tuple(_encoder(*own, module) for own in each)
        limits = tuple(_limit(*pair) for pair in zip(description["limits"], arrays["limits"], strict=True))
        state = None if arrays["state"] is None else Layout.of(arrays["state"], 1)
        if is_team and not description["code"] and length(decisions) != np.prod(sizes):
            raise ValueError(f"its table has {length(decisions)} decisions, and its sizes are {sizes}")
    except (LookupError, TypeError, ValueError) as error:
        raise ValueError(f"this is not a whole doqjax quantizer file: {error}") from error

    def model() -> Model:
        if problem is None or state is None:
            raise ValueError("a cost needs its problem: use load(path, problem=..., cost=...)")
        return model_of(problem, state)

    limits = with_costs(limits, cost, model)
    if not is_team:
        (encoder,) = encoders
        encoder = encoder.with_costs(cost, model) if isinstance(encoder, Priced) else encoder
        code: Any = Quantizer(problem, decisions).code
        return Sender(
            problem, code, encoder, as_link(link, len(code)), traced=None, priced=limits, state=state, **common
        )
    if description["code"]:
        of_central = {"info": None, "inputs": state, "observes": False}
        central: Any = parts.restore(problem, description["code"], decisions, of_central, rule=rule)
    else:
        central = joint_central(problem, Quantizer(problem, decisions).decisions, None, state)
    code = central.code if description["code"] else Joint(central.code, sizes)
    links: Any = Perfect() if link is None else Links(link, sizes)
    together = Together(encoders, bool(description["one_view"]))
    return Team(problem, code, together, links, traced=None, central=central, priced=limits, state=state, **common)
