"""Between the user and a team's solver: arguments become a scene, and the best draft becomes a quantizer."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from doqjax import codes
from doqjax.checks import check_count
from doqjax.codes import Table
from doqjax.encoders import Encoder, Priced
from doqjax.engine.black_box import reporting
from doqjax.engine.hardware import compiled, on_device_of
from doqjax.engine.layout import Layout
from doqjax.engine.refusal import refuse
from doqjax.engine.states import States
from doqjax.limits import PricedLimit
from doqjax.links import Perfect
from doqjax.methods import Annealing
from doqjax.parts import structure
from doqjax.parts.designed import Designed
from doqjax.parts.search import BeamSearch
from doqjax.problem import Problem
from doqjax.quantizer import Info, Quantizer
from doqjax.solvers.driver import HISTORY, run
from doqjax.task import Task
from doqjax.teams import derivative, plan, prices, starting, views
from doqjax.teams.binning import BINS
from doqjax.teams.book import LONG, book_in_parts, joint_book
from doqjax.teams.encoders import PricedByIndex
from doqjax.teams.links import as_links
from doqjax.teams.scene import Draft, Scene
from doqjax.teams.team import Joint, Sender, Team, Together, joint_central
from doqjax.teams.turns import State, play
from doqjax.trees import Tree, held, is_concrete, readable, replace, working_dtype

MAX_ROWS, MAX_NUMBERS = 2**16, 2**23
"""Of a joint table."""
MAX_BITS = 12
"""Of one sender."""
STATES_PER_ROW = 16
"""`bits` leads to a joint table if each of its rows has so many states, and otherwise to a sum."""
CENTRAL_WIDTH = 16
"""Of the search by which one sender who sees the state would use a team's code in parts."""

_NEVER_TRACED = ("key", "weights", "init", "optima")
_ONLY_CONCRETE = (
    "a design with senders, observations, a learned encoder or a limit on each index cannot run under jit or vmap: "
    "design outside, and pass the quantizer in. grad works for a table, by its parameters, limits and link"
)


def _code_for(size: Any, bits: Any, senders: int | None, states: int) -> Any:
    """A tuple of sizes or one of `codes`. `senders` is None where there is one sender, with observations."""
    if bits is not None:
        each: Any = list(bits) if isinstance(bits, list | tuple) and senders else [bits] * (senders or 1)
        if max(check_count("bits", own) for own in each) > MAX_BITS:
            raise ValueError(f"a sender who does not see the state sends at most {MAX_BITS} bits, got {bits}")
        size = tuple(2**own for own in each)
        if len(size) > 1 and math.prod(size) > min(MAX_ROWS, states // STATES_PER_ROW):
            size = codes.Sum(size)
    elif not isinstance(size, codes.Sum | codes.Product | codes.Rule):
        each = size if isinstance(size, list | tuple) and senders else [size] * (senders or 1)
        size = tuple(check_count("size", own) for own in each)
    sizes = getattr(size, "sizes", size)
    if senders and len(sizes) != senders:
        raise ValueError(f"got {len(sizes)} sizes for {senders} senders: give one size and one view for each sender")
    if getattr(size, "shared", False):
        raise ValueError("senders cannot share a table: use codes.Product(sizes) without shared=True")
    if max(sizes) > min(2**MAX_BITS, states):
        raise ValueError(
            f"cannot design {max(sizes)} indices from {states} states; one sender has at most {2**MAX_BITS}"
        )
    return size


def _check_table(sizes: tuple[int, ...], states: int, numbers: int = 1) -> None:
    rows, most = math.prod(sizes), min(MAX_ROWS, MAX_NUMBERS // numbers)
    if rows > min(most, states):
        reason = (
            f"is too large to hold: the most is {most:,}" if rows > most else f"cannot be filled from {states:,} states"
        )
        raise ValueError(
            f"a joint table for sizes {sizes} has {rows:,} decisions, and {reason}. Give each sender a table of "
            "its own, with codes.Product(sizes), codes.Rule(rule, spaces, sizes) or codes.Sum(sizes)"
        )


class TeamRounds:
    """The design of encoders that are refitted, and of their code. With `one_by_one`, they are held at k-means."""

    def __init__(
        self,
        problem: Problem,
        states: Tree,
        size: Any,
        *,
        bits: Any = None,
        senders: Any = None,
        observations: Tree | None = None,
        one_by_one: bool = False,
        **options: Any,
    ) -> None:
        if senders is not None and observations is not None:
            raise ValueError("senders is a list of what each sender sees, and takes the place of observations")
        if not isinstance(problem, Problem):
            raise ValueError(f"problem must be a doqjax Problem, got {problem!r}")
        if not is_concrete(states, senders, observations, [options.get(name) for name in _NEVER_TRACED]):
            raise ValueError(_ONLY_CONCRETE)
        source = States(problem, states, key=options.get("key"))
        given = () if senders is None else views.listed(senders)
        self.seen = [views.checked(source, view, f"views of sender {at}") for at, view in enumerate(given)]
        self.seen += [] if observations is None else [views.checked(source, observations, "observations")]
        self.one_view, self.observes = senders is None, bool(self.seen)
        self.is_team = senders is not None or bits is not None or hasattr(size, "sizes")
        if self.is_team and not self.observes:
            raise ValueError(
                "a limit on each index or a learned encoder needs a size, and not bits= or a code in parts"
            )
        code = _code_for(size, bits, len(given) or None, source.count)
        self.sizes: tuple[int, ...] = getattr(code, "sizes", code)
        self.seen *= len(self.sizes) if self.one_view else 1
        self._prepare(problem, states, code, options)
        self._start(one_by_one)

    def _prepare(self, problem: Problem, states: Tree, code: Any, options: dict[str, Any]) -> None:
        """The working set, the links and the code."""
        sizes, is_joint, method = self.sizes, isinstance(code, tuple), options.get("method") or Annealing()
        self.alone, rows = is_joint and len(sizes) == 1, math.prod(sizes) if is_joint else max(sizes)
        if is_joint and not self.alone:
            _check_table(sizes, self.seen[0].count)
        if options.get("init") is not None and not self.alone:
            raise ValueError("init= does not combine with several senders or a code in parts: leave it out")
        if getattr(method, "working_set", 0) is None:
            limited = options.get("constraint") is not None or options.get("max_entropy") is not None
            is_long = any(sum(each.layout.sizes) > LONG for each in self.seen)
            wanted = min(2**20, max(plan.STATES * (1 + (limited or is_long)), plan.STATES_PER_ENTRY * rows))
            method = dataclasses.replace(method, working_set=4096 if problem.definition.black_box else wanted)
        link = options.get("link")
        self.links = as_links(link if self.is_team else [link], sizes)
        matrices = getattr(self.links, "matrices", None)
        link = matrices[0] if self.alone and matrices is not None else None
        options = dict(options, method=method, link=link)
        self.task = task = Task(problem, states, rows if self.alone else 1, **options)
        work, model, self.moving = task.work, task.work.model, (task.model, task.objective.limits, matrices)
        if not is_concrete(work, matrices := held(matrices)) or not (is_joint or is_concrete(self.moving)):
            raise ValueError(_ONLY_CONCRETE)
        if model.factors:  # What is prepared for matrix products does not serve a state's own decision.
            blocks = jax.tree.map(lambda leaf: np.moveaxis(readable(leaf), 1, -1), task.sample(task.source))
            work = replace(work, rows=work.rows._replace(state=blocks))
        if is_joint:
            _check_table(sizes, task.source.count, model.dimension)
            members = None if problem.members is None else model.decision.ravel(held(problem.members), np)
            self.structure, book = None, joint_book(work, sizes, members)
        else:
            self.structure = structure.of_code(model, problem.space_for(model.state.tree), code)
            book = book_in_parts(work, self.structure)
        self.scene = Scene(work, book, matrices, (None,) * len(sizes), None, None, sizes, ())  # type: ignore[arg-type]

    def _start(self, one_by_one: bool) -> None:
        """The kind of each encoder, the plan and the first draft."""
        task, width, learned = self.task, max(BINS, 8 * max(self.sizes)), getattr(self.task.method, "learned", False)
        seen = [jax.tree.map(readable, each.rows(task.draw.rows)) for each in self.seen or [task.source]]
        self.bins = [views.bins_of(view, width) if self.observes and not learned else None for view in seen]
        kinds = tuple("bins" if bins else "network" if self.observes or learned else "search" for bins in self.bins)
        used = np.array([bins.used if bins else 0 for bins in self.bins], working_dtype(int))
        ordered = np.array([bool(bins and bins.ordered) for bins in self.bins])
        scene = replace(self.scene, used=used, ordered=ordered, kinds=kinds)
        self.scales = readable(_scales(scene))
        draft = starting.first_draft(scene, self.bins, width, self.scales)
        has_code = self.alone and not one_by_one and (kinds != ("bins",) or task.start is not None)
        if has_code:
            central = starting.with_central_code(task, draft, kinds == ("search",))
            draft = central._replace(bins=draft.bins) if kinds == ("bins",) else central
        if kinds == ("search",):
            draft = draft._replace(networks=(draft.shares[0],))
        for at, bins in enumerate(self.bins):
            if bins and one_by_one:
                draft.labels[at] = starting.lloyd_labels(seen[at], bins, task.draw.weights, self.sizes[at], width)
        self.readers: list[Any] = [None] * len(kinds)
        if "network" in kinds:
            scene, draft, self.readers = self._best_reading(scene, draft, seen, has_code)
        if one_by_one:
            scene = _held(scene)
        elif stages := plan.tryouts(scene, task.method, has_code):
            starts = (starting.with_new_networks(scene, draft, False, attempt) for attempt in range(len(stages)))
            tried = (play(scene, _first_state(start), stages, self.scales).best for start in starts)
            draft = max(tried, key=lambda each: float(each.worth))
        self.scene, self.draft = jax.device_put((scene, draft))
        self.inputs, self.plan = self.scene, plan.plan(scene, task.method, has_code)

    def _best_reading(self, scene: Scene, draft: Draft, seen: list[Tree], has_code: bool) -> tuple[Scene, Draft, Any]:
        """Of the ways to read complex views, the one whose nearest keys are worth most."""
        if not any(leaf.dtype.kind == "c" for leaf in jax.tree.leaves(seen)):
            return starting.with_networks(scene, draft, seen, 0, has_code)
        best = None
        for choice in range(3):
            reading, start, readers = starting.with_networks(scene, draft, seen, choice, has_code)
            given = starting.tables_like_keys(reading, start)
            stages = [plan.trial(_held(scene), has_code or bool(given))]
            for tables in given or [start.tables]:
                bare = start._replace(tables=tables, networks=draft.networks, momenta=None)
                tried = play(_held(scene), _first_state(bare), stages, self.scales).best
                if best is None or tried.worth > best[1].worth:
                    best = reading, start._replace(tables=tried.tables, worth=tried.worth), readers
        assert best
        return best

    def init(self) -> State:
        return _first_state(self.draft)

    def update(self, state: State) -> State:
        return play(self.scene, state, self.plan, self.scales)

    def _limits(self, draft: Draft, done: bool) -> tuple[PricedLimit, ...]:
        """The limits, with what one more unit of each would win. It is an error if they are broken."""
        objective, log = self.scene.work.objective, self.task.model.traits.log
        if objective.limits and done and (over := np.asarray(prices.excess(self.scene, draft))).max() > 0:
            names = [
                f"the limit {each.limit:g} of {each.name}" + " for each index" * each.per_index
                for each in objective.limits
            ]
            reached = [f"{spent.flat[excess.argmax()]:g}" for spent, excess in zip(draft.spent, over, strict=True)]
            raise ValueError(f"no decisions meet {' and '.join(names)}: the nearest reach {' and '.join(reached)}")
        binds = draft.prices * self.scales * len(self.sizes) > 4 * prices.LEAST
        worths = objective.in_own_units(log, draft.prices * draft.shares * binds)
        return tuple(
            replace(each, price=(own if self.is_team else own[0]) if each.per_index else own.sum())
            for each, own in zip(objective.limits, worths, strict=True)
        )

    def _encoder(self, draft: Draft, sender: int) -> Encoder:
        if bins := self.bins[sender]:
            return bins.encoder(draft.labels[sender])
        if reader := self.readers[sender]:
            from doqjax.teams.network import Network  # flax is slow to import.

            return Network(draft.networks[sender], reader)
        work, model = self.scene.work, self.scene.work.model
        pairs = zip(work.objective.limits, draft.prices[:, 0], strict=True)
        objective = replace(
            work.objective, limits=tuple(replace(each, price=own if each.per_index else own[0]) for each, own in pairs)
        )
        tolls = sum(
            each.price * (-each.limit if each.cost else each.index_costs(draft.networks[0]))
            for each in objective.limits
        )
        stands_in = objective.kind != "mean" and work.search.anchors is not None and model.optimum_is != "value"
        anchors = model.decision.unravel(work.search.anchors) if stands_in else None
        encoder = PricedByIndex(objective, jnp.where(draft.shares[0] > 0, tolls, np.nan), anchors, model.optimum_is)
        return encoder.with_tables(model, Table(self._decisions(draft)))

    def _decisions(self, draft: Draft) -> Tree:
        return self.task.model.decision.unravel(draft.tables[0] * np.asarray(self.scene.book.unit))

    def _in_order(self, draft: Draft) -> Draft:
        """The same team, with indices that rise with the views. A noisy link has chosen its own order."""
        book = self.scene.book
        copies: Any = map(np.array, (draft.labels, draft.tables, draft.prices, draft.shares))
        labels, tables, prices, shares = copies
        for at, (bins, size) in enumerate(zip(self.bins, self.sizes, strict=True)):
            if bins and self.scene.links is None:
                order = np.array(list(dict.fromkeys([*labels[at, : bins.used].tolist(), *range(size)])))
                labels[at], prices[:, at, :size], shares[at, :size] = (
                    np.argsort(order)[labels[at]],
                    prices[:, at, order],
                    shares[at, order],
                )
                if book.is_joint:
                    tables = tables.reshape(*self.sizes, -1).take(order, at).reshape(tables.shape)
                else:
                    tables[at, :size] = tables[at, order]
        return draft._replace(labels=labels, tables=tables, prices=prices, shares=shares)

    def quantizer(self, state: State) -> Quantizer:
        if not is_concrete(state):
            raise ValueError("take this solver's quantizer outside jit, vmap and grad")
        state, task, book = jax.device_get(state), self.task, self.scene.book
        draft, model = self._in_order(state.best), replace(task.model, numbers=[])
        limits, encoders = (
            self._limits(draft, state.done),
            tuple(self._encoder(draft, at) for at in range(len(self.sizes))),
        )
        history = self.scene.work.objective.in_own_units(model.traits.log, state.history[: state.round])
        inputs = self.seen[0].layout if self.seen else model.state
        inputs = inputs if self.one_view else Layout.of(tuple(each.layout.tree for each in self.seen))
        common: dict[str, Any] = {
            "info": Info(
                state.converged, state.steps, refuse(history, self.moving, "a design's history"), task.is_exact
            ),
            "traced": model,
            "inputs": inputs,
        }
        common |= {"observes": self.observes, "priced": limits, "state": model.state}
        if self.structure is None:
            decisions = refuse(self._decisions(draft), self.moving, "the decisions of a design with refitted encoders")
            if not is_concrete(self.moving):
                common["shadow"] = task.shadow(derivative.shadow(self.scene, state.best, *self.moving))
            central = joint_central(task.problem, decisions, model, model.state)
            if not self.is_team:
                # A cost that ignores the state becomes a table, which a file can hold.
                priced = Priced(replace(task.objective, limits=limits), jnp.zeros(self.sizes), None).with_tables(
                    *held((task.model, central.code))
                )
                common["priced"] = priced.objective.limits
                return Sender(task.problem, central.code, encoders[0], task.objective.link, **common)
            code: Any = Joint(Table(central.decisions), self.sizes)
        else:
            code = book.code(draft.tables)
            search = BeamSearch(jnp.zeros(draft.tables.shape[:2]), "utility", CENTRAL_WIDTH, 2)
            kind, space = self.structure.kind, self.structure.space
            central = Designed(task.problem, code, search, Perfect(), None, model, model.state, False, space, kind)
        return Team(task.problem, code, Together(encoders, self.one_view), self.links, central=central, **common)  # type: ignore[arg-type]


_scales = compiled(prices.scales_of)


def _held(scene: Scene) -> Scene:
    """The scene in which no encoder is refitted."""
    return replace(scene, kinds=("held",) * len(scene.sizes), inputs=(None,) * len(scene.sizes))


def _first_state(draft: Draft) -> State:
    zero, no = np.zeros((), working_dtype(int)), np.zeros((), bool)
    history: Any = np.full(HISTORY, np.nan, working_dtype())
    return State(draft, draft, zero, zero, zero, zero, zero, no, no, history)


def one_by_one(problem: Problem, states: Tree, size: Any = None, **options: Any) -> Quantizer:
    """Senders that are designed one by one: each quantizes its own view by k-means, and never looks at the utility.

    The receiver still gets the best code for their cells, and a complex view is quantized up to its phase where
    that serves better. It takes the arguments of `design`.
    """
    if options.get("senders") is None and options.get("observations") is None:
        raise ValueError("one_by_one needs senders=, a list of what each sender sees")
    if (size is None) == (options.get("bits") is None):
        raise ValueError("give either a size, such as (8, 8), or bits=")
    with reporting(problem), on_device_of(states):
        rounds = TeamRounds(problem, states, size, one_by_one=True, **options)
        return rounds.quantizer(run(rounds.update, rounds.init(), rounds.inputs))
