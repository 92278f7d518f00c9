"""The registry from which the solver gets a device's implementation of its operations."""

from functools import singledispatch

from gpusmo.backend import Backend
from gpusmo.solver.array_operations import ArrayOperations
from gpusmo.solver.operations import SolverOperations


@singledispatch
def create_solver_operations(backend: Backend) -> SolverOperations:
    """Return the `SolverOperations` registered for the class of `backend`.

    The default is the array-API reference. Each device registers its own beside its back end, so
    that neither `backend` nor `solver` imports a package above it.
    """
    return ArrayOperations(backend)
