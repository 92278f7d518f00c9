"""The strategy for kernels whose z is a sum over coordinate differences, not a matrix product.

Rows stay unscaled in float64, dense or as CSR on the host, and only z is rounded to float32. These
kernels are not differentiable where two coordinates are equal, so the only bound on the effect of
rounding a row would be proportional to sum |b|, and would rule out float32 for most fits.

Wide sparse rows keep the columns that the profiled rows use. One extra column holds the sum of |x|
over the unused columns, in which the profiled rows are zero.
"""

from copy import copy
from typing import Any

import numpy as np
from scipy import sparse

from gpusmo.backend import Array, Backend
from gpusmo.kernels.data_profile import DataProfile
from gpusmo.kernels.formula import ChiSquared, Kernel, MinMax
from gpusmo.kernels.operand import Operand, PreparedValues, RawRows, select_rows
from gpusmo.kernels.product_strategy import ProductStrategy, estimate_summation_errors
from gpusmo.kernels.statistics import require_nonnegative, sum_csr_rows

_DIFFERENCE_TERM_COST = 8  # of one term of the sum, in terms of a dot product [laplacian-20k]
_FLOAT64_ROUNDOFF_RATIO = 2.0**-29  # float64's unit roundoff over float32's
_SMALLEST_NORMAL = float(np.finfo(np.float64).smallest_normal)  # in a divisor, turns 0 / 0 into 0


class DifferenceStrategy(ProductStrategy):
    _rounds_to_float32 = False

    def __init__(self, kernel: Kernel, profile: DataProfile) -> None:
        super().__init__(kernel, profile)
        assert kernel.difference is not None
        self._term = kernel.difference
        self._is_relative = isinstance(kernel, MinMax)  # z is divided by the sum of both rows
        self._gamma = 1.0 if self._is_relative else kernel.gamma
        self.is_packed = sparse.issparse(profile.sample)
        if self._used_columns is not None:
            self.column_count += 1
        stored_count = self.column_count
        if self.is_packed:
            stored_count = int(self.column_count * 2 * profile.density)
        self.values_per_row = 2 * stored_count
        self.scratch_values_per_row = 2 * stored_count
        self.terms_per_value = stored_count * _DIFFERENCE_TERM_COST

    def get_float32_strategy(self) -> ProductStrategy:
        strategy = copy(self)
        strategy._rounds_to_float32 = True
        return strategy

    def _prepare_values(
        self, backend: Backend, data: RawRows, dtype: Any, row_indices: np.ndarray | None
    ) -> tuple[PreparedValues, Array]:
        if row_indices is not None:
            data = select_rows(backend, data, row_indices)
        if isinstance(self.kernel, ChiSquared | MinMax):
            require_nonnegative(backend, data, self.kernel.name)
        if self._used_columns:
            if not sparse.issparse(data):
                data = sparse.csr_matrix(backend.to_host(data))
            data, unused_sums = self._used_columns.select_columns(data, power=1)
            data = sparse.hstack([data, sparse.csr_matrix(unused_sums[:, None])], "csr")
        if not self.is_packed:
            if sparse.issparse(data):
                data = backend.asarray(data.toarray())
            data = backend.xp.astype(data, backend.xp.float64, copy=False)
        return data, self._gamma * self._compute_l1_norms(backend, data)

    def _compute_l1_norms(self, backend: Backend, values: PreparedValues) -> Array:
        if self.is_packed:
            return backend.asarray(sum_csr_rows(abs(values.data), values.indptr))
        return backend.xp.sum(backend.xp.abs(values), axis=-1)

    def make_left_operand(self, backend: Backend, values: PreparedValues) -> PreparedValues:
        return values

    def multiply_operands(self, backend: Backend, left: PreparedValues, right: Operand) -> Array:
        sum_terms = backend.sum_sparse_differences if self.is_packed else backend.sum_differences
        z = sum_terms(self._term, left, right.values, -self._gamma)
        if self._is_relative:
            left_sums = self._compute_l1_norms(backend, left) + _SMALLEST_NORMAL
            right_sums = self._compute_l1_norms(backend, right.values)
            z /= left_sums[..., :, None] + right_sums[..., None, :]
        return backend.xp.astype(z, backend.xp.float32) if self._rounds_to_float32 else z

    def project_rows(
        self, backend: Backend, values: PreparedValues, directions: np.ndarray
    ) -> np.ndarray:
        scaled_directions = self._gamma * directions.astype(np.float64)
        if self.is_packed:
            return values @ scaled_directions
        return backend.to_host(values @ backend.asarray(scaled_directions))

    def compute_z_errors(self, operand: Operand, norms: np.ndarray) -> np.ndarray:
        """Count errors proportional to |z| as a constant, since |z| exp(z) is below 0.4.

        Here `norms` is gamma sum |x|. It matters for sparse rows, where a device may compute z by
        subtracting the overlap of two rows from their norms.
        """
        if self._is_relative:
            norms = np.ones_like(norms)
        if self.is_packed:
            errors = estimate_summation_errors(1 + 2 * norms, np.diff(operand.values.indptr))
        else:
            errors = estimate_summation_errors(np.ones_like(norms), self.column_count)
        return 0.2 + errors * _FLOAT64_ROUNDOFF_RATIO if self._rounds_to_float32 else errors
