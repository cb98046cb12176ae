import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas
import pytest
from conftest import EE, LARGE, SMALL, gains

import doqjax as doq
from doqjax.cli import catalogue, main, parser
from doqjax.cli.catalogue import CATALOGUE
from doqjax.cli.results import Results
from doqjax.problems.registry import BUILT_IN
from doqjax.progress import progress_bar


def in_new_process(*arguments):
    return subprocess.check_output([sys.executable, "-m", "doqjax", *map(str, arguments)], text=True)


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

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
        ("sweep sum_rate --sizes 2 --out l.xls", ".json, .csv, .tex"),
        ("sweep sum_rate --sizes 2 --states g.npy --weights w.csv --out w.csv", "would overwrite"),
        ("sweep sum_rate --sizes 2 --states g.npy --weights w.csv", "w.csv has 3 rows, for 2000 states"),
        ("sweep sum_rate --sizes 2 --states g.npy --grid nois=1,2", "no parameter nois"),
        ("sweep sum_rate --sizes 2 --states g.npy --grid noise=1,-1", "noise must be finite and positive"),
        ("sweep sum_rate --sizes 2 --grid noise=1,2 -p noise=3", "a value of its own"),
        ("sweep sum_rate --sizes 2 --grid snr=1,2 -p noise=3", "only one of the two"),
        ("sweep sum_rate --sizes 2 --grid noise=1 --grid noise=2", "twice"),
        ("sweep sum_rate --sizes 2 --limit power=3", "such as sum=3"),
        ("sweep sum_rate --sizes 2 --link noisy", "a chance such as"),
        ("sweep sum_rate --sizes 2 --link 0 --link 0.1", "once for each --sender"),
        ("sweep sum_rate --sizes 2 --states g.npy --sender [2]", "no part of a state of shape (2,)"),
        ("sweep sum_rate --sizes 2 --states g.npy --test g.npy --observations g.npy", "--test-observations too"),
        ("sweep sum_rate --sizes 2 --states g.npy --test-weights w.csv", "--test, which is missing"),
    ],
)
def test_errors_take_one_line(run, capsys, line, message):
    np.save("g.npy", gains(SMALL))
    np.savetxt("w.csv", [1, 2, 3])
    assert main(line.split()) == 1
    error = capsys.readouterr().err
    assert message in error and error.count("\n") == 1


@pytest.mark.parametrize(
    "words", ["--sizes 8-1", "--sizes 2y2", "--sizes 2 --bits 2", "--sizes 2 --grid a=0,2,...,5", "--sizes 2 --grid a"]
)
def test_bad_usage_takes_one_line(capsys, words):
    with pytest.raises(SystemExit, match="2"):
        main(["sweep", "sum_rate", *words.split()])
    assert capsys.readouterr().err.count("\n") == 1


def test_a_grid_steps_exactly():
    words = ["sweep", "sum_rate", "--bits", "1-2,4x3", "--grid", "a=0.1,0.2,...,0.4", "--grid", "b=5,0,...,-5"]
    options = parser().parse_args(words)
    assert options.grid == [("a", [0.1, 0.2, 0.3, 0.4]), ("b", [5, 0, -5])] and options.bits == [1, 2, (4, 3)]


def test_every_built_in_problem_can_be_named():
    assert CATALOGUE.keys() == BUILT_IN.keys()
    assert all(catalogue.build(name, {}, None).definition.recipe[0] == name for name in CATALOGUE)


GRID = "sweep sum_rate --states g.npy --sizes 1,2 --grid snr=0,10,...,20 --out l.csv --out l.tex --out l.json"


def test_a_grid_gives_tables_and_a_figure(run, tmp_path):
    np.save("g.npy", states := gains(SMALL))
    rows = run(GRID + " --plot l.pdf")
    table = pandas.read_csv("l.csv")
    assert table[["snr", "size"]].values.tolist() == [[snr, size] for snr in (0, 10, 20) for size in (1, 2)]
    for snr, utility in table.loc[table["size"] == 1, ["snr", "mean_utility"]].values:
        assert utility == pytest.approx(np.log1p(states * 10 ** (snr / 10) / 2).sum(1).mean(), rel=1e-3)
    assert json.loads(Path("l.json").read_text()) == rows and Path("l.pdf").read_bytes().startswith(b"%PDF")
    cells = re.findall(r"& ([\d.]+) \$", Path("l.tex").read_text())
    np.testing.assert_allclose(np.array(cells, float), 100 * table["relative_loss"], rtol=0.02)
    assert not list(tmp_path.glob("*.progress"))


def test_an_interrupted_grid_resumes_unless_its_inputs_changed(run, capsys, monkeypatch):
    np.save("g.npy", gains(SMALL))
    whole, sweep, noises = run(GRID), doq.sweep, []

    def interrupted_once(problem, **arguments):
        noises.append(float(problem.params["noise"]))
        if len(noises) == 3:
            raise KeyboardInterrupt
        return sweep(problem, **arguments)

    monkeypatch.setattr(doq, "sweep", interrupted_once)
    assert main(GRID.split()) == 130 and "stopped after 2 of 3" in capsys.readouterr().err
    kept = Path("l.csv.progress").read_text()
    assert run(GRID) == whole and noises == pytest.approx([5, 0.5, 0.05, 0.05])

    def jobs_run(text, line=GRID):
        Path("l.csv.progress").write_text(text)
        before = len(noises)
        run(line)
        return len(noises) - before

    assert jobs_run(kept) == 1 and jobs_run(kept[:-9]) == jobs_run(kept, GRID + " --restart") == 3
    np.save("g.npy", gains(SMALL, seed=1))
    assert jobs_run(kept) == 3


def test_names_stay_text_in_tables():
    report = {"settled": False, "limits": []}
    figures = {"mean_regret": 1.5, "mean_regret_error": 0.25, "total_bits": 1}
    names = ["=SUM(A1)", r"[a_b] & \input{x} 5%"]
    rows = [{"keys": {"size": 2, "method": name}, "figures": figures, "report": report} for name in names]
    results = Results("a\nb", rows, [], "mean_regret", "size")
    assert "'=SUM(A1)" in results.csv() and results.tex().startswith("% a b\n")
    assert r"{[}a\_b] \& \textbackslash{}input\{x\} 5\% & $\geq$ 1.50 $\pm$ 0.25 \\" in results.tex()


def test_compare_on_folds_with_weights_from_the_same_file(run):
    states = gains(SMALL)
    np.savez("g.npz", g=states, w=states[:, 0])
    np.savetxt("even.csv", [[2.5, 2.5], [1, 1]], delimiter=",")
    rows = run(
        "compare sum_rate --states g.npz --variable g --weights w --size 2 --folds 2 --other even.csv --plot c.png"
    )
    assert [rows[0]["method"], rows[-1]["method"]] == ["doqjax", "even.csv"] and len(rows[0]["folds"]) == 2
    expected = np.average(np.log1p(2.5 * states).sum(1), weights=states[:, 0])
    assert rows[-1]["mean_utility"] == pytest.approx(expected, rel=1e-5) and rows[0]["mean_utility"] > expected


@pytest.mark.slow
def test_evaluate_keeps_the_designs_link_and_limit(run):
    np.save("g.npy", states := gains(SMALL))
    designed = run("design sum_rate --states g.npy --size 4 --link 0.05 --limit sum=3 --out b.npz")
    assert run("evaluate b.npz --states g.npy")["mean_utility"] == pytest.approx(designed["mean_utility"], rel=1e-6)
    perfect = np.log1p(np.asarray(doq.load("b.npz")(states)) * states).sum(1).mean()
    assert run("evaluate b.npz --states g.npy --link 0")["mean_utility"] == pytest.approx(perfect, rel=1e-5)
    assert perfect > 1.005 * designed["mean_utility"] and designed["constraint"] == pytest.approx(3, rel=0.01)


@pytest.mark.slow
def test_senders_and_observations(run):
    np.save("g.npy", states := gains(SMALL))
    views = "--states g.npy --sender [0] --sender [1]"
    report = run(f"design sum_rate --size 4x2 {views} --out t.npz --plot t.png")
    powers = np.asarray(doq.load("t.npz").decode(np.array(run(f"encode t.npz {views}"))))
    assert powers.sum(1).max() < 5.001
    assert np.log1p(powers * states).sum(1).mean() == pytest.approx(report["mean_utility"], rel=1e-5)
    assert run(f"evaluate t.npz {views}")["mean_utility"] == pytest.approx(report["mean_utility"], rel=1e-6)

    Path("mine.py").write_text("def first(key, states):\n    return states[:, 0]")
    seeing = run("design sum_rate --size 4 --states g.npy --test g.npy --observations mine.py:first --out o.npz")
    np.save("seen.npy", states[:, 0])
    indices = run("encode o.npz --states seen.npy")
    np.testing.assert_allclose(np.bincount(indices, minlength=4) / SMALL, seeing["shares"])


@pytest.mark.slow
def test_bits(run):
    np.save("g.npy", states := gains(SMALL))
    report = run("design sum_rate --states g.npy --bits 3 --out b.npz --plot b.png")
    run("encode b.npz --states g.npy --out i.csv")
    powers = np.asarray(doq.load("b.npz").decode(np.loadtxt("i.csv", int, delimiter=",", ndmin=2)))
    assert np.log1p(powers * states).sum(1).mean() == pytest.approx(report["mean_utility"], rel=1e-5)
    rows = run("sweep sum_rate --states g.npy --bits 2,3 --plot s.png")
    assert [row["bits"] for row in rows] == [2, 3] and rows[1]["mean_utility"] == report["mean_utility"]


@pytest.mark.slow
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
