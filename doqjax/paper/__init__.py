"""The figures of Zou, Zhang, Lasaulce, Saludjian and Panciatici (WINCOM 2018), and their decision sets."""

from doqjax.paper.figures import reproduce
from doqjax.paper.sets import best_power, nested_sets

__all__ = ["best_power", "nested_sets", "reproduce"]
