"""A check that a GPU's tensor cores compute as `tensor_cores` assumes.

NVIDIA does not specify how they round, and only an H100 has been measured.
"""

import numpy as np

from gpusmo.backend import Backend
from gpusmo.devices.cuda.cublas import multiply_float16
from gpusmo.devices.cuda.tensor_cores import MAX_EXACT_NORM, SplitProduct
from gpusmo.kernels.data_profile import DataProfile
from gpusmo.kernels.dense_strategy import DenseStrategy
from gpusmo.kernels.formula import Polynomial
from gpusmo.kernels.rounding import get_unit_roundoff

_ROW_COUNT, _FEATURE_COUNT = 64, 512
_MAX_ERROR, _MAX_BIAS = 8.0, 0.5  # of a split product, in unit roundoffs of |x| |y|


def verify_tensor_cores(backend: Backend) -> bool:
    """Return whether integer products are exact, and split products accurate and unbiased.

    All terms of the test products are positive, which makes truncation errors add up.
    """
    rows = np.random.default_rng(0).uniform(0.5, 1, (_ROW_COUNT, _FEATURE_COUNT))
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    try:
        return _are_integer_products_exact(backend, rows) and _is_split_accurate(backend, rows)
    except (AttributeError, ImportError, TypeError, RuntimeError) as error:
        if "ALLOC_FAILED" in str(error):
            raise
        return False  # CuPy's binding has changed, or cuBLAS does not support the types


def _are_integer_products_exact(backend: Backend, unit_rows: np.ndarray) -> bool:
    """Test a stack of matrices, for which cuBLAS has a separate function."""
    integers = np.floor(MAX_EXACT_NORM * unit_rows).reshape(2, _ROW_COUNT // 2, _FEATURE_COUNT)
    halves = backend.asarray(integers.astype(np.float16))
    expected = integers @ integers.mT
    products = backend.empty(expected.shape, np.float32)
    multiply_float16(halves, halves, products)
    return np.array_equal(backend.to_host(products), expected)


def _is_split_accurate(backend: Backend, unit_rows: np.ndarray) -> bool:
    profile = DataProfile(None, None, None, unit_rows, 1.0)
    float_strategy = DenseStrategy(backend, Polynomial(gamma=1.0), profile)
    strategy = SplitProduct(float_strategy, profile, backend.asarray(np.zeros(_FEATURE_COUNT)))
    operand = strategy.prepare_fastest_rows(backend, backend.asarray(unit_rows)).operand
    products = backend.to_host(strategy.multiply_operands(backend, operand.values, operand))
    errors = (products - unit_rows @ unit_rows.T) / get_unit_roundoff(4)
    return bool(np.abs(errors).max() <= _MAX_ERROR and abs(errors.mean()) <= _MAX_BIAS)
