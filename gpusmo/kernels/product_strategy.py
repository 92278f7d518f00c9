"""The kernel's argument z for many pairs of rows, as one matrix product of prepared rows.

Rows are multiplied by `Kernel.scale`. For a radial kernel they are first centred, which keeps
offsets out of the rounding error, and get two more columns, 1 and -|x|^2 / 2. With those two
swapped in the left operand, the product is -|x - y|^2 / 2, which is z itself.

`DenseStrategy` and `SparseStrategy` do that on any device, and a device may add faster strategies.
A strategy holds no back end, so a model can cache it between predictions.
"""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from gpusmo.backend import Array, Backend, TileTarget
from gpusmo.kernels.data_profile import DataProfile
from gpusmo.kernels.formula import Kernel
from gpusmo.kernels.large_range import split_columns
from gpusmo.kernels.operand import Operand, PreparedValues, RawRows, select_rows
from gpusmo.kernels.statistics import compute_squared_norms

# A sequential sum of L terms has a relative error of about sqrt(L) / 4 unit roundoffs. For terms of
# one sign, as between rows of one cluster, that exceeds the rounding of the operands at this L.
_NEGLIGIBLE_SUM_LENGTH = 64


class PreparedRows(NamedTuple):
    strategy: "ProductStrategy"  # that multiplies them
    operand: Operand
    norms: Array  # squared, after centring and scaling


class ProductStrategy(ABC):
    """An operand layout and its matrix product.

    It is built from a `DataProfile`, and is valid for products of any rows with the profiled rows.
    """

    terms_per_value: int  # the approximate number of multiplications for one value of z
    values_per_row: int  # the approximate size of a prepared row, including its packed copy
    scratch_values_per_row: int  # its size during the conversion to a left operand
    is_packed = False  # if so, operands have no batch axis
    fuses_exp = False  # whether `compute_gaussian` is implemented
    fuses_store = False  # whether `store_gaussian` is implemented, for float32 kernel values
    speedup = 1.0  # per term, relative to a float32 product

    def __init__(self, kernel: Kernel, profile: DataProfile) -> None:
        self.kernel = kernel
        self._large_range_columns = profile.large_range_columns
        self._used_columns = profile.used_columns
        self.uses_differences = (
            profile.large_range_columns is not None or kernel.difference is not None
        )
        self.feature_count = profile.sample.shape[1]  # the leading columns of a prepared row
        self.column_count = self.feature_count + (2 if kernel.is_radial else 0)

    def prepare_rows(
        self, backend: Backend, data: RawRows, dtype: Any, row_indices: np.ndarray | None = None
    ) -> PreparedRows:
        """Prepare the rows `row_indices` of `data` in that order, or all rows if it is None."""
        large_range_values = None
        if self._large_range_columns is not None:
            if row_indices is not None:
                data = select_rows(backend, data, row_indices)
                row_indices = None
            data, large_range_values = split_columns(backend, data, self._large_range_columns)
        values, norms = self._prepare_values(backend, data, dtype, row_indices)
        if not self.kernel.uses_norms:
            return PreparedRows(self, Operand(values, large_range_values), norms)
        # These are in float64, where only a row of zeros has the norm 0.
        norms = compute_squared_norms(backend, data, row_indices) * self.kernel.scale**2
        return PreparedRows(self, Operand(values, large_range_values, norms[:, None]), norms)

    def prepare_fastest_rows(
        self, backend: Backend, data: RawRows, row_indices: np.ndarray | None = None
    ) -> PreparedRows:
        """Prepare rows in float32, or with a faster strategy that is as accurate for them."""
        strategy = self.get_float32_strategy()
        return strategy.prepare_rows(backend, data, backend.xp.float32, row_indices)

    def is_fusable(self, backend: Backend) -> bool:
        """Return whether prepared rows are unpacked floats, short enough for the fused loops."""
        if self.is_packed or self.uses_differences:
            return False
        return self.feature_count <= backend.tuning.max_fused_features

    def get_float32_strategy(self) -> "ProductStrategy":
        """Return the strategy that computes z in float32 for any rows."""
        return self

    def get_unpacked_strategy(self) -> "ProductStrategy":
        """Return the strategy for when one operand is too small to amortise packing the other."""
        return self

    def get_streaming_strategy(self) -> "ProductStrategy":
        """Return the strategy for a long job in which each right operand is used once, unsliced."""
        return self

    @abstractmethod
    def _prepare_values(
        self, backend: Backend, data: RawRows, dtype: Any, row_indices: np.ndarray | None, /
    ) -> tuple[PreparedValues, Array]:
        """Return `Operand.values` and the squared norms."""

    @abstractmethod
    def make_left_operand(self, backend: Backend, values: PreparedValues) -> Any:
        """Convert `values` to the layout of `left` in `multiply_operands`."""

    def pack_right_operand(self, backend: Backend, values: PreparedValues) -> Any:
        """Return `Operand.packed` for `values`."""
        return None

    @abstractmethod
    def multiply_operands(self, backend: Backend, left: Any, right: Operand) -> Array:
        """Return z without the large-range columns, with a row for each row of `left`."""

    def compute_gaussian(
        self, backend: Backend, left: Any, right: Operand, target: TileTarget | None = None
    ) -> Array:
        """Return exp(z), or write it to `target`, in one pass over the product."""
        raise NotImplementedError

    def store_gaussian(self, left: Any, right: Operand, target: TileTarget) -> None:
        """Write exp(z) to `target`, with scratch whose size is independent of `right`."""
        raise NotImplementedError

    @abstractmethod
    def project_rows(
        self, backend: Backend, values: PreparedValues, directions: np.ndarray
    ) -> np.ndarray:
        """Return, on the host, the products of the scaled rows with the columns of `directions`."""

    def compute_z_errors(self, operand: Operand, norms: np.ndarray) -> np.ndarray:
        """Return an e by row, such that the error of z_ij is about e_i + e_j unit roundoffs."""
        return estimate_summation_errors(norms / 2, self.column_count)


def estimate_summation_errors(magnitudes: np.ndarray, term_count: int | np.ndarray) -> np.ndarray:
    """Estimate, in unit roundoffs, the errors of dot products of `term_count` sequential terms."""
    return np.sqrt(np.maximum(1, term_count / _NEGLIGIBLE_SUM_LENGTH)) * magnitudes
