"""Squared error on a million states against scikit-learn, faiss and ott-jax, each on all the states."""

import jax
import numpy as np

import doqjax as doq
from benchmarks.harness import cold_and_warm, header, in_new_process, peak_megabytes, row


def draw(kind, dim, size, seed):
    """A Gaussian, or a mixture of as many overlapping Gaussians as there are centres."""
    random = np.random.default_rng(seed)
    states = random.standard_normal((10**6, dim), np.float32)
    if kind == "mixture":
        states += (
            np.random.default_rng(9).normal(0, 3, (size, dim)).astype(np.float32)[random.integers(size, size=10**6)]
        )
    return states


def contend(contender, kind, dim, size):
    states = draw(kind, dim, size, 0)
    if contender == "scikit-learn":
        from sklearn.cluster import KMeans

        run, repeats = lambda: KMeans(size, random_state=0).fit(states).cluster_centers_, 0
    elif contender == "faiss":
        import faiss

        model = faiss.Kmeans(dim, size, max_points_per_centroid=len(states))
        run, repeats = lambda: (model.train(states), model.centroids)[1], 0
    elif contender == "ott-jax":
        from ott.tools.k_means import k_means

        fit = jax.jit(lambda states: k_means(states, size).centroids)
        run, repeats = lambda: fit(states), 0
    else:
        run, repeats = (
            lambda: doq.design(doq.problems.squared_error(dim), states, size).decisions,
            2 if dim < 64 else 1,
        )
    centres, cold, warm = cold_and_warm(run, repeats)
    return np.asarray(centres), cold, warm, peak_megabytes()


def compare(runs, peers):
    header("States", "Dim", "M", "Error", "Cold (s)", "Warm (s)", "MB", *(f"{p}: error, time, memory" for p in peers))
    for kind, dim, size in runs:
        test, results = draw(kind, dim, size, 1), []
        for contender in ["doqjax", *peers]:
            centres, *costs = in_new_process(contend, contender, kind, dim, size)
            error = doq.evaluate(doq.Quantizer(doq.problems.squared_error(dim), centres), test).mean_regret
            results.append(np.array([error, *costs]))
        ratios = ["{0:.4f}, {2:.3g}, {3:.3g}".format(*result / results[0]) for result in results[1:]]
        row(kind, dim, size, *results[0][:3], int(results[0][3]), *ratios)


def main():
    runs = [("Gaussian", 2, 16), ("mixture", 4, 64), ("Gaussian", 8, 64), ("Gaussian", 16, 16), ("mixture", 16, 64)]
    compare([*runs, ("mixture", 64, 256)], ["scikit-learn", "faiss"])
