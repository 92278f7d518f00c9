"""A vectorised `exp`, in place and within `add_radial_rows`. NumPy's is slow without AVX-512.

`exp_polynomial` describes the method.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gpusmo.backend import ceil_div
from gpusmo.devices.cpu.exp_polynomial import compute_exp_constants, evaluate_polynomial
from gpusmo.devices.cpu.jit import jit
from gpusmo.devices.cpu.numba_builtins import allocate_zeros
from gpusmo.devices.cpu.numba_strips import QUAD_ROWS, STRIP_BYTES, VectorBuilder

_LANE_COUNT = STRIP_BYTES // 4  # of float32 values
_EXP_VECTOR_BYTES = 2 * STRIP_BYTES  # several registers, which hides the latency of each
_CHUNK_VALUES = 1 << 13  # of left rows at a time, which stay in a core's L1 cache

_ceil_div = numba.njit(inline="always")(ceil_div)  # inlined, and so cached with its caller


def _emit_exp(builder: Any, z: Any) -> Any:
    """Emit the LLVM IR for the exponential of `z`, a vector of float32 or float64."""
    bits = 32 if z.type.element == ir.FloatType() else 64
    integer_type = ir.VectorType(ir.IntType(bits), z.type.count)
    constants = compute_exp_constants(bits)
    flags = ["contract"] if bits == 32 else []  # float64 equals `compute_float64_exp` bit for bit

    def make_constant(value: float) -> Any:
        return z.type([float(np.dtype(f"float{bits}").type(value))] * z.type.count)

    def emit_fma(a: Any, b: Any, c: Any) -> Any:
        return builder.fadd(builder.fmul(a, b, flags=flags), c, flags=flags)

    rounding_offset = make_constant(constants.rounding_offset)
    min_z, max_z = make_constant(constants.min_z), make_constant(constants.max_z)
    z = builder.select(builder.fcmp_ordered("<", z, min_z), min_z, z)
    z = builder.select(builder.fcmp_ordered(">", z, max_z), max_z, z)
    offset_k = emit_fma(z, make_constant(constants.inverse_ln2), rounding_offset)
    k = builder.fsub(offset_k, rounding_offset)
    r = emit_fma(k, make_constant(-constants.ln2_high), z)
    r = emit_fma(k, make_constant(-constants.ln2_low), r)
    coefficients = [make_constant(coefficient) for coefficient in constants.coefficients]
    exp_r = evaluate_polynomial(r, coefficients, builder.fmul, emit_fma)
    shift = integer_type([constants.mantissa_bits] * integer_type.count)
    power_of_two = builder.shl(builder.bitcast(offset_k, integer_type), shift)
    return builder.fmul(exp_r, builder.bitcast(power_of_two, z.type))


def _emit_exp_in_place(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
    array_type = signature.args[0]
    data = context.make_array(array_type)(context, builder, arguments[0]).data
    lane_count = 8 * _EXP_VECTOR_BYTES // array_type.dtype.bitwidth
    vector_type = ir.VectorType(context.get_value_type(array_type.dtype), lane_count)
    pointer = builder.bitcast(builder.gep(data, [arguments[1]]), vector_type.as_pointer())
    builder.store(_emit_exp(builder, builder.load(pointer, align=4)), pointer, align=4)


@intrinsic
def _apply_exp_to_vector(typing_context: Any, values: Any, start: Any) -> Any:
    """Apply exp in place to `_EXP_VECTOR_BYTES` of the flattened `values`, from index `start`."""
    return types.none(values, types.int64), _emit_exp_in_place


@jit()
def apply_exp(values: np.ndarray, column_count: int) -> None:
    """Apply exp in place to the first `column_count` columns of `values`."""
    lane_count = _EXP_VECTOR_BYTES // values.itemsize
    tail_length = column_count % lane_count
    tail_start = column_count - tail_length
    tail = allocate_zeros((lane_count,), values.dtype)
    for row in range(len(values)):
        for k in range(0, tail_start, lane_count):
            _apply_exp_to_vector(values, row * values.shape[1] + k)  # type: ignore[call-arg]
        if tail_length:
            for k in range(tail_length):
                tail[k] = values[row, tail_start + k]
            _apply_exp_to_vector(tail, 0)  # type: ignore[call-arg]
            for k in range(tail_length):
                values[row, tail_start + k] = tail[k]


def _emit_quad_sums(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Emit the body of `_compute_quad_sums`."""
    code = VectorBuilder(builder, _LANE_COUNT)
    strips, weights, points = (
        context.make_array(array_type)(context, builder, array).data
        for array_type, array in zip(signature.args, arguments[:3], strict=False)
    )
    quad = cgutils.unpack_tuple(builder, arguments[3])
    strip_count, column_count = arguments[4:]
    float32_type = ir.VectorType(ir.FloatType(), _LANE_COUNT)
    float64_type = ir.VectorType(ir.DoubleType(), _LANE_COUNT)
    sum_type = ir.VectorType(ir.DoubleType(), _LANE_COUNT // 4)  # one register
    accumulators = [cgutils.alloca_once_value(builder, sum_type(None)) for _ in quad]
    with cgutils.for_range(builder, strip_count) as strip:
        z_accumulators = [cgutils.alloca_once_value(builder, float32_type(None)) for _ in quad]
        with cgutils.for_range(builder, column_count) as column:
            index = builder.add(builder.mul(strip.index, column_count), column.index)
            left = code.load_element(strips, float32_type, index)
            for z, row in zip(z_accumulators, quad, strict=True):
                index = builder.add(builder.mul(row, column_count), column.index)
                right = code.load_element(points, float32_type.element, index)
                code.accumulate_term(z, code.multiply_lanes(code.broadcast_scalar(right), left))
        strip_weights = code.load_element(weights, float64_type, strip.index)
        zs = [builder.load(z) for z in z_accumulators]
        halves = [code.shuffle_lanes(zs[r], zs[r + 1], range(2 * _LANE_COUNT)) for r in (0, 2)]
        all_zs = code.shuffle_lanes(halves[0], halves[1], range(QUAD_ROWS * _LANE_COUNT))
        values = _emit_exp(builder, all_zs)
        for r, accumulator in enumerate(accumulators):
            row_lanes = range(r * _LANE_COUNT, (r + 1) * _LANE_COUNT)
            row_values = code.shuffle_lanes(values, values, row_lanes)
            terms = code.multiply_lanes(builder.fpext(row_values, float64_type), strip_weights)
            for lane in range(0, _LANE_COUNT, sum_type.count):
                lanes = range(lane, lane + sum_type.count)
                code.accumulate_term(accumulator, code.shuffle_lanes(terms, terms, lanes))
    sums = []
    for vector in map(builder.load, accumulators):
        while (half := vector.type.count // 2) > 0:
            low, high = (code.shuffle_lanes(vector, vector, range(k, k + half)) for k in (0, half))
            vector = builder.fadd(low, high)
        sums.append(builder.extract_element(vector, code.index_type(0)))
    return context.make_tuple(builder, signature.return_type, sums)


def _resolve_quad_sums_types(
    typing_context: Any,
    strips: Any,
    weights: Any,
    points: Any,
    quad: Any,
    strip_count: Any,
    column_count: Any,
) -> Any:
    return_type = types.UniTuple(types.float64, QUAD_ROWS)
    return return_type(strips, weights, points, quad, types.int64, types.int64), _emit_quad_sums


# Returns `weights @ exp(left @ points[row])` for each row in `quad`; `strips` holds `left`.
_compute_quad_sums: Any = intrinsic(_resolve_quad_sums_types)


@jit()
def add_radial_rows(
    sums: np.ndarray,
    points: np.ndarray,
    rows: np.ndarray,
    weights: np.ndarray,
    columns: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """Do `Backend.add_radial_rows` for the flattened `sums` from index `start` to `stop`."""
    sum_count = sums.shape[1]
    column_count = points.shape[1]
    max_strips = max(1, _CHUNK_VALUES // (column_count * _LANE_COUNT))
    strip_values = max_strips * column_count * _LANE_COUNT
    buffer = np.empty(strip_values + _LANE_COUNT, np.float32)
    # Aligned, so that no vector load straddles two cache lines.
    offset = -(np.int64(buffer.ctypes.data) // 4) % _LANE_COUNT
    strips = buffer[offset : offset + strip_values].reshape(max_strips, column_count, _LANE_COUNT)
    chunk_weights = np.empty(max_strips * _LANE_COUNT)
    for b in range(start // sum_count, _ceil_div(stop, sum_count)):
        first = max(0, start - b * sum_count)
        last = min(sum_count, stop - b * sum_count) - 1
        indices = columns[b % len(columns)]
        used_slots = np.flatnonzero((rows[b] >= 0) & (weights[b] != 0))
        for chunk_start in range(0, len(used_slots), len(chunk_weights)):
            row_count = min(len(chunk_weights), len(used_slots) - chunk_start)
            strip_count = _ceil_div(row_count, _LANE_COUNT)
            for k in range(strip_count * _LANE_COUNT):
                # Padding lanes repeat the last row, with weight 0.
                slot = used_slots[chunk_start + min(k, row_count - 1)]
                chunk_weights[k] = weights[b, slot] if k < row_count else 0.0
                for c in range(column_count):  # a left operand has its last two columns swapped
                    source = c if c < column_count - 2 else 2 * column_count - 3 - c
                    strips[k // _LANE_COUNT, c, k % _LANE_COUNT] = points[rows[b, slot], source]
            for j in range(first, last + 1, QUAD_ROWS):
                quad = (
                    indices[j],
                    indices[min(j + 1, last)],
                    indices[min(j + 2, last)],
                    indices[min(j + 3, last)],
                )
                if max(quad) < 0:
                    continue
                clamped_quad = max(0, quad[0]), max(0, quad[1]), max(0, quad[2]), max(0, quad[3])
                quad_sums = _compute_quad_sums(
                    strips, chunk_weights, points, clamped_quad, strip_count, column_count
                )
                for r in range(min(QUAD_ROWS, last + 1 - j)):
                    sums[b, j + r] += quad_sums[r] if quad[r] >= 0 else 0.0
