"""Squared error on a million states against scikit-learn, faiss and ott-jax, each on all the states."""

import jax
import numpy as np

import doqjax as doq
from benchmarks.harness import header, in_new_process, on_five_keys, peak_megabytes, row, timed


def draw(kind, dim, size, seed):
    """A Gaussian, or a mixture of as many overlapping Gaussians as there are centres."""
    random = np.random.default_rng(seed)
    count = min(10**6, 2**28 // dim)
    states = random.standard_normal((count, dim), np.float32)
    if kind == "mixture":
        states += (
            np.random.default_rng(9).normal(0, 3, (size, dim)).astype(np.float32)[random.integers(size, size=count)]
        )
    return states


def contend(contender, kind, dim, size):
    """Each run's centres, cold and warm seconds, and peak memory."""
    states = draw(kind, dim, size, 0)
    if contender == "doqjax":
        problem = doq.problems.squared_error(dim)
        runs, cold, warm = on_five_keys(lambda key: doq.design(problem, states, size, key=key).decisions)
        return np.array(runs), cold, warm, peak_megabytes()
    if contender == "scikit-learn":
        from sklearn.cluster import KMeans

        centres, seconds = timed(lambda: KMeans(size, random_state=0).fit(states).cluster_centers_)
    elif contender == "faiss":
        import faiss

        model = faiss.Kmeans(dim, size, max_points_per_centroid=len(states))
        centres, seconds = timed(lambda: (model.train(states), model.centroids)[1])
    else:
        from ott.tools.k_means import k_means

        centres, seconds = timed(lambda: jax.jit(lambda states: k_means(states, size).centroids)(states))
    return np.array([centres]), seconds, seconds, peak_megabytes()


def worst_error(runs, tests):
    books = [doq.Quantizer(doq.problems.squared_error(centres.shape[1]), centres) for centres in runs]
    return max(np.mean([doq.evaluate(book, test).mean_regret for test in tests]) for book in books)


def compare(runs, peers):
    header("States", "Dim", "M", "Error", "Cold (s)", "Warm (s)", "MB", *(f"{p}: error, time, memory" for p in peers))
    for kind, dim, size in runs:
        # The errors differ in the fourth digit, which one million test states cannot resolve.
        tests, results = [draw(kind, dim, size, 1 + k) for k in range(5 if dim <= 16 else 1)], []
        for contender in ["doqjax", *peers]:
            centres, *costs = in_new_process(contend, contender, kind, dim, size)
            results.append(np.array([worst_error(centres, tests), *costs]))
        ratios = ["{0:.4f}, {2:.3g}, {3:.3g}".format(*result / results[0]) for result in results[1:]]
        row(kind, dim, size, *results[0][:3], int(results[0][3]), *ratios)


def main():
    runs = [("Gaussian", 2, 16), ("mixture", 4, 64), ("Gaussian", 8, 64), ("Gaussian", 16, 16), ("mixture", 16, 64)]
    compare([*runs, ("mixture", 64, 256), ("Gaussian", 128, 256), ("mixture", 2000, 32)], ["scikit-learn", "faiss"])
