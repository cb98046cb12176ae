"""Runs the docstrings' examples that use the public names, from those that the reference starts with."""

import doctest
import re
from pathlib import Path

import matplotlib
import pytest

import doqjax as doq

START = re.search(r"```python\n(.*?)```", (Path(__file__).parent.parent / "docs/api.md").read_text(), re.DOTALL)[1]
MODULES = [name for name in doq._MODULES if hasattr(getattr(doq, name), "__all__")]
PUBLIC = {name: getattr(doq, name) for name in doq._HOMES}
PUBLIC |= {
    f"{home}.{name}": getattr(getattr(doq, home), name) for home in MODULES for name in getattr(doq, home).__all__
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [name for name, thing in PUBLIC.items() if re.search(rf">>>.*doq\.{name}\(", thing.__doc__)]
)
def test_examples_give_what_they_show(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")
    exec(START, names := {})
    examples = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, names, name, None, 0)
    assert not doctest.DocTestRunner().run(examples).failed
