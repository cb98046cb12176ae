"""The utilities, for decisions x and states g whose leading axes broadcast, and their optima."""

import numpy as np


def multiband_ee(p, g, noise=1.0, c=1.0):
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.nan_to_num(np.exp(-c * noise / (p * g)).sum(-1) / p.sum(-1))


def multiband_ee_optimum(g, noise=1.0, max_power=5.0, c=1.0):
    strongest = np.arange(g.shape[1]) == g.argmax(1)[:, None]
    return strongest * np.minimum(c * noise / g.max(1, keepdims=True), max_power)


def sum_rate(p, g, noise=1.0):
    return np.log1p(p * g / noise).sum(-1)


def sum_rate_optimum(g, noise=1.0, max_power=5.0):
    return project_simplex(-noise / g, max_power)


def mimo_ee(p, h, noise=5.0, circuit_power=10.0, rate=1.0):
    gram = np.eye(h.shape[-2]) + (h * p[..., None, :]) @ h.conj().swapaxes(-1, -2) / noise
    return rate * np.linalg.slogdet(gram)[1] / np.log(2) / (p.sum(-1) + circuit_power)


def beamforming(w, h):
    return (abs((h * w[..., None, :]).sum(-1)) ** 2).sum(-1)


def beamforming_optimum(h):
    return np.linalg.svd(h)[2][:, 0].conj()


def load_scheduling(x, g, norm=20):
    return -np.linalg.norm(x + g, norm, axis=-1)


def squared_error(x, g):
    return -(abs(x - g) ** 2).sum(-1)


def project_simplex(x, total):
    levels = (np.cumsum(-np.sort(-x), -1) - total) / np.arange(1, x.shape[-1] + 1)
    return np.maximum(x - levels.max(-1, keepdims=True), 0)


def project_budget(x, total):
    clipped = np.maximum(x, 0)
    return np.where(clipped.sum(-1, keepdims=True) > total, project_simplex(x, total), clipped)


def project_sphere(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)
