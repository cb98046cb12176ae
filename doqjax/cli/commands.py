"""What each command of the command line does."""

import json
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import doqjax as doq
from doqjax.analysis.sizes import names_of
from doqjax.analysis.splits import Sample, Study
from doqjax.cli import catalogue, studies
from doqjax.cli.inputs import TEST, Inputs
from doqjax.files import exporting
from doqjax.files.safety import replacing
from doqjax.quantizer import Quantizer

_PLOTS = (".png", ".pdf", ".svg")


def design(options: Namespace) -> None:
    inputs = _checked(options, out=(".npz", *exporting.SUFFIXES), plot=_PLOTS)
    arguments = inputs.study({})
    judged = studies.judged_on(arguments, "training")
    problem, states, *judging = (arguments.pop(name) for name in ("problem", "states", "test", "test_options", "folds"))
    study = Study(problem, states, arguments, *judging, hold_out=False)
    size = inputs.own(options.code) if options.code else study.for_each_sender(options.size)

    def build(sample: Sample) -> dict[int, Quantizer]:
        quantizer = study.design(sample, size, bits=options.bits)
        if options.out and sample is study.train:  # Before the report, which could yet be refused.
            (doq.save if options.out.lower().endswith(".npz") else doq.export)(quantizer, options.out)
        return {0: quantizer}

    quantizer, report = study.points(build)[0]
    asked = f"{names_of([options.bits or size])[0]} {'bits' if options.bits else 'decisions'}"
    title = f"{problem}, {asked}, {studies.in_words(judged, options)}"
    _show(options, f"{title}\n{report}", report.to_dict() | {"judged_on": judged})
    _draw(options, lambda ax: doq.plot.codebook(quantizer, ax=ax))


def sweep(options: Namespace) -> None:
    results, journal = studies.run(_checked(options, out=(".json", ".csv", ".tex"), plot=_PLOTS))
    _show(options, results.text(), results.records())
    for path in options.out:
        with replacing(path) as file:
            file.write(getattr(results, Path(path).suffix[1:].lower())().encode())
    _draw(options, results.draw)
    journal.discard()


compare = sweep


def evaluate(options: Namespace) -> None:
    inputs = _checked(options, plot=_PLOTS)
    quantizer, params = inputs.quantizer(), inputs.params()
    problem = quantizer.problem
    assert problem
    params = catalogue.with_noise(params, problem.params) if problem.definition.recipe else params
    states = inputs.states(problem, options.states, TEST)
    report = doq.evaluate(
        quantizer,
        states,
        problem=problem.replace(**params) if params else None,
        link=inputs.link(),
        **inputs.beside(states, options.states, TEST),
    )
    _show(options, str(report), report.to_dict())
    _draw(options, lambda ax: doq.plot.regret(report, ax=ax))


def encode(options: Namespace) -> None:
    inputs = _checked(options, out=(".npy", ".csv", ".txt"))
    quantizer = inputs.quantizer()
    # Without a SOURCE, the file holds whatever the encoder reads.
    is_seen = quantizer.observes and not (options.sender or options.observations)
    states = inputs.states(None if is_seen else quantizer.problem, options.states, TEST)
    views = inputs.beside(states, options.states, TEST)
    indices = np.asarray(quantizer.encode(views.get("senders", views.get("observations", states))))
    indices = indices.reshape(-1, *np.shape(quantizer.code.sizes))
    if options.out is None:
        _show(options, _lines(indices), indices.tolist())
        return
    with replacing(options.out) as file:
        if options.out.lower().endswith(".npy"):
            np.save(file, indices)
        else:
            file.write(f"{_lines(indices)}\n".encode())
    _show(options, f"wrote {len(indices):,} indices to {options.out}", {"states": len(indices), "out": options.out})


def paper(options: Namespace) -> None:
    numbers = doq.paper.reproduce(options.out, quick=options.quick)
    _show(options, f"wrote {', '.join(numbers)} as .png and .json to {options.out}", numbers)


def _lines(indices: np.ndarray) -> str:
    """A line for each state, with commas between the indices of its parts."""
    return "\n".join(",".join(map(str, row)) for row in indices.reshape(len(indices), -1).tolist())


def _show(options: Namespace, text: str, data: Any) -> None:
    print(json.dumps(data, default=float) if options.json else text)


def _draw(options: Namespace, draw: Callable[[Any], Any]) -> None:
    if options.plot:
        from matplotlib.figure import Figure

        figure = Figure((5.5, 4), layout="constrained")
        draw(ax := figure.add_subplot())
        figure.draw_without_rendering()
        if (legend := ax.get_legend()) and (box := legend.get_window_extent()).x0 >= ax.bbox.x1:
            figure.set_figwidth(figure.get_figwidth() + box.width / figure.dpi)  # The axes keep their width.
        with replacing(options.plot) as file:
            figure.savefig(file, format=Path(options.plot).suffix[1:], dpi=150)


def _checked(options: Namespace, **suffixes: tuple[str, ...]) -> Inputs:
    """The inputs. An output that cannot be written, or that is one of them, is refused before any work is done."""
    inputs = Inputs(options)
    for name, allowed in suffixes.items():
        given = getattr(options, name)
        for path in map(Path, [given] if isinstance(given, str) else given or []):
            if path.suffix.lower() not in allowed:
                raise ValueError(f"--{name} {path} must end in one of {', '.join(allowed)}")
            if not path.resolve().parent.is_dir():
                raise ValueError(f"--{name} {path}: there is no folder {path.parent}")
            if path.exists() and any(map(path.samefile, inputs.files)):
                raise ValueError(f"--{name} {path} is also an input, which it would overwrite")
    return inputs
