"""The learned map against the exact one and scikit-learn, and designs without a known utility."""

import warnings

import numpy as np
from sklearn.neural_network import MLPClassifier

import doqjax as doq
from benchmarks import cases
from benchmarks.harness import cold_and_warm, header, in_new_process, peak_megabytes, row, timed
from benchmarks.reference import utilities as reference


def antennas(rx, tx, power=10):
    case = cases.mimo(rx, tx, power)
    return case, doq.Quantizer(case.problem, doq.problems.equal_gain(tx, power))


def designed(case, size):
    return case, case.design(case.states(10**6), size)


def loss(case, quantizer, encode):
    """In percent of the exact map's mean utility."""
    test, decisions = case.states(200_000, 1), np.asarray(quantizer.decisions, float)
    earned = [case.numpy_utility(decisions[np.asarray(e(test))], test).mean() for e in (encode, quantizer.encode)]
    return 100 * (1 - earned[0] / earned[1])


def papers_network():
    case, quantizer = antennas(2, 3)
    states, options = (
        case.states(70_000),
        {"module": doq.networks.Logistic(7), "trainer": doq.networks.LevenbergMarquardt()},
    )
    learned, seconds = timed(lambda: doq.learn(quantizer, states, labels=quantizer.encode(states), **options))
    return loss(case, quantizer, learned.encode), seconds, peak_megabytes()


def scikit_learn(case, quantizer):
    def parts(h):
        return h.reshape(len(h), -1).view(np.float32)

    states = case.states(70_000)
    network, labels = (MLPClassifier((20, 20, 20), "logistic", random_state=0), np.asarray(quantizer.encode(states)))
    with warnings.catch_warnings(action="ignore"):
        seconds = timed(lambda: network.fit(parts(states), labels))[1]
    return loss(case, quantizer, lambda h: network.predict(parts(h))), seconds


def unknown_utilities():
    header("Two-band sum-rate, 4 decisions", "True relative loss (%)", "Cold (s)", "Warm (s)")
    case, random = cases.rate(2), np.random.default_rng(0)
    states, tried = case.states(100_000), 5 * random.dirichlet([1, 1, 1], 100_000)[:, :2]
    observed = reference.sum_rate(tried, states) * random.normal(1, 0.01, len(states))
    problems = {
        "known utility": lambda: case.problem,
        "100,000 logs with 1% noise": lambda: doq.fit_utility(tried, states, observed, case.problem.space),
        "black box": lambda: doq.Problem(reference.sum_rate, case.problem.space, black_box=True),
    }
    for name, build in problems.items():
        found, cold, warm = cold_and_warm(lambda b=build: doq.design(b(), states, 4, objective="relative"), 1)
        row(name, 100 * case.loss(doq.Quantizer(case.problem, found.decisions), case.states(10**6, 1)), cold, warm)


def main():
    header(
        "Problem", "M", "Loss (%)", "From labels alone (%)", "Cold (s)", "Warm (s)", "scikit-learn: loss (%), time (s)"
    )
    for name, (case, quantizer) in {
        "Fig. 5": antennas(1, 4, 12),
        "Fig. 6": antennas(2, 3),
        "MIMO 3 × 3": antennas(3, 3),
        "MIMO 4 × 4": antennas(4, 4),
        "efficiency, 2 bands": designed(cases.efficiency(2), 16),
        "efficiency, 8 bands": designed(cases.efficiency(8), 32),
        "sum-rate, 8 bands": designed(cases.rate(8), 16),
    }.items():
        states = case.states(70_000)
        learned, cold, warm = cold_and_warm(lambda q=quantizer, g=states: doq.learn(q, g), 1)
        bare = doq.learn(quantizer.decisions, states, labels=quantizer.encode(states))
        peer = "{:.3g}, {:.3g}".format(*scikit_learn(case, quantizer)) if name.startswith("Fig") else ""
        row(name, len(quantizer), *(loss(case, quantizer, q.encode) for q in (learned, bare)), cold, warm, peer)
    print(
        "\nThe paper's network and trainer on Fig. 6: {:.2g}% in {:.0f} s and {:.0f} MB.".format(
            *in_new_process(papers_network)
        )
    )
    unknown_utilities()
