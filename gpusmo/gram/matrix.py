"""The kernel matrix of a batch, as the solver sees it.

It holds K itself, with no labels in it, so that all problems of the batch share it. Samples are
indexed within the batch, and the index -1 means none.
"""

from typing import Any, Protocol

import numpy as np

from gpusmo.backend import Array, EnteringVariables

type DType = Any  # float32 or float64, of the back end's array library


class KernelMatrix(Protocol):
    dtype: DType
    is_fused: bool  # whether values are used as they are computed, and never stored
    row_cost_exceeds_storage: bool  # whether a new row costs more to compute than to store

    @property
    def padded_values(self) -> Array | None:
        """All of K with one more row and column of zeros, if it is stored that way.

        A `KernelStack` of several matrices returns them all, along a leading axis.
        """

    def compute_rows(self, samples: np.ndarray) -> Array:
        """Return `K[samples]`."""

    def compute_block(self, rows: Array, columns: Array) -> Array:
        """Return `K[rows[p], columns[p]]` for each problem p."""

    def fill_block(self, block: Array, entering: EnteringVariables) -> None:
        """Write the rows and columns of the `entering` variables into the working sets' `block`.

        Every retained variable must have been among the `rows` of an `add_product`, since a row
        cache relies on holding its row.
        """

    def add_product(self, Kb: Array, rows: Array, delta_coef: Array, columns: Array) -> None:
        """Add `delta_coef[p] @ K[rows[p], columns[p]]` to `Kb[p]`, for each problem p.

        `rows` must be -1 where `delta_coef` is 0.
        """
