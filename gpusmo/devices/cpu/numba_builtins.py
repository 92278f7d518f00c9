"""Replacements for `min`, `max`, `np.empty` and `np.zeros` in compiled loops, as inline LLVM IR.

Numba compiles its own versions as separate functions, once for each combination of argument types,
which would be a sixth of the time to compile a first fit.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.arrayobj import _empty_nd_impl


def _define_extremum(comparison: str, float_intrinsic: str) -> Any:
    """Return a function of two numbers that are not NaN. Its reductions vectorise."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if isinstance(arguments[0].type, ir.IntType):
            compare = builder.icmp_signed if signature.return_type.signed else builder.icmp_unsigned
            return builder.select(compare(comparison, *arguments), *arguments)
        real = arguments[0].type
        function_type = ir.FunctionType(real, [real, real])
        function = builder.module.declare_intrinsic(float_intrinsic, [real], function_type)
        return builder.call(function, arguments, fastmath=("nnan", "nsz"))

    def resolve_types(typing_context: Any, first: Any, second: Any) -> Any:
        common_type = typing_context.unify_types(types.unliteral(first), types.unliteral(second))
        return common_type(common_type, common_type), emit_code

    return intrinsic(resolve_types)


def _define_allocator(fills_zeros: bool) -> Any:
    """Return a function of a shape and a dtype, which returns a new array in C order."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        shape = cgutils.unpack_tuple(builder, arguments[0])
        array = _empty_nd_impl(context, builder, signature.return_type, shape)
        if fills_zeros:
            cgutils.memset(builder, array.data, builder.mul(array.nitems, array.itemsize), 0)
        return array._getvalue()

    def resolve_types(typing_context: Any, shape: Any, dtype: Any) -> Any:
        array_type = types.Array(dtype.dtype, len(shape), "C")
        return array_type(types.UniTuple(types.intp, len(shape)), dtype), emit_code

    return intrinsic(resolve_types)


def _emit_add_term(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    total, weight, value = arguments
    if signature.args[2] == types.float64:
        return builder.fadd(total, builder.fmul(weight, value))
    term = builder.fmul(weight, builder.fpext(value, total.type), flags=["contract"])
    return builder.fadd(total, term, flags=["contract"])


def _resolve_add_term_types(typing_context: Any, total: Any, weight: Any, value: Any) -> Any:
    return types.float64(types.float64, types.float64, value), _emit_add_term


minimum = _define_extremum("<", "llvm.minnum")
maximum = _define_extremum(">", "llvm.maxnum")
allocate_empty = _define_allocator(fills_zeros=False)
allocate_zeros = _define_allocator(fills_zeros=True)
# Returns `total + weight * value` in float64. That is fused for a float32 `value`, and rounded as
# NumPy rounds it for a float64 one.
add_term: Any = intrinsic(_resolve_add_term_types)
