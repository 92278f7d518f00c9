"""The micro-kernel of the packed product `left @ right.T`, which skips the zeros of `right`.

The left operand is cut into *strips* of a few rows, stored by column. One step multiplies a
strip's column by a value of the right operand, with all sums in registers. That runs at the rate
of a dense product, on the stored values only, and does not slow down for thin operands.

The right operand is read in *quads* of four rows. The four share one list of columns, and so
share each load from the strip.

Two int16 columns are passed as one int32. x86 multiplies the halves of two such pairs and adds both
products in one instruction, PMADDWD, whose pattern LLVM recognises.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic

from gpusmo.devices.cpu.jit import jit
from gpusmo.devices.cpu.numba_builtins import minimum

QUAD_ROWS = 4
# Four vectors of sums, and one of factors, must fit the registers of the CPU that Numba compiles
# for. Its disk cache is keyed by the same features.
_CPU_FEATURES = vars(config)["CPU_FEATURES"]
if _CPU_FEATURES is None:
    _CPU_FEATURES = binding.get_host_cpu_features().flatten()
STRIP_BYTES = 128 if "+avx512f" in _CPU_FEATURES else 64  # of one column of a strip
PARTIAL_SUM_TERMS = 64  # partial sums have several times less rounding error than one long sum
_QUADS_PER_BLOCK = 16  # these stay in the cache while every strip passes over them
_PREFETCH_DISTANCE = 2048  # in values


class VectorBuilder:
    """Emits LLVM IR on portable vector types, of floats or, if `is_integer`, of int16 pairs.

    LLVM's loop vectoriser would not keep the sums in registers across an outer loop.
    """

    def __init__(self, builder: Any, lane_count: int, is_integer: bool = False) -> None:
        self.builder = builder
        self.lane_count = lane_count
        self.is_integer = is_integer
        self.index_type = ir.IntType(64)

    def compute_index(self, value: Any, factor: int, offset: int) -> Any:
        """Return `value * factor + offset`."""
        product = self.builder.mul(value, self.index_type(factor))
        return self.builder.add(product, self.index_type(offset))

    def load_element(self, pointer: Any, element_type: Any, index: Any) -> Any:
        """Return element `index` of `pointer`, read as an array of `element_type`."""
        pointer = self.builder.bitcast(pointer, element_type.as_pointer())
        return self.builder.load(self.builder.gep(pointer, [index]), align=4)

    def shuffle_lanes(self, first: Any, second: Any, lanes: Sequence[int]) -> Any:
        """Return these `lanes` of the concatenation of `first` and `second`."""
        mask = ir.VectorType(ir.IntType(32), len(lanes))(list(lanes))
        return self.builder.shuffle_vector(first, second, mask)

    def broadcast_scalar(self, value: Any) -> Any:
        """Return a vector with `value` in every lane."""
        zeros = ir.VectorType(value.type, self.lane_count)(None)
        vector = self.builder.insert_element(zeros, value, self.index_type(0))
        return self.shuffle_lanes(vector, vector, [0] * self.lane_count)

    def multiply_lanes(self, first: Any, second: Any) -> Any:
        """Return each lane's product: of two floats, or the dot product of two int16 pairs."""
        builder = self.builder
        if not self.is_integer:
            return builder.fmul(first, second, flags=["contract"])
        int16_count = 2 * self.lane_count
        int16_type, int32_type = (ir.VectorType(ir.IntType(bits), int16_count) for bits in (16, 32))
        products = builder.mul(
            *(builder.sext(builder.bitcast(v, int16_type), int32_type) for v in (first, second))
        )
        even, odd = (
            self.shuffle_lanes(products, products, range(k, int16_count, 2)) for k in (0, 1)
        )
        return builder.add(even, odd)

    def accumulate_term(self, accumulator: Any, term: Any) -> None:
        """Add `term` to the vector at the pointer `accumulator`."""
        builder = self.builder
        previous = builder.load(accumulator)
        if self.is_integer:
            builder.store(builder.add(previous, term), accumulator)
        else:
            builder.store(builder.fadd(previous, term, flags=["contract"]), accumulator)


class _MicroKernelBuilder(VectorBuilder):
    """Emits the product of a quad with the first of `part_count` equal parts of a strip's rows."""

    def __init__(
        self, context: Any, builder: Any, signature: Any, arguments: Any, part_count: int
    ) -> None:
        self._part_count = part_count
        self._strip, self._indptr, self._columns, self._values, self._output = (
            context.make_array(array_type)(context, builder, array).data
            for array_type, array in zip(signature.args, arguments[:5], strict=False)
        )
        dtype = signature.args[0].dtype
        lane_count = STRIP_BYTES * 8 // dtype.bitwidth // part_count
        super().__init__(builder, lane_count, is_integer=dtype == types.int32)
        self._vector_type = ir.VectorType(context.get_value_type(dtype), lane_count)

    def emit_product(self, factor: Any, position: Any) -> None:
        """Store `factor` times the product. `position` is (quad, offset, stride)."""
        builder = self.builder
        quad, offset, stride = cgutils.unpack_tuple(builder, position)
        sums = self._sum_entries(quad)
        factors = self.broadcast_scalar(factor)
        if self.is_integer:
            sums = [builder.sitofp(vector, factors.type) for vector in sums]
        self._store_transposed([builder.fmul(vector, factors) for vector in sums], offset, stride)

    def _prefetch_values(self, index: Any) -> None:
        builder = self.builder
        pointer = builder.gep(self._values, [index])
        int32 = ir.IntType(32)
        function_type = ir.FunctionType(ir.VoidType(), [pointer.type, int32, int32, int32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, [pointer, int32(0), int32(2), int32(1)])  # read data, into L2

    def _sum_entries(self, quad: Any) -> list[Any]:
        """Return the strip's products with the rows of `quad`."""
        builder = self.builder
        index_type, vector_type = self.index_type, self._vector_type
        start, stop = (
            self.load_element(self._indptr, index_type, self.compute_index(quad, 1, k))
            for k in (0, 1)
        )
        sums = self._allocate_sums()
        block_terms = 1 << 31 if self.is_integer else PARTIAL_SUM_TERMS  # integer sums are exact
        with cgutils.for_range_slice(builder, start, stop, index_type(block_terms)) as (first, _):
            partial_sums = self._allocate_sums()
            end = self.compute_index(first, 1, block_terms)
            end = builder.select(builder.icmp_signed("<", end, stop), end, stop)
            with cgutils.for_range(builder, end, start=first) as entry:
                column = self.load_element(self._columns, ir.IntType(32), entry.index)
                index = self.compute_index(builder.zext(column, index_type), self._part_count, 0)
                strip_column = self.load_element(self._strip, vector_type, index)
                index = self.compute_index(entry.index, QUAD_ROWS, _PREFETCH_DISTANCE)
                self._prefetch_values(index)
                for r, partial_sum in enumerate(partial_sums):
                    index = self.compute_index(entry.index, QUAD_ROWS, r)
                    value = self.load_element(self._values, vector_type.element, index)
                    products = self.multiply_lanes(self.broadcast_scalar(value), strip_column)
                    self.accumulate_term(partial_sum, products)
            for accumulator, partial_sum in zip(sums, partial_sums, strict=True):
                self.accumulate_term(accumulator, builder.load(partial_sum))
        return [builder.load(accumulator) for accumulator in sums]

    def _allocate_sums(self) -> list[Any]:
        zeros = self._vector_type(None)
        return [cgutils.alloca_once_value(self.builder, zeros) for _ in range(QUAD_ROWS)]

    def _store_transposed(self, sums: list[Any], offset: Any, stride: Any) -> None:
        """Write lane l of `sums[r]` to the output's flat index `offset + l * stride + r`."""
        builder = self.builder
        lane_count = self.lane_count
        halves = [self.shuffle_lanes(sums[r], sums[r + 1], range(2 * lane_count)) for r in (0, 2)]
        order = [r * lane_count + lane for lane in range(lane_count) for r in range(QUAD_ROWS)]
        transposed = self.shuffle_lanes(halves[0], halves[1], order)
        for lane in range(lane_count):
            lanes = range(QUAD_ROWS * lane, QUAD_ROWS * (lane + 1))
            row = self.shuffle_lanes(transposed, transposed, lanes)
            index = builder.add(offset, self.compute_index(stride, lane, 0))
            pointer = builder.gep(self._output, [index])
            builder.store(row, builder.bitcast(pointer, row.type.as_pointer()), align=4)


def _define_micro_kernel(part_count: int) -> Any:
    """Return an intrinsic that multiplies a quad by the first of `part_count` parts of a strip.

    With `position` = (quad, offset, stride), `output.flat[offset + lane * stride + r]` becomes
    `factor` times the dot product of the strip's row `lane` with the quad's row r.
    """

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        kernel = _MicroKernelBuilder(context, builder, signature, arguments, part_count)
        kernel.emit_product(*arguments[5:])

    def resolve_types(
        typing_context: Any,
        strip: Any,
        indptr: Any,
        columns: Any,
        values: Any,
        output: Any,
        factor: Any,
        position: Any,
    ) -> Any:
        position = types.UniTuple(types.int64, 3)
        return types.none(strip, indptr, columns, values, output, factor, position), emit_code

    return intrinsic(resolve_types)


_multiply_full_strip = _define_micro_kernel(1)
_multiply_half_strip = _define_micro_kernel(2)


@jit()
def multiply_strips(
    strips: np.ndarray,
    row_count: int,
    indptr: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    output: np.ndarray,
    factor: float,
    start_quad: int,
    stop_quad: int,
) -> None:
    """Write to `output` `factor` times the product of `row_count` left rows with a range of quads.

    `strips` is (strips, columns, lanes). `indptr` divides the entries among the quads.
    """
    stride = output.shape[1]
    lane_count = strips.shape[2]
    for block_start in range(start_quad, stop_quad, _QUADS_PER_BLOCK):
        for k in range(len(strips)):
            strip = strips[k]
            strip_offset = k * lane_count * stride
            is_half_empty = 2 * row_count <= (2 * k + 1) * lane_count
            for quad in range(block_start, minimum(block_start + _QUADS_PER_BLOCK, stop_quad)):
                position = quad, strip_offset + (quad - start_quad) * QUAD_ROWS, stride
                if is_half_empty:
                    _multiply_half_strip(strip, indptr, columns, values, output, factor, position)
                else:
                    _multiply_full_strip(strip, indptr, columns, values, output, factor, position)
