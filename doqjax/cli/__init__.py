"""The command line. JAX is imported only after the arguments are read, so `--help` is immediate."""

import gc
import sys
import warnings
from collections.abc import Sequence

from doqjax.cli.arguments import parser


def say(message: object) -> None:
    """One line on standard error."""
    print("doqjax: " + " ".join(str(message).split()), file=sys.stderr)


def main(arguments: Sequence[str] | None = None) -> int:
    options = parser().parse_args(arguments)
    try:
        from doqjax import cache
        from doqjax.cli import commands

        cache.use_cache()
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say(message)
            getattr(commands, options.command)(options)
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        say(error if isinstance(error, ValueError | OSError) else f"{type(error).__name__}: {error}")
        return 1
    return 0


def run() -> int:
    """`main` in a process of its own. By default, Python would spend a tenth of a short command seeking garbage."""
    gc.set_threshold(100_000)
    status = main()
    gc.freeze()  # Python would search all of JAX's objects once more as it exits.
    return status
