"""`quantized_product.round_rows_in_numpy` in one pass."""

import numpy as np

from gpusmo.devices.cpu.jit import jit


def round_rows(
    rows: np.ndarray, factor: float, levels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    rows = np.ascontiguousarray(rows).view()
    rows.flags.writeable = False  # so that read-only input needs no other specialisation
    squared_norms, squared_deviations = np.empty((2, len(rows)))
    _round_rows(rows, rows.dtype.type(factor), levels, squared_norms, squared_deviations)
    return squared_norms, squared_deviations


@jit(fastmath={"reassoc"})  # which lets the sums vectorise
def _round_rows(
    rows: np.ndarray,
    factor: float,
    levels: np.ndarray,
    squared_norms: np.ndarray,
    squared_deviations: np.ndarray,
) -> None:
    for i in range(len(rows)):
        squared_norm = 0.0
        squared_deviation = np.float32(0)
        for k in range(rows.shape[1]):
            value = rows[i, k] * factor
            level = np.rint(value)
            levels[i, k] = np.int32(level)
            squared_norm += np.float64(level) * np.float64(level)
            residual = value - level
            squared_deviation += residual * residual
        squared_norms[i] = squared_norm
        squared_deviations[i] = squared_deviation
