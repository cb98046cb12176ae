"""The command line's arguments. Nothing here imports JAX."""

import json
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction, RawDescriptionHelpFormatter
from collections.abc import Sequence
from decimal import Decimal
from typing import Any, NoReturn

from doqjax import __version__

MOST_VALUES = 2**14
"""The most that a range may stand for."""

VIEWS = {
    "observations": "what the sender sees in place of the states",
    "sender": "what one of several senders sees; give it once for each",
    "weights": "how much each state counts",
    "optima": "each state's best decision, from your own solver",
}

_PROBLEM = """a built-in problem (multiband_ee, sum_rate, mimo_ee, beamforming, precoding, wideband, multiuser,
    interference, battery, load_scheduling, squared_error), or your own as file.py:name, where name is a Problem or a
    function that returns one"""

_SOURCES = """A SOURCE is a part of each state, such as [0] or [:,2:4]; the NAME of an array or of columns in the
    states' own file; another FILE or FILE:NAME; or file.py:function, which is called as function(key, states)."""

_EXAMPLES = """examples:
  doqjax design multiband_ee --size 16 --objective relative --out book.npz
  doqjax design beamforming --states train.npz --test test.npz --bits 12 --out beams.npz
  doqjax sweep sum_rate --sizes 1-6 --grid snr=-10,-5,...,35 --out loss.tex --plot loss.pdf
  doqjax sweep battery --states days.csv --sizes 1,2,4,8 --folds 5 --out loss.csv
  doqjax compare sum_rate --size 8 --link 0.01 --limit sum=3
  doqjax compare interference --size 4 --sender "[0]" --sender "[1]"
  doqjax encode beams.npz --states today.npy --out indices.csv"""


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see --help)\n")


def _size(text: str) -> Any:
    """A whole number, or with x between them, one for each sender."""
    if not all(part.isdecimal() for part in text.split("x")):
        raise ArgumentTypeError(f"expected a whole number, or one for each sender such as 8x4; got {text!r}")
    return tuple(map(int, text.split("x"))) if "x" in text else int(text)


def _sizes(text: str) -> list[Any]:
    sizes: list[Any] = []
    for part in text.split(","):
        first, dash, last = part.partition("-")
        if dash and not (first.isdecimal() and last.isdecimal() and 0 <= int(last) - int(first) < MOST_VALUES):
            raise ArgumentTypeError(f"expected a rising range of at most {MOST_VALUES} sizes such as 1-8, got {part!r}")
        sizes += range(int(first), int(last) + 1) if dash else [_size(part)]
    return sizes


def _axes(text: str) -> list[int]:
    return [int(axis) for axis in text.split(",")]


def value_of(text: str) -> Any:
    """A number, a [list], true or false."""
    return json.loads(text.lower()) if text.lstrip("-").isdigit() or text[:1] in "[tTfF" else float(text)


def _grid(text: str) -> tuple[str, list[Any]]:
    name, _, listed = text.partition("=")
    words = listed.replace(" ", "").split(",")
    try:
        if len(words) == 4 and words[2] == "...":
            first, second, last = (Decimal(words[at]) for at in (0, 1, 3))  # Steps of 0.1 stay exact.
            steps = (last - first) / (second - first)
            if steps != int(steps) or not 1 <= steps < MOST_VALUES:
                raise ArgumentTypeError(f"equal steps from {first} through {second} do not lead to {last}")
            words = [str(first + step * (second - first)) for step in range(int(steps) + 1)]
        return name.replace("-", "_"), list(dict.fromkeys(map(value_of, words)))
    except (ValueError, TypeError, ArithmeticError):
        raise ArgumentTypeError(f"expected NAME=1,2,4 or NAME=0,5,...,30, got {text!r}") from None


def _add_design(command: ArgumentParser, several: bool) -> None:
    command.add_argument("problem", metavar="PROBLEM", help=_PROBLEM)
    group = command.add_argument_group("the design")
    size = group.add_mutually_exclusive_group(required=True)
    kind: dict[str, Any] = {"type": _sizes, "metavar": "LIST"} if several else {"type": _size, "metavar": "N"}
    listed = ", such as 1-8,16,32" if several else ""
    names = ["--sizes", "--size"] if several else ["--size"]
    size.add_argument(*names, dest="size", help=f"the number of decisions{listed}; 8x4 for unequal senders", **kind)
    size.add_argument("--bits", help=f"the bits of a code in parts, for each sender{listed}", **kind)
    size.add_argument("--code", metavar="FILE.py:NAME", help="one of doqjax.codes" + ", or a list of them" * several)
    group.add_argument(
        "--objective",
        choices=["mean", "relative", "squared"],
        default="mean",
        help="mean utility (default), relative loss or squared regret",
    )
    group.add_argument("--max-entropy", type=float, metavar="BITS", help="a limit on the entropy of the index")
    costs = "sum (of a decision's entries), energy (their squared norm) or file.py:function of (x, g)"
    repeated: dict[str, Any] = {"action": "append", "default": [], "metavar": "COST=MOST"}
    group.add_argument("--limit", help=f"a limit on the mean of {costs}", **repeated)
    group.add_argument("--index-limit", help="the same, over the states that send each index", **repeated)
    judged = command.add_argument_group("judging").add_mutually_exclusive_group()
    judged.add_argument("--test", metavar="FILE", help="states to report on (default without --states: fresh draws)")
    judged.add_argument("--folds", type=int, metavar="K", help="judge each of K consecutive blocks by the others")


def _add_study(command: ArgumentParser) -> None:
    group = command.add_argument_group("a study")
    group.add_argument(
        "--grid",
        type=_grid,
        action="append",
        default=[],
        metavar="NAME=LIST",
        help="repeat for each value of a parameter, snr, link or max_entropy: 1,2,4 or 0,5,...,30; may be repeated",
    )
    group.add_argument(
        "--out", action="append", default=[], metavar="FILE", help="the results as .json, .csv or .tex; may be repeated"
    )
    group.add_argument(
        "--show",
        choices=["relative_loss", "mean_regret", "mean_utility"],
        help="the figure in the table and the plot (default: the relative loss, where it has a meaning)",
    )
    group.add_argument("--restart", action="store_true", help="do not resume an interrupted run of this command")


def _add_scoring(command: ArgumentParser, drawn: str, link: str) -> None:
    command.add_argument(
        "-p",
        "--param",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a parameter or dimension of the problem, such as noise=0.5 or bands=4, or snr=10 in dB",
    )
    command.add_argument(
        "--link",
        action="append",
        metavar="P",
        help=f"the chance that a bit is flipped, or a FILE with a matrix; once, or once for each sender ({link})",
    )
    command.add_argument(
        "--samples", type=int, metavar="N", help="states to draw without --states (default: up to a million)"
    )
    command.add_argument("--plot", metavar="FILE", help=f"draw {drawn}, as .png, .pdf or .svg")


def _add_states(command: ArgumentParser, views: Sequence[str], *, tested: bool, required: bool) -> None:
    command.add_argument("--seed", type=int, default=0, help="for the draws and the design (default: 0)")
    files = command.add_argument_group("reading states")
    files.add_argument(
        "--states", metavar="FILE", required=required, help=".npy, .npz, .mat, .h5, .nc, .csv, .csv.gz or .xlsx"
    )
    files.add_argument("--variable", metavar="NAME", help="which array, or which columns with commas between")
    files.add_argument(
        "--sample-axis", type=_axes, metavar="AXES", help="the axis of the samples, or several such as 0,1"
    )
    files.add_argument(
        "--fold", type=int, metavar="ROWS", help="join this many readings into one state, by their times"
    )
    files.add_argument("--header", action=BooleanOptionalAction, help="whether a table starts with names")
    files.add_argument("--decimal", choices=[".", ","], metavar="MARK", help="a table's decimal mark: . or ,")
    files.add_argument("--date-order", choices=["dmy", "mdy", "ymd"], help="how to read dates such as 01/02/03")
    files.add_argument("--sheet", metavar="NAME", help="which sheet of a workbook")
    beside = command.add_argument_group("row by row with the states", _SOURCES)
    for name in views:
        kind: dict[str, Any] = {"action": "append" if name == "sender" else "store", "metavar": "SOURCE"}
        beside.add_argument(f"--{name}", help=VIEWS[name], **kind)
        if tested:
            beside.add_argument(f"--test-{name}", help=f"the same for the test states, if --{name} is a FILE", **kind)


def parser() -> ArgumentParser:
    top = _Parser(
        prog="doqjax",
        description="Decision-oriented quantization: the few decisions that lose the least utility.",
        epilog=_EXAMPLES,
        formatter_class=RawDescriptionHelpFormatter,
    )
    top.add_argument("--version", action="version", version=__version__)
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")
    design, sweep, compare, evaluate, encode, paper = (
        commands.add_parser(name, help=text, description=text)
        for name, text in [
            ("design", "design a quantizer and report its loss"),
            ("sweep", "report the loss for several sizes, and over a grid of parameters"),
            ("compare", "set the design beside the baselines, on unseen states"),
            ("evaluate", "report a saved quantizer's loss"),
            ("encode", "give the index of each state"),
            ("paper", "draw the paper's Figs. 3 to 6 and write their numbers"),
        ]
    )
    for command in (design, sweep, compare):
        _add_design(command, several=command is not design)
        _add_scoring(command, "the decisions" if command is design else "the results", "default: 0")
        if command is not design:
            _add_study(command)
        _add_states(command, list(VIEWS), tested=True, required=False)
    for command in (evaluate, encode):
        command.add_argument("quantizer", metavar="QUANTIZER", help="a file that design --out wrote")
        command.add_argument("--problem", metavar="FILE.py:NAME", help="your own problem, if it was designed for one")
        command.add_argument("--code", metavar="FILE.py:NAME", help="your own codes.Rule, if it was designed with one")
        command.add_argument("--cost", action="append", metavar="FILE.py:NAME", help="each cost that reads the state")
    _add_scoring(evaluate, "the regrets", "default: the link that it was designed for; 0 is a perfect one")
    _add_states(evaluate, list(VIEWS), tested=False, required=False)
    _add_states(encode, ["observations", "sender"], tested=False, required=True)

    design.add_argument(
        "--out", metavar="FILE", help="the quantizer as .npz, or an export of it as .c, .mat, .csv, .npy or .jax"
    )
    compare.add_argument(
        "--other",
        action="append",
        default=[],
        metavar="FILE",
        help="a further row: a saved quantizer, a file of decisions, or file.py:name; may be repeated",
    )
    encode.add_argument("--out", metavar="FILE", help="the indices as .npy or .csv (default: print them)")
    paper.add_argument("--out", metavar="DIR", required=True, help="the folder to write to")
    paper.add_argument("--quick", action="store_true", help="fewer states and sizes")
    for command in (design, sweep, compare, evaluate, encode, paper):
        command.add_argument("--json", action="store_true", help="print the result as JSON")
    return top
