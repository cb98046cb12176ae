"""Squared error against ott-jax. It has its own suite, since it takes minutes on the smallest case."""

from benchmarks.clustering import compare


def main():
    compare([("Gaussian", 2, 16)], ["ott-jax"])
