"""The command line's arguments. Nothing here imports JAX, so `--help` is immediate."""

import argparse
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from doqjax import __version__

_PROBLEM = """a built-in problem (multiband_ee, sum_rate, mimo_ee, beamforming, load_scheduling, squared_error), or
    your own as file.py:name, where name is a Problem or a function that returns one"""

_EXAMPLES = """examples:
  doqjax design multiband_ee --size 16 --objective relative --out book.npz
  doqjax design beamforming --states train.npz --test test.npz --size 16 --out beams.npz --plot beams.png
  doqjax design load_scheduling --states loads.csv -p energy=20 -p norm=20 --size 8 --out plans.csv
  doqjax sweep my_problem.py:problem --states gains.mat --sizes 1-8,16 --json
  doqjax encode beams.npz --states today.npy --out indices.csv"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see --help)\n")


def _sizes(text: str) -> list[int]:
    ranges = [[int(end) for end in part.split("-", 1)] for part in text.split(",")]
    if any(ends[0] > ends[-1] or ends[-1] > 2**20 for ends in ranges):
        raise ValueError(text)
    return [size for ends in ranges for size in range(ends[0], ends[-1] + 1)]


def _axes(text: str) -> list[int]:
    return [int(axis) for axis in text.split(",")]


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="doqjax",
        description="Decision-oriented quantization: the few decisions that lose the least utility.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    design, sweep, evaluate, encode, paper = (
        commands.add_parser(name, help=text, description=text)
        for name, text in [
            ("design", "design a quantizer and report its loss"),
            ("sweep", "report the loss for several sizes"),
            ("evaluate", "report a saved quantizer's loss"),
            ("encode", "give the index of each state"),
            ("paper", "draw the paper's Figs. 3 to 6 and write their numbers"),
        ]
    )
    for command in (design, sweep):
        command.add_argument("problem", metavar="PROBLEM", help=_PROBLEM)
        command.add_argument(
            "--test", metavar="FILE", help="states to report on (default: fresh draws, or else --states)"
        )
        command.add_argument(
            "--objective",
            choices=["mean", "relative", "squared"],
            default="mean",
            help="mean utility (default), relative loss or squared regret",
        )
    for command in (evaluate, encode):
        command.add_argument("quantizer", metavar="QUANTIZER", help="a file that design --out wrote")
        command.add_argument("--problem", metavar="FILE.py:NAME", help="your own problem, if it was designed for one")
    design.add_argument("--size", type=int, required=True, metavar="M", help="the number of decisions")
    design.add_argument(
        "--out",
        metavar="FILE",
        help="the quantizer as .npz, its decisions as .mat, .csv or .npy, or its encoder as .jax",
    )
    sweep.add_argument("--sizes", type=_sizes, required=True, metavar="LIST", help="such as 1-8,16,32")
    encode.add_argument("--out", metavar="FILE", help="the indices as .npy or .csv (default: print them)")
    paper.add_argument("--out", metavar="DIR", required=True, help="the folder to write to")
    paper.add_argument("--quick", action="store_true", help="fewer states and sizes")

    for command, shown in [(design, "the decisions"), (sweep, "loss against size"), (evaluate, "the regrets")]:
        command.add_argument(
            "-p",
            "--param",
            action="append",
            default=[],
            metavar="NAME=VALUE",
            help="a parameter or dimension of the problem, such as noise=0.5 or bands=4",
        )
        command.add_argument(
            "--samples",
            type=int,
            default=10**6,
            metavar="N",
            help="states to draw without --states (default: a million)",
        )
        command.add_argument("--seed", type=int, default=0, help="for the draws and the design (default: 0)")
        command.add_argument("--plot", metavar="FILE", help=f"draw {shown}, as .png, .pdf or .svg")
    for command in (design, sweep, evaluate, encode):
        files = command.add_argument_group("reading states")
        files.add_argument(
            "--states",
            metavar="FILE",
            required=command is encode,
            help=".npy, .npz, .mat, .h5, .nc, .csv, .csv.gz or .xlsx",
        )
        files.add_argument("--variable", metavar="NAME", help="which array, or which columns with commas between")
        files.add_argument(
            "--sample-axis", type=_axes, metavar="AXES", help="the axis of the samples, or several such as 0,1"
        )
        files.add_argument(
            "--fold", type=int, metavar="ROWS", help="join this many readings into one state, by their times"
        )
        files.add_argument("--header", action=argparse.BooleanOptionalAction, help="whether a table starts with names")
        files.add_argument("--decimal", choices=[".", ","], metavar="MARK", help="a table's decimal mark: . or ,")
        files.add_argument("--date-order", choices=["dmy", "mdy", "ymd"], help="how to read dates such as 01/02/03")
        files.add_argument("--sheet", metavar="NAME", help="which sheet of a workbook")
    for command in (design, sweep, evaluate, encode, paper):
        command.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser


def _one_line(message: object) -> str:
    return "doqjax: " + " ".join(str(message).split())


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        from doqjax import cache, commands

        cache.use_cache()
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(_one_line(message), file=sys.stderr)
            getattr(commands, options.command)(options)
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        plain = isinstance(error, ValueError | OSError)
        print(_one_line(error if plain else f"{type(error).__name__}: {error}"), file=sys.stderr)
        return 1
    return 0
