"""CuPy's array-API namespace, without the reductions that are slow to compile.

CuPy ships `sum`, `min` and `max` compiled. For every other reduction it compiles a CUB template
for each type and length, at about a second each. These replacements need only those three.
"""

from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any

from gpusmo.devices.cuda.launch import CupyArray
from gpusmo.imports import load_module


@cache
def load_namespace() -> Any:
    xp = load_module("array_api_compat.cupy")

    def count_nonzero(x: CupyArray, axis: Any = None, keepdims: bool = False) -> CupyArray:
        is_nonzero = x if x.dtype == xp.bool else x != 0
        return is_nonzero.astype(xp.int64).sum(axis=axis, keepdims=keepdims)

    def reduce_any(x: CupyArray, axis: Any = None, keepdims: bool = False) -> CupyArray:
        return count_nonzero(x, axis, keepdims) > 0

    def reduce_all(x: CupyArray, axis: Any = None, keepdims: bool = False) -> CupyArray:
        return count_nonzero(~x if x.dtype == xp.bool else x == 0, axis, keepdims) == 0

    def make_arg_reduction(reduction: Callable[..., CupyArray]) -> Callable[..., CupyArray]:
        def find_first(x: CupyArray, axis: int | None = None, keepdims: bool = False) -> CupyArray:
            if axis is None:  # which CuPy ships compiled too
                return getattr(x, f"arg{reduction.__name__}")(keepdims=keepdims)
            length = x.shape[axis]
            indices = xp.arange(length).reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))
            is_extreme = x == reduction(x, axis=axis, keepdims=True)
            return xp.where(is_extreme, indices, length - 1).min(axis=axis, keepdims=keepdims)

        return find_first

    replacements = {
        "count_nonzero": count_nonzero,
        "any": reduce_any,
        "all": reduce_all,
        "argmax": make_arg_reduction(xp.max),
        "argmin": make_arg_reduction(xp.min),
    }
    return SimpleNamespace(**vars(xp) | replacements)
