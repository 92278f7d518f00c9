"""Kernel densities without the diagonal: d_i = sum over j != i of weight_j K[i, j]."""

from collections.abc import Callable

import numpy as np

from gpusmo.backend import Array, Backend, ceil_div

_MAX_CHUNK_BYTES = 1 << 23  # of kernel rows at a time, so that they are summed while in cache


def compute_densities(
    backend: Backend,
    compute_rows: Callable[[np.ndarray], Array],
    samples: np.ndarray,
    columns: np.ndarray,
    weight: np.ndarray,
    scratch_bytes: int,
) -> np.ndarray:
    """Return the density at each of `samples`, over the samples `columns` with their `weight`.

    `compute_rows(samples)` returns K between its argument and `columns`.
    """
    xp = backend.xp
    rows_per_chunk = max(1, min(scratch_bytes, _MAX_CHUNK_BYTES) // (16 * len(columns)))
    device_weight = backend.asarray(weight)
    device_columns = backend.asarray(columns)
    densities = []
    for chunk in np.array_split(samples, ceil_div(len(samples), rows_per_chunk)):
        is_diagonal = backend.asarray(chunk[:, None]) == device_columns
        values = xp.where(is_diagonal, 0.0, compute_rows(chunk))
        densities.append(backend.to_host(xp.astype(values, xp.float64, copy=False) @ device_weight))
    return np.concatenate(densities)
