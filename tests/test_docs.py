"""Runs every Python example in the README and the manual, a page at a time."""

import re
from pathlib import Path

import matplotlib
import pytest

import doqjax as doq

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {page: re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL) for page in PAGES}
SLOW = ("codes", "recipes", "links", "senders")


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, marks=[pytest.mark.slow] * (page.stem in SLOW)) for page in PAGES if EXAMPLES[page]],
    ids=lambda page: page.name,
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")
    names = {"__name__": "example"}
    for example in EXAMPLES[page]:
        exec(compile(example, page.name, "exec"), names)


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_the_reference_names_everything_public():
    reference = (ROOT / "docs/api.md").read_text()
    inner = [name for module in doq._MODULES for name in getattr(doq, module).__all__]
    assert [name for name in [*doq.__all__, *inner] if not re.search(rf"\b{name}\b", reference)] == []
