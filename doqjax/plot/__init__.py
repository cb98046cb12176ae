"""Plots. All but `spread` draw on the matplotlib axes `ax`, or on new ones, and return them."""

from doqjax.plot.cells import regions
from doqjax.plot.curves import convergence, loss, regret
from doqjax.plot.decisions import codebook
from doqjax.plot.panels import spread

__all__ = ["codebook", "convergence", "loss", "regions", "regret", "spread"]
