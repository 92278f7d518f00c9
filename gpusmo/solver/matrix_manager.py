"""Which representation of the kernel matrix a batch uses, and when that changes.

A batch starts with the full matrix, a row cache or a fused matrix, whichever
`gpusmo.gram.matrix_factory` expects to be fastest. Later it may switch:

- from a row cache or a fused matrix to the full matrix, if most rows turn out to be needed;
- from a row cache to active sets, if the needed rows exceed its capacity;
- to active sets and back, for one large problem whose rows are used too briefly to be stored;
- from float32 to float64, when the `PrecisionGuard` requires it.

Data that is streamed through a GPU uses active sets from the start. `Backend.strategy` overrides
these rules. The logger "gpusmo.solver" reports each choice at the level DEBUG.
"""

import logging

import numpy as np

from gpusmo.backend.cost_model import estimate_update_seconds
from gpusmo.backend.memory_model import get_block_bytes, get_scratch_bytes
from gpusmo.gram.evaluator import BatchSamples
from gpusmo.gram.matrix import DType
from gpusmo.gram.row_cache import RowCache
from gpusmo.solver.active_set import compute_active_count
from gpusmo.solver.operations import KktStats
from gpusmo.solver.state import SolverState
from gpusmo.solver.working_set import WorkingSet
from gpusmo.solver.workspace import Workspace

_MIN_FLOAT32_TOL = 1e-5  # float32 kernel values seldom reach a smaller KKT gap

# The forecast of the rows still needed [embeddings-12k, text-20k, nu-poly-15k].
_FORECAST_MIN_SUPPORT_FRACTION = 0.05  # of the samples must be support vectors first
_FORECAST_MIN_INDEPENDENCE = 0.97  # see `_forecast_needed_fraction`
_FORECAST_MAX_GAP_RATIO = 1.75  # to the first KKT gap; up to this, every violator needs its row

# Any use of active sets [scale-600k, mnist-60k-200mb].
_MIN_ACTIVE_SET_BATCH = 4096  # samples; shorter rows cost less than setting up a subproblem
_MIN_FORCED_ACTIVE_SET_BATCH = 128  # samples; an active set has at most half of them
_MIN_STREAMED_BATCH = 256  # the same, for streamed data
_MAX_ACTIVE_FRACTION = 1 / 3  # of the samples; ordinary outer iterations are faster beyond it
_ACTIVE_SET_TOLERANCE_RATIO = 0.01  # a subproblem ends at this fraction of its first KKT gap

# Optional active sets, for one large problem with cheap rows [table-200k, rare-40k].
_OPTIONAL_MIN_UPDATE_COST = 30  # of a gradient update, in fixed costs of an outer iteration
_OPTIONAL_MIN_SUPPORT_FRACTION = 0.02  # of the samples must be support vectors first
_OPTIONAL_MAX_ITERATIONS_PER_SUPPORT = 5  # [moons-30k]
_OPTIONAL_TOLERANCE_RATIO = 0.15  # later subproblems undo much of what a lower one would gain

_logger = logging.getLogger("gpusmo.solver")


class KernelMatrixManager:
    """Owns the current `matrix`, and the `working_set` whose block is filled from it."""

    def __init__(
        self, state: SolverState, batch: BatchSamples, workspace: Workspace, dtype: DType | None
    ) -> None:
        """Open the first matrix, and compute K b for the initial coefficients."""
        backend = state.backend
        self._state = state
        self._batch = batch
        self._workspace = workspace
        self._strategy = backend.strategy
        self._first_kkt_gap = 0.0
        support_counts = backend.to_host(backend.xp.count_nonzero(state.coef, axis=1))
        self._initial_support_count = support_counts.max()
        self._allows_active_sets = self._strategy.active_sets != "never"
        self._allows_optional_active_sets = self._can_use_optional_active_sets()

        if dtype is None:
            needs_float64 = state.problems.tol.min() < _MIN_FLOAT32_TOL
            dtype = backend.xp.float64 if needs_float64 else batch.evaluator.dtype
        self.open_matrix(dtype)
        if (
            self._initial_support_count
            and state.problems.sum_by_sample(state.host_problems.initial_coef).any()
        ):
            state.recompute_gradient(self.matrix)

    @property
    def active_set_tolerance_ratio(self) -> float:
        """The fraction of the current KKT gap to which the next active set is solved."""
        if self._uses_optional_active_sets:
            return _OPTIONAL_TOLERANCE_RATIO
        return _ACTIVE_SET_TOLERANCE_RATIO

    def open_matrix(
        self, dtype: DType, needed_fraction: float = 0.0, allows_full_block: bool = True
    ) -> None:
        """Replace the matrix by one in `dtype`, of whose rows `needed_fraction` will be used."""
        for name in "working_set", "matrix":  # free their memory before allocating the new ones
            vars(self).pop(name, None)
        backend = self._state.backend
        evaluator = self._batch.evaluator
        problem_count = len(self._state.ids)
        memory_bytes = self._workspace.memory_bytes
        block_bytes = get_block_bytes(memory_bytes, problem_count)
        self.matrix, self._full_matrix_threshold = evaluator.create_matrix(
            self._batch,
            dtype,
            memory_bytes - block_bytes,
            self._workspace.arena,
            problem_count,
            needed_fraction,
        )
        self.working_set = WorkingSet(self._state, self.matrix, block_bytes, allows_full_block)
        self.uses_active_sets = (
            self._allows_active_sets
            and evaluator.is_streamed
            and len(self._batch) >= _MIN_STREAMED_BATCH
        )
        self._uses_optional_active_sets = False
        bit_count = 8 * backend.get_itemsize(self.matrix.dtype)
        _logger.debug("Using a %s in float%d.", type(self.matrix).__name__, bit_count)

    def switch_to_float64(self, stats: KktStats) -> None:
        """Open a float64 matrix. Problems that were too slow on the full block do not retry it."""
        allows_full_block = self.working_set.allows_full_block(stats)
        self.open_matrix(self._state.backend.xp.float64, 0.0, allows_full_block)

    def update_strategy(self, stats: KktStats) -> None:
        """Switch to another representation of the kernel matrix, if `stats` call for it."""
        if self._uses_optional_active_sets:
            if not self._suits_optional_active_sets(stats, self._state.count_max_free()):
                self._allows_optional_active_sets = False
                self.open_matrix(self.matrix.dtype)
            return
        if self.uses_active_sets:
            return

        retained_count = int(stats.retained_count.max())
        support_count = stats.support_count.max()
        if self._strategy.active_sets == "always" and self._can_force_active_sets():
            self._switch_to_active_sets()
        elif (
            self._allows_optional_active_sets
            and support_count > 2 * retained_count  # most support vectors are at a bound
            and self._suits_optional_active_sets(stats, retained_count)
        ):
            self._switch_to_active_sets()
            self._uses_optional_active_sets = True
        elif (
            self._full_matrix_threshold < 1
            and (fraction := self._forecast_needed_fraction(stats)) > self._full_matrix_threshold
        ):
            self.open_matrix(self.matrix.dtype, fraction)
        elif (
            self._allows_active_sets
            and isinstance(self.matrix, RowCache)
            and self.matrix.recomputed_row_count > support_count  # the cache is thrashing
            and self._problems_share_samples
            and self._is_active_set_small(retained_count)
        ):
            self._switch_to_active_sets()

    @property
    def _problems_share_samples(self) -> bool:
        """Problems on different samples would need an active set each."""
        return len(self._batch) <= 2 * self._state.samples.shape[1]

    def _switch_to_active_sets(self) -> None:
        scratch_bytes = get_scratch_bytes(self._workspace.memory_bytes)
        self.matrix = self._batch.evaluator.create_uncached_matrix(
            self._batch, self.matrix.dtype, scratch_bytes
        )
        self.working_set = WorkingSet(self._state, self.matrix, 0)
        self.uses_active_sets = True
        _logger.debug("Using active sets.")

    def _can_force_active_sets(self) -> bool:
        return (
            len(self._batch) >= _MIN_FORCED_ACTIVE_SET_BATCH
            and self._problems_share_samples
            and not (self._workspace.is_active_set or self._batch.evaluator.kernel.is_precomputed)
        )

    def _can_use_optional_active_sets(self) -> bool:
        """Return whether active sets may be used although the needed rows would fit in memory."""
        evaluator = self._batch.evaluator
        tuning = evaluator.backend.tuning
        update_seconds = estimate_update_seconds(tuning, len(self._batch), evaluator.value_seconds)
        is_large = update_seconds > _OPTIONAL_MIN_UPDATE_COST * tuning.outer_iteration_seconds
        return (
            self._allows_active_sets
            and (is_large or self._strategy.active_sets == "any_size")
            and len(self._state.ids) == 1
            # The one long gradient update after each active set would overrun a deadline.
            and self._workspace.limits.deadline == np.inf
            and not self._workspace.is_active_set
            and not evaluator.kernel.is_linear  # which needs no rows
        )

    def _is_active_set_small(self, free_count: int) -> bool:
        """Return whether an active set around `free_count` samples is a small part of the batch."""
        sample_count = len(self._batch)
        is_any_size = self._strategy.active_sets == "any_size"
        if sample_count < (_MIN_FORCED_ACTIVE_SET_BATCH if is_any_size else _MIN_ACTIVE_SET_BATCH):
            return False
        active_count = compute_active_count(
            self._batch, self._workspace.memory_bytes, self.matrix.dtype, free_count
        )
        return active_count <= _MAX_ACTIVE_FRACTION * sample_count

    def _suits_optional_active_sets(self, stats: KktStats, free_count: int) -> bool:
        """Return whether many variables go straight to a bound, so that their rows are used once.

        Many iterations for each support vector, or a need for float64, indicate an ill-conditioned
        problem. Active sets would leave that at a worse starting point for Newton steps.
        """
        matrix = self.matrix
        support_count = stats.support_count.max() - self._initial_support_count
        return (
            (matrix.is_fused or isinstance(matrix, RowCache))
            and not matrix.row_cost_exceeds_storage
            and matrix.dtype == self._state.backend.xp.float32
            and support_count > _OPTIONAL_MIN_SUPPORT_FRACTION * len(self._batch)
            and stats.iteration_count.max() <= _OPTIONAL_MAX_ITERATIONS_PER_SUPPORT * support_count
            and self._is_active_set_small(free_count)
        )

    def _forecast_needed_fraction(self, stats: KktStats) -> float:
        """Forecast the fraction of the kernel rows that is still needed; 0 if it is unknown.

        A forecast is possible where nearly every entering variable is updated, or nearly every
        support vector is free. The samples then have little effect on each other. So while the KKT
        gap stays near its first value, each remaining violator will need its own row. Otherwise,
        violators will need rows at the rate at which the other samples have.
        """
        sample_count = self._state.samples.shape[1]
        kkt_gap = stats.kkt_gap.max()
        self._first_kkt_gap = self._first_kkt_gap or kkt_gap
        support_count = stats.support_count.max() - self._initial_support_count
        if support_count < _FORECAST_MIN_SUPPORT_FRACTION * sample_count:
            return 0
        updated_fraction = stats.updated_count.max() / self.working_set.entering_count
        free_fraction = stats.retained_count.max() / support_count
        if max(updated_fraction, free_fraction) <= _FORECAST_MIN_INDEPENDENCE:
            return 0

        violator_count = stats.violator_count.max()
        if kkt_gap <= _FORECAST_MAX_GAP_RATIO * self._first_kkt_gap:
            rows_per_violator = 1
        else:
            rows_per_violator = support_count / max(support_count, sample_count - violator_count)
        return rows_per_violator * violator_count / len(self._batch)
