"""The plots show the right numbers, under the right names, with nothing on top of the data."""

from ast import literal_eval
from types import SimpleNamespace

import numpy as np
import pytest
from conftest import RATE, SMALL, SQUARED, channels, gains, normals
from matplotlib.figure import Figure

import doqjax as doq
from doqjax import plot, standards
from doqjax.analysis.sizes import Point, Sweep
from doqjax.trees import replace

POWERS = doq.Quantizer(RATE, [[5, 0], [0, 5], [2.5, 2.5]])
LEVELS = doq.Quantizer(SQUARED, [[-1], [0], [0.01], [0.02], [1]])
SINES = np.arange(-16, 16) / 16
BEAMS = doq.Quantizer(doq.problems.beamforming(tx=16), np.exp(-1j * np.pi * np.outer(SINES, np.arange(16))) / 4)
PROFILES = doq.Quantizer(None, normals(12, 3))


def sheet():
    return Figure((5.5, 4), layout="constrained")


def blank():
    return sheet().add_subplot()


def named(quantizer, **labels):
    problem = doq.Problem(RATE.utility, RATE.space, labels=labels)
    return replace(quantizer, problem=problem)


def words(texts):
    return [text.get_text() for text in texts]


def legend_is_beside(ax):
    ax.figure.draw_without_rendering()
    box = ax.get_legend().get_window_extent()
    return ax.bbox.x1 <= box.x0 and box.x1 <= ax.figure.bbox.x1


def test_beam_patterns_are_in_decibels_and_few():
    ax = plot.codebook(BEAMS, ax=blank())
    *beams, best = ax.lines
    peaks = [np.sin(np.radians(line.get_xdata()[line.get_ydata().argmax()])) for line in beams]
    np.testing.assert_allclose(peaks, [SINES[int(line.get_label()[1:])] for line in beams], atol=0.01)
    np.testing.assert_allclose([line.get_ydata().max() for line in beams], 10 * np.log10(16), atol=0.05)
    assert len({line.get_marker() for line in beams}) == len(beams) == 6 and np.diff(peaks).min() > 0.3
    assert best.get_ydata().min() == pytest.approx(10 * np.log10(16) - 0.91, abs=0.05)  # Midway between two beams.
    assert ax.get_legend().get_title().get_text() == "6 of 32" and legend_is_beside(ax)


def test_chosen_decisions_are_drawn():
    ax = plot.codebook(PROFILES, indices=[7, 2], ax=blank())
    np.testing.assert_array_equal([line.get_ydata() for line in ax.lines], np.asarray(PROFILES.decisions)[[7, 2]])
    parts = doq.Quantizer(None, {"power": np.array([1.0, 3.0]), "beam": channels(2, 4)})
    ax = plot.codebook(parts, part="power", ax=blank())
    assert ax.collections[0].get_offsets().tolist() == [[0, 1], [1, 3]] and ax.get_ylabel() == "power"


def test_cells_carry_their_decisions():
    ax = plot.regions(POWERS, [[0.01, 0.01], [1, 1]], ax=blank())
    found = {text.get_text(): int(POWERS.encode(np.array([text.get_position()]))[0]) for text in ax.texts}
    assert found == {"(5, 0)": 0, "(0, 5)": 1, "(2.5, 2.5)": 2} and ax.get_legend() is None


def test_a_cell_too_small_for_its_decision_is_in_the_legend():
    ax = plot.regions(LEVELS, [[-2], [2]], ax=blank())
    assert words(ax.get_legend().get_texts()) == ["#2: 0.01"] and legend_is_beside(ax)
    assert {"−1", "0", "0.02", "1"} <= set(words(ax.texts)) and "#2" not in words(ax.texts)


def test_axes_take_the_problems_names_as_text():
    quantizer = named(POWERS, state="gain (dB)", decision=(r"$\broken{$", "second"))
    ax = plot.regions(quantizer, gains(SMALL), ax=blank())
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("gain 1 (dB)", "gain 2 (dB)")
    ax = plot.codebook(quantizer, ax=blank())
    assert (ax.get_xlabel(), ax.get_ylabel()) == (r"\$\broken{\$", "second")
    figure = plot.spread(quantizer, gains(SMALL), figure=sheet())
    figure.draw_without_rendering()
    assert figure.axes[0].get_ylabel() == "gain (dB)" and words(figure.axes[1].get_xticklabels())[1] == "second"


def test_curves_differ_and_their_legend_covers_none():
    def history(values):
        return SimpleNamespace(info=SimpleNamespace(history=values, exact=True))

    ax = plot.convergence(history([3, 2, 1]), label="_first", ax=blank())
    plot.convergence(history([2, 1.5, 1]), label=r"$\broken{$", ax=ax)
    assert len(ax.get_legend().get_texts()) == 2 and not legend_is_beside(ax)
    plot.convergence(history([1, 3] * 30), ax=ax)  # This one leaves no room.
    assert legend_is_beside(ax) and len({line.get_marker() for line in ax.lines}) == 3


def test_spread_shows_each_cells_quantiles_busiest_first():
    states = gains(SMALL)
    cells = np.asarray(POWERS.encode(states))
    panels = plot.spread(POWERS, states, figure=sheet()).axes
    for index, above, below in zip(np.argsort(-np.bincount(cells)), panels[::2], panels[1::2], strict=True):
        served = states[cells == index]
        assert above.get_title() == f"#{index}: {100 * len(served) / SMALL:.3g}% of states"
        np.testing.assert_allclose(above.lines[0].get_ydata()[::2], np.median(served, 0))
        band = above.collections[1].get_paths()[0].vertices[:, 1]
        np.testing.assert_allclose(np.unique(band), np.unique(np.quantile(served, [0.05, 0.95], axis=0)))
        np.testing.assert_array_equal(below.lines[0].get_ydata()[::2], POWERS.decisions[index])


def test_spread_points_channels_the_way_of_their_beam():
    sines = np.random.default_rng(0).uniform(0, 0.9, SMALL)
    states = channels(SMALL, 1) * np.exp(1j * np.pi * np.outer(sines, np.arange(16)))
    figure = plot.spread(BEAMS, states, indices=[24, 3], figure=sheet())
    figure.draw_without_rendering()
    for line in (figure.axes[0].lines[0], figure.axes[1].lines[0]):
        assert line.get_xdata()[line.get_ydata().argmax()] == pytest.approx(30, abs=1)
    assert figure.axes[2].get_title() == "#3: 0% of states" and not figure.axes[2].lines


def test_spread_takes_pytrees_and_observations():
    seen = gains(SMALL)
    states = {"a": normals(SMALL, 3), "b": seen[:, 0]}
    median = plot.spread(POWERS, states, observations=seen, indices=[1], figure=sheet()).axes[0].lines[0]
    expected = np.median(np.column_stack(list(states.values()))[np.asarray(POWERS.encode(seen)) == 1], 0)
    np.testing.assert_allclose(median.get_ydata()[::2], expected)


def test_beams_for_each_subband_are_drawn_over_their_ports():
    steering = np.exp(1j * np.pi * 0.5 * np.arange(16)) / 4
    beams = doq.Quantizer(doq.problems.wideband(subbands=2, ports=16), [[steering] * 2])
    figure = plot.spread(beams, channels(50, 2, 1) * steering, figure=sheet())
    for line in [plot.codebook(beams, ax=blank()).lines[0], *(ax.lines[0] for ax in figure.axes)]:
        assert line.get_xdata()[line.get_ydata().argmax()] == pytest.approx(-30, abs=1)


@pytest.mark.slow
def test_two_senders_cells_are_rectangles_with_their_decisions():
    states = gains(SMALL)
    team = doq.design(RATE, states, (3, 2), senders=list(states.T))
    ax = plot.regions(team, [[0, 4], [0, 3]], ax=blank())
    cells = ax.images[0].get_array()
    np.testing.assert_array_equal(cells // 2, [team.senders[0].encode(np.linspace(0, 4, 400))] * 400)
    np.testing.assert_array_equal(cells.T % 2, [team.senders[1].encode(np.linspace(0, 3, 400))] * 400)
    written = [text for text in ax.texts if text.get_text().startswith("(")]
    assert written and ax.get_xlabel() == "what sender 0 sees"
    for text in written:
        np.testing.assert_allclose(literal_eval(text.get_text()), team(list(text.get_position())), atol=0.01)
    assert plot.spread(team, states, senders=list(states.T), indices=[[2, 1]]).axes[0].get_title().startswith("#2,1: ")
    with pytest.raises(ValueError, match="list of their views"):
        plot.regions(team, states)


def test_a_code_too_large_to_list():
    code, states = standards.givens(tx=4), channels(50, 4)
    assert plot.codebook(code, ax=blank()).get_legend().get_title().get_text() == "6 of 262,144"
    lines = plot.codebook(code, indices=code.encode(states)[:3], ax=blank()).lines
    broadside = [line.get_ydata()[line.get_xdata() == 0][0] for line in lines]
    np.testing.assert_allclose(broadside, 20 * np.log10(abs(code(states)[:3].sum(1))), atol=1e-3)
    results = Sweep([Point(code, doq.evaluate(code, states))], [18], "bits")
    assert plot.loss(results, ax=blank()).lines[0].get_xdata() == [18]
    assert len(plot.spread(code, states, figure=sheet()).axes) == 16
    with pytest.raises(ValueError, match="rows below"):
        plot.codebook(code, indices=[0, 1])


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: plot.codebook(POWERS, indices=[3]), "from 0 to 2"),
        (lambda: plot.codebook(POWERS, part="beam"), "no parts"),
        (lambda: plot.codebook(doq.Quantizer(None, {"a": np.ones(2)})), r"parts \['a'\] with part="),
        (lambda: plot.codebook(named(PROFILES, decision=("a", "b"))), "2 entries of the decision, which has 3"),
        (lambda: plot.regions(POWERS, gains(5, 3)), "one or two real numbers"),
        (lambda: plot.regions(POWERS, gains(1)), "finite range"),
        (lambda: plot.regret(POWERS), "quantizer and states"),
        (lambda: plot.spread(POWERS, gains(5), observations=gains(SMALL)), "each with one index"),
    ],
)
def test_bad_input(draw, message):
    with pytest.raises(ValueError, match=message):
        draw()
