"""A progress bar for long calls."""

import sys

from tqdm import tqdm


def progress_bar(label: str, total: int | None = None) -> tqdm:
    """It appears after a few seconds, and only in a terminal or a notebook."""
    watched = "ipykernel" in sys.modules or sys.stderr.isatty()
    return tqdm(desc=label, total=total, delay=4, leave=False, disable=not watched)
