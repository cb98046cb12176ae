"""Senders who see less than the state, alone or in teams.

A design refits the encoders given the code, the code given the cells, and the prices given what is spent.
"""

from doqjax.teams.designing import TeamRounds as rounds  # noqa: N813
from doqjax.teams.designing import one_by_one
from doqjax.teams.saving import restore
from doqjax.teams.team import Team

__all__ = ["Team", "one_by_one", "restore", "rounds"]
