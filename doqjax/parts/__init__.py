"""Codes in parts: many bits as several small indices, found by a search on the true utility."""

from doqjax.parts.designed import restore
from doqjax.parts.solver import rounds

__all__ = ["restore", "rounds"]
