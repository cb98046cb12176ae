"""Runs each notebook. With DOQJAX_SMALL=1 they use few states."""

import subprocess
import sys
from importlib import metadata
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted(Path(__file__).parent.glob("*.ipynb"))
WHEEL = "doqjax-1.0-py3-none-any.whl"


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_runs_and_draws(path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, timeout=900, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)


@pytest.fixture
def install(monkeypatch, tmp_path):
    """Runs the first cell, which all notebooks share, beside some files and packages. Returns pip's arguments."""
    (cell,) = {nbformat.read(path, as_version=4).cells[1].source for path in NOTEBOOKS}

    def run(files, packages):
        asked, installed = [], metadata.distribution("pytest")

        def pip(command, **options):
            assert command[:5] == [sys.executable, "-m", "pip", "install", "--upgrade"]
            asked.extend(command[5:])
            return subprocess.CompletedProcess(command, 0)

        for name in files:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).touch()
        with monkeypatch.context() as patch:
            patch.chdir(tmp_path)
            patch.setattr(metadata, "distributions", lambda name: [installed] * (name in packages))
            patch.setattr(subprocess, "run", pip)
            exec(cell, {})
        return asked

    return run


def test_the_first_cell_leaves_an_installed_doqjax_alone(install):
    assert install([WHEEL], ["doqjax", "jax-cuda12-plugin"]) == []


@pytest.mark.parametrize(
    ("file", "source", "plugin", "extras"),
    [
        (WHEEL, WHEEL, "jax-cuda12-plugin", ["jax[cuda12]"]),
        (WHEEL, WHEEL, "libtpu", ["jax[tpu]"]),
        ("doqjax/doqjax/py.typed", "doqjax", "jax-cuda13-plugin", ["jax[cuda13]"]),
        ("doqjax/py.typed", ".", None, []),
    ],
)
def test_the_first_cell_installs_a_path_and_keeps_the_plugin(install, tmp_path, file, source, plugin, extras):
    assert install([file], ["jax", plugin]) == [(tmp_path / source).resolve(), "chex", "flax", "optax", *extras]


@pytest.mark.parametrize("files", [[], [WHEEL, "doqjax-1.1-py3-none-any.whl"]])
def test_the_first_cell_does_not_guess_its_source(install, files):
    with pytest.raises(ValueError, match="set SOURCE"):
        install(files, ["jax"])
