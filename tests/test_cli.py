import json
import subprocess
import sys

import numpy as np
import pytest
from conftest import EE, LARGE, SMALL, gains

import doqjax as doq
from doqjax.cli import main
from doqjax.progress import progress_bar


def in_new_process(*arguments):
    return subprocess.check_output([sys.executable, "-m", "doqjax", *map(str, arguments)], text=True)


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(line):
        assert main([*line.split(), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def test_help_imports_no_jax_and_importing_changes_no_setting():
    program = """
import sys, doqjax.cli
doqjax.cli.parser().format_help()
assert "jax" not in sys.modules
import os, jax, matplotlib, flax.linen, optax
before = dict(jax.config.values), dict(os.environ)
from doqjax import *
assert all(jax.config.values[name] == value for name, value in before[0].items()) and os.environ == before[1]
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_the_same_key_in_another_process(book, tmp_path):
    np.save(tmp_path / "train.npy", gains(LARGE))
    options = ["--states", tmp_path / "train.npy", "--size", 16, "--objective", "relative", "--out", tmp_path / "b.npz"]
    assert "relative loss" in in_new_process("design", "multiband_ee", *options)
    np.testing.assert_array_equal(doq.load(tmp_path / "b.npz").decisions, book.decisions)


def test_measured_channels_to_a_saved_codebook(run, data, tmp_path):
    train, test = data / "office_wifi_train.npz", data / "office_wifi_test.npz"
    report = run(
        f"design beamforming --states {train} --test {test} --size 16 --objective relative --out b.npz --plot b.png"
    )
    assert report["relative_loss"] <= 0.143 and (tmp_path / "b.png").stat().st_size > 0
    indices = json.loads(in_new_process("encode", "b.npz", "--states", test, "--json"))
    np.testing.assert_allclose(np.bincount(indices) / len(indices), report["shares"])
    assert indices == doq.load("b.npz").encode(doq.read_states(test)).tolist()


def test_drawn_states_parameters_and_sweeps(run):
    drawn = f"--samples {LARGE} --objective relative"
    report = run(f"design multiband-ee --size 4 -p noise=1e-3 -p max_power=.005 --out b.npz {drawn}")
    assert report["relative_loss"] == pytest.approx(0.100, rel=0.02) and report["judged_on"] == "test"
    assert run(f"evaluate b.npz --samples {LARGE} -p noise=2e-3")["mean_utility"] < 0.6 * report["mean_utility"]
    assert [row["size"] for row in run(f"sweep multiband_ee --sizes 1-2,4 --plot s.svg {drawn}")] == [1, 2, 4]


def test_an_own_problem_from_a_csv(run, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import doqjax as doq\n"
        "problem = doq.Problem(lambda x, g, a: -((x - a * g) ** 2).sum(), doq.spaces.Reals(1), params={'a': 1})"
    )
    (tmp_path / "g.csv").write_text("gain\n1\n1\n5\n5\n")
    assert run("design mine.py:problem --states g.csv --size 2 --out b.npz")["relative_loss"] is None
    run("encode b.npz --states g.csv --problem mine.py:problem --out i.csv")
    assert doq.load("b.npz").decode(np.loadtxt("i.csv", int)).ravel().tolist() == pytest.approx([1, 1, 5, 5], abs=1e-3)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("design nothing --size 2", "choose from"),
        ("design sum_rate --size 2 --states missing.npy", "missing.npy"),
        ("design sum_rate --size 2 -p nois=1", "no parameter nois"),
        ("design sum_rate --size 2 -p noise", "NAME=VALUE"),
        ("design sum_rate --size 2 --states g.npy --out g.npy", "would overwrite"),
        ("design sum_rate --size 2 --out nowhere/b.npz", "no folder"),
        ("design load_scheduling --size 2", "--states FILE"),
        ("design mimo_ee --size 2 --states g.npy", "(n, rx, tx)"),
        ("evaluate g.npy", "not a whole doqjax quantizer"),
    ],
)
def test_errors_take_one_line(run, capsys, line, message):
    np.save("g.npy", gains(SMALL))
    assert main(line.split()) == 1
    error = capsys.readouterr().err
    assert message in error and error.count("\n") == 1


def test_the_papers_figures(run, tmp_path):
    numbers = run("paper --quick --out figures")
    assert len(list((tmp_path / "figures").glob("fig[3-6].png"))) == 4
    assert json.loads((tmp_path / "figures/fig3.json").read_text()) == numbers["fig3"]
    np.testing.assert_allclose(numbers["fig3"]["shares"], [0.0025, 0.407, 0.407, 0.1835], atol=0.005)
    assert numbers["fig3"]["mean_utility"] == pytest.approx(0.02539, rel=0.02)
    assert numbers["fig4"]["sum-rate"]["size_for_1_percent"] == 3
    np.testing.assert_allclose(numbers["fig4"]["energy efficiency"]["relative_loss"][:2], [0.484, 0.222], rtol=0.02)
    for name, size, whole, single, clustered in [
        ("fig5", "15", 110_670, 76_380, 0.744),
        ("fig6", "7", 155_340, 138_190, 0.889),
    ]:
        curves = numbers[name]
        assert curves["nested sets, exact map"][size] == pytest.approx(whole, rel=0.005)
        assert curves["best subset"]["1"] == pytest.approx(single, rel=0.005)
        # k-means of a round distribution has no preferred rotation, and the utility it earns depends on that.
        assert curves["k-means on entries"][size] == pytest.approx(whole * clustered, rel=0.04)


def test_plots_draw_the_numbers_and_keep_text_as_text(book):
    from matplotlib.figure import Figure

    states = gains(SMALL)
    ax = Figure().add_subplot()
    assert doq.plot.regions(book, states, ax=ax) is ax
    left, right, bottom, top = ax.images[0].get_extent()
    assert ax.images[0].get_array()[0, -1] == book.encode([right, bottom])
    ax = doq.plot.regret(book, states, label=r"$\broken{$", ax=Figure().add_subplot())
    ax.figure.draw_without_rendering()
    assert ax.lines[0].get_xdata()[-2] == doq.evaluate(book, states).tail_regret
    np.testing.assert_array_equal(
        doq.plot.convergence(book, ax=Figure().add_subplot()).lines[0].get_ydata(), book.info.history
    )
    np.testing.assert_array_equal(
        doq.plot.codebook(book, ax=Figure().add_subplot()).collections[0].get_offsets(), book.decisions
    )
    report = doq.evaluate(doq.Quantizer(EE, [[1, 1]]), states, metrics={"<i>": lambda x, g: g[0]})
    assert "&lt;i&gt;" in report._repr_html_() and "16 decisions" in book._repr_html_()


def test_progress_shows_in_a_terminal_only(monkeypatch):
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    assert progress_bar("designing").disable
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with progress_bar("designing") as bar:
        assert not bar.disable and bar.delay > 0
