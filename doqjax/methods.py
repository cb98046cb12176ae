"""Values for the `method` of `design`. Each is a frozen object that holds every setting of one solver."""

from doqjax.solvers.alternating import Alternating
from doqjax.solvers.annealing import Annealing
from doqjax.solvers.improving import decision_adam
from doqjax.solvers.selection import Selection

__all__ = ["Alternating", "Annealing", "Selection", "decision_adam"]
