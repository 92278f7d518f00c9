"""Kernel values between two sets of prepared rows, a tile at a time."""

from itertools import pairwise
from math import isqrt

from scipy import sparse

from gpusmo.backend import Array, Backend, DifferenceTerm, TileTarget, ceil_div
from gpusmo.kernels.count_strategy import CountStrategy
from gpusmo.kernels.data_profile import DataProfile
from gpusmo.kernels.dense_factory import create_dense_strategy
from gpusmo.kernels.difference_strategy import DifferenceStrategy
from gpusmo.kernels.formula import Kernel, MinMax
from gpusmo.kernels.large_range import DEFAULT_NORM_LIMIT
from gpusmo.kernels.operand import Operand, RawRows
from gpusmo.kernels.product_strategy import ProductStrategy
from gpusmo.kernels.sparse_strategy import create_sparse_strategy

_MIN_TILE_VALUES = 1 << 10
_TILE_ROW_MULTIPLE = 32
# A dense product of at least this many terms gains more from a tile four times as large than `exp`
# gains from one that stays in the cache [predicting wide-2k].
_LARGE_TILE_MIN_TERMS = 256


def create_product_strategy(
    backend: Backend,
    kernel: Kernel,
    reference: RawRows,
    norm_limit: float = DEFAULT_NORM_LIMIT,
    *,
    is_sample: bool = False,
) -> ProductStrategy:
    """Select the strategy for kernel values with `reference`; `large_range` has `norm_limit`.

    With `is_sample`, the strategy must also multiply dense rows of which none is in `reference`.
    """
    profile = DataProfile.from_data(backend, kernel, reference, norm_limit)
    may_encode_counts = isinstance(kernel, MinMax) and not is_sample
    if may_encode_counts and (count_strategy := CountStrategy.from_profile(backend, profile)):
        return count_strategy
    if kernel.difference is not None:
        return DifferenceStrategy(kernel, profile)
    if sparse.issparse(profile.sample):
        return create_sparse_strategy(backend, kernel, profile)
    return create_dense_strategy(backend, kernel, profile)


def split_range(length: int, max_part_length: int) -> list[tuple[int, int]]:
    """Split `range(length)` into the fewest near-equal parts, and return their starts and stops."""
    part_count = ceil_div(length, max_part_length)
    if not part_count:
        return []
    return list(pairwise(length * index // part_count for index in range(part_count + 1)))


def get_max_tile_values(backend: Backend, scratch_bytes: int) -> int:
    """Return the tile size at which each thread's tile and two operands fit `scratch_bytes`."""
    return max(_MIN_TILE_VALUES, scratch_bytes // (3 * 8 * backend.thread_count))


class Tiler:
    """Computes tiles of K, with the fastest shape that fits `scratch_bytes`."""

    def __init__(self, backend: Backend, strategy: ProductStrategy, scratch_bytes: int) -> None:
        self.backend = backend
        self.strategy = strategy
        tuning = backend.tuning
        preferred_values = tuning.tile_values
        if strategy.terms_per_value >= _LARGE_TILE_MIN_TERMS and not strategy.is_packed:
            preferred_values *= 4
        max_memory_values = get_max_tile_values(backend, scratch_bytes)
        value_seconds = tuning.estimate_value_seconds(strategy.terms_per_value / strategy.speedup)
        float64_value_seconds = value_seconds * tuning.float64_slowdown
        max_launch_values = max(_MIN_TILE_VALUES, tuning.launch_seconds / float64_value_seconds)
        self.values_per_tile = int(min(preferred_values, max_memory_values, max_launch_values))

        max_memory_rows = max_memory_values // (strategy.scratch_values_per_row + 1)
        max_rows = min(isqrt(self.values_per_tile), max_memory_rows)
        self.rows_per_tile = max(1, max_rows // _TILE_ROW_MULTIPLE) * _TILE_ROW_MULTIPLE

    def get_column_count(self, row_count: int) -> int:
        """Return the width of a tile with `row_count` rows."""
        return self.values_per_tile // max(row_count, isqrt(self.values_per_tile) // 8)

    def make_left_operand(self, operand: Operand) -> Operand:
        """Convert `operand` to the layout of `left` in `compute_tile`."""
        values = self.strategy.make_left_operand(self.backend, operand.values)
        return Operand(values, operand.large_range_values, operand.norms)

    def make_right_operand(self, operand: Operand) -> Operand:
        """Convert `operand` to the layout of `right` in `compute_tile`."""
        packed = self.strategy.pack_right_operand(self.backend, operand.values)
        return operand._replace(packed=packed)

    def store_tile(self, left: Operand, right: Operand, target: TileTarget) -> None:
        """Write K between `left` and `right` to `target`."""
        if self.strategy.fuses_exp:
            self.strategy.compute_gaussian(self.backend, left.values, right, target)
        else:
            self.backend.store_tile(self.compute_tile(left, right), target)

    def compute_tile(self, left: Operand, right: Operand) -> Array:
        """Return K between `left` and `right`, with a row for each row of `left`."""
        backend, strategy = self.backend, self.strategy
        if strategy.fuses_exp:
            return strategy.compute_gaussian(backend, left.values, right)
        xp, kernel = backend.xp, strategy.kernel
        z = self.compute_arguments(left, right)
        if not kernel.uses_norms:
            return kernel.compute_values(backend, z)
        assert left.norms is not None
        assert right.norms is not None
        left_norms = xp.astype(left.norms, z.dtype, copy=False)
        right_norms = xp.astype(right.norms.mT, z.dtype, copy=False)
        return kernel.compute_values_with_norms(backend, z, left_norms, right_norms)

    def compute_arguments(self, left: Operand, right: Operand) -> Array:
        """Return the kernel's argument z, in the layout of `compute_tile`."""
        backend = self.backend
        z = self.strategy.multiply_operands(backend, left.values, right)
        if left.large_range_values is not None and right.large_range_values is not None:
            large_range_z = backend.sum_differences(
                DifferenceTerm.SQUARED,
                left.large_range_values,
                right.large_range_values,
                -self.strategy.kernel.gamma,
            )
            z += backend.xp.astype(large_range_z, z.dtype)
        return z
