"""Products of float16 matrices, with the truncation of tensor cores."""

import ctypes

import numpy as np

from tests.rig import build

_RUN_TERMS, _LANES = 16, 8  # as in `native/tensor_cores.cpp`
# Larger products would take minutes, and are rounded as float32 products are.
MAX_TRUNCATED_TERMS = 1 << 34


def multiply_float16(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return `left @ right` in float32, for float16 matrices."""
    left, right = left.astype(np.float32), right.astype(np.float32)
    (row_count, depth), column_count = left.shape, right.shape[1]
    is_finite = np.isfinite(left).all() and np.isfinite(right).all()
    if not is_finite or left.size * column_count > MAX_TRUNCATED_TERMS or _is_exact(left, right):
        return left @ right
    depth_padding, column_padding = (0, -depth % _RUN_TERMS), (0, -column_count % _LANES)
    left = np.ascontiguousarray(np.pad(left, [(0, 0), depth_padding]))
    right = np.pad(right, [depth_padding, column_padding])
    panels = np.ascontiguousarray(right.reshape(len(right), -1, _LANES).swapaxes(0, 1))
    products = np.empty((row_count, right.shape[1]), np.float32)
    addresses = (ctypes.c_void_p(array.ctypes.data) for array in (left, panels, products))
    sizes = map(ctypes.c_long, (*products.shape, len(right)))
    build.load_device_library().rig_multiply_truncating(*addresses, *sizes)
    return products[:, :column_count]


def _is_exact(left: np.ndarray, right: np.ndarray) -> bool:
    """Whether all partial sums are integers that float32 holds, so that nothing is truncated."""
    largest_norms = [
        np.linalg.norm(rows, axis=1).max(initial=0) if (rows == np.rint(rows)).all() else np.inf
        for rows in (left, right.T)
    ]
    return largest_norms[0] * largest_norms[1] < 2**24
