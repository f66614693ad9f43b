"""Caffe's six solvers, and AdamW. `solver` has the loop, `rules` the formulas, and `update` decides where they run."""

from __future__ import annotations

from caffelite.ir.operations import Precision
from caffelite.solvers.settings import SolverSource, load_settings
from caffelite.solvers.solver import Solver


class SGDSolver(Solver):
    type = "SGD"


class NesterovSolver(Solver):
    type = "Nesterov"


class AdaGradSolver(Solver):
    type = "AdaGrad"


class RMSPropSolver(Solver):
    type = "RMSProp"


class AdaDeltaSolver(Solver):
    type = "AdaDelta"


class AdamSolver(Solver):
    type = "Adam"


class AdamWSolver(Solver):
    type = "AdamW"


_CLASSES = {kind.type: kind for kind in Solver.__subclasses__()}


def get_solver(
    solver_file: SolverSource, *, observable: bool = True, fork: str | None = None, precision: Precision = "float32"
) -> Solver:
    """The solver of the type that the file names. `fork` is that of its nets."""
    settings = load_settings(solver_file)
    return _CLASSES.get(settings.message.type, Solver)(settings, observable=observable, fork=fork, precision=precision)
