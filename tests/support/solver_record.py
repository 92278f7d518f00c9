"""Spies that record which strategies the solver uses."""

from dataclasses import dataclass, field

from gpusmo.solver.active_set import ActiveSet
from gpusmo.solver.matrix_manager import KernelMatrixManager
from gpusmo.solver.newton import NewtonSchedule


@dataclass
class SolverRecord:
    # One entry for each matrix that was opened, except within an active set.
    matrices: list[type] = field(default_factory=list)
    precisions: list[str] = field(default_factory=list)
    active_set_count: int = 0
    newton_phase_count: int = 0  # that changed their problem


def record_solver(monkeypatch):
    """Install the spies, and return the record that they write to."""
    record = SolverRecord()
    open_matrix = KernelMatrixManager.open_matrix
    create_active_set = ActiveSet.__init__
    run_phases = NewtonSchedule.run_phases

    def record_matrix(manager, *arguments):
        open_matrix(manager, *arguments)
        if not manager._workspace.is_active_set:
            itemsize = manager._state.backend.get_itemsize(manager.matrix.dtype)
            record.matrices.append(type(manager.matrix))
            record.precisions.append(f"float{8 * itemsize}")

    def record_active_set(*arguments):
        create_active_set(*arguments)
        record.active_set_count += 1

    def record_phases(*arguments):
        results = run_phases(*arguments)
        record.newton_phase_count += sum(result is not None for result in results)
        return results

    monkeypatch.setattr(KernelMatrixManager, "open_matrix", record_matrix)
    monkeypatch.setattr(ActiveSet, "__init__", record_active_set)
    monkeypatch.setattr(NewtonSchedule, "run_phases", record_phases)
    return record
