"""Values for the `method` of `design`. Each is a frozen object that holds every setting of one solver."""

from doqjax.solvers.alternating import Alternating
from doqjax.solvers.annealing import Annealing
from doqjax.solvers.selection import Selection
from doqjax.solvers.soft import decision_adam

__all__ = ["Alternating", "Annealing", "Selection", "decision_adam"]
