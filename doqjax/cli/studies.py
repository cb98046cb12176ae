"""Runs `sweep` or `compare` at each point of a grid."""

import itertools
import math
from argparse import Namespace
from typing import Any

import doqjax as doq
from doqjax.analysis.sizes import bits_of, names_of
from doqjax.cli import say
from doqjax.cli.inputs import Inputs
from doqjax.cli.journal import Journal
from doqjax.cli.results import Results, Row
from doqjax.progress import progress_bar


def judged_on(arguments: dict[str, Any], otherwise: str) -> str:
    return "test" if arguments["test"] is not None else "folds" if arguments["folds"] else otherwise


def in_words(judged: str, options: Namespace) -> str:
    return f"on {options.folds} folds" if judged == "folds" else f"on the {judged} states"


def _points(options: Namespace) -> list[dict[str, Any]]:
    grid = dict(options.grid)
    if len(grid) < len(options.grid):
        raise ValueError("--grid names a parameter twice: list all its values in one")
    if taken := grid.keys() & {"size", "bits", "method"}:
        raise ValueError(f"--grid {min(taken)} would clash with a column of the results; sizes go in --sizes or --bits")
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def _run(inputs: Inputs, point: dict[str, Any], by: str, named: dict[Any, Any]) -> dict[str, Any]:
    """The rows and the notes of one job, which takes these sizes by name."""
    arguments, sizes = inputs.study(point), list(named.values())
    table: Any
    if inputs.options.command == "sweep":
        table = doq.sweep(**arguments, **{"sizes" if by == "size" else by: sizes})
        keys, points, judged = [{by: name} for name in named], list(table), judged_on(arguments, "training")
    else:
        others = inputs.others(arguments["problem"], inputs.options.other)
        table = doq.compare(**arguments, **{by: sizes[0]}, others=others)
        keys = [{by: next(iter(named)), "method": name} for name in table]
        points, judged = list(table.values()), judged_on(arguments, "held-out")
    rows: list[Row] = []
    for key, figures, (quantizer, report) in zip(keys, table.to_frame().to_dict("records"), points, strict=True):
        figures = {name: value for name, value in figures.items() if name != "bits" and not math.isnan(value)}
        bits = {"total_bits": bits_of(quantizer)}
        rows.append(
            {"keys": point | key, "figures": figures | bits, "report": {"judged_on": judged} | bits | report.to_dict()}
        )
    return {"rows": rows, "notes": getattr(table, "notes", [])}


def run(inputs: Inputs) -> tuple[Results, Journal]:
    options, points = inputs.options, _points(inputs.options)
    by, sizes = ("bits", options.bits) if options.bits else ("size", options.size or inputs.own(options.code))
    sizes = sizes if isinstance(sizes, list) else [sizes]
    named = dict(zip(names_of(sizes), sizes, strict=True))
    for point in points[::-1]:  # A mistake at the last point should not wait for the others.
        problem = inputs.study(point)["problem"]
    inputs.others(problem, getattr(options, "other", []))
    # Tables are swept together, since each is kept from losing more than the one before.
    batches = [named] if options.command == "sweep" and options.size else [dict([pair]) for pair in named.items()]
    jobs = list(itertools.product(points, batches))

    journal = Journal(options, inputs.files)
    if journal.done:
        say(f"resuming after {len(journal.done)} of {len(jobs)}, from {journal.path}; --restart would start afresh")
    try:
        with progress_bar("studying", len(jobs)) as bar:
            bar.update(len(journal.done))
            for point, batch in jobs[len(journal.done) :]:
                journal.add(_run(inputs, point, by, batch), is_last=len(journal.done) + 1 == len(jobs))
                bar.update()
                if bar.disable and len(jobs) > 1:  # A log gets lines in place of a bar.
                    say(f"{len(journal.done)} of {len(jobs)} done")
    except KeyboardInterrupt:
        if journal.done and journal.is_kept:
            say(f"stopped after {len(journal.done)} of {len(jobs)}; the same command resumes from there")
        raise

    rows = [row for job in journal.done for row in job["rows"]]
    notes = list(dict.fromkeys(note for job in journal.done for note in job["notes"]))
    has_loss = all("relative_loss" in row["figures"] for row in rows)
    if options.show == "relative_loss" and not has_loss:
        say("U(g) is 0 for every state, so the mean regret is shown in place of a relative loss")
    figure = (
        options.show if options.show not in (None, "relative_loss") else "relative_loss" if has_loss else "mean_regret"
    )
    subject = options.problem if options.grid else problem
    return Results(f"{subject}, {in_words(rows[0]['report']['judged_on'], options)}", rows, notes, figure, by), journal
