"""Computes parts of one batch's kernel matrix, tile by tile, and caches nothing.

A tile is the kernel of a *left* operand, which gives its rows, and a *right* one for its columns.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from itertools import accumulate, product
from typing import NamedTuple

import numpy as np
from scipy import sparse

from gpusmo.backend import Array, EnteringVariables, Entries, TileTarget, ceil_div
from gpusmo.gram.evaluator import BatchSamples
from gpusmo.gram.matrix import DType
from gpusmo.kernels.operand import Operand
from gpusmo.kernels.tiles import Tiler, split_range

_LEFT_OPERANDS_PER_GROUP = 4  # are prepared at a time, which bounds their copy
_MIN_TILE_LENGTH = 256  # of a tile's side that is shortened for the sake of threads or symmetry
_MIN_BLOCK_TILE_VALUES = 1 << 16  # of a tile that is shortened for the sake of threads [table-200k]
# On fewer samples, `ProductStrategy.store_gaussian` would not repay its compilation [mnist-5k].
_MIN_FUSED_STORE_SAMPLES = 5000
_TERMS_PER_READ = 12  # of a packed product, that cost as much as reading one value [mnist-60k]


class _LeftOperand(NamedTuple):
    rows: slice  # among the requested samples
    operand: Operand
    row_count: int  # of its tiles


class _ColumnRange(NamedTuple):
    """Consecutive columns of the batch's matrix, which are also consecutive in the operand."""

    first_column: int
    operand_start: int
    operand_stop: int


class TileSource:
    """Samples are indexed within the batch."""

    def __init__(self, batch: BatchSamples, dtype: DType, scratch_bytes: int) -> None:
        backend = batch.evaluator.backend
        strategy = batch.evaluator.get_product_strategy(dtype)
        self.backend = backend
        self.dtype = dtype
        self.column_count = len(batch)
        self.row_count = len(batch)  # a shard has more rows than columns
        # The number of full rows that may be held beside a tile.
        row_bytes = self.column_count * backend.get_itemsize(dtype)
        self.scratch_row_count = max(1, scratch_bytes // (2 * row_bytes))

        self._batch = batch
        # Starting or waking threads would take longer than a trivial matrix [points-400].
        is_trivial = backend.tuning.is_trivial(self.column_count**2, strategy.terms_per_value)
        self._thread_count = 1 if is_trivial else backend.thread_count
        self._tiler = Tiler(backend, strategy, scratch_bytes)
        self._block_tiler = Tiler(backend, strategy.get_unpacked_strategy(), scratch_bytes)
        self._operand = batch.evaluator.get_operand(dtype)
        self._fuses_store = (
            strategy.fuses_store
            and dtype == backend.xp.float32
            and len(batch.evaluator.order) >= _MIN_FUSED_STORE_SAMPLES
        )
        self._span_edges = [0, *accumulate(stop - start for start, stop in batch.spans)]
        # Each sample's row in the operand, or None if that equals its index.
        is_identity = batch.spans == [(0, self.column_count)]
        self._operand_rows = None if is_identity else backend.asarray(batch.samples)

    def get_prepared_rows(self) -> Array:
        """Return the prepared rows of the batch's samples, which must be dense."""
        values = self._operand.values
        if self._operand_rows is None:
            return values[: self.column_count, :]
        return self.backend.take(values, self._operand_rows)

    def select_operand(self, samples: np.ndarray) -> Operand:
        """Return the prepared rows of `samples`, which are indices on the host."""
        operand_rows = self.backend.asarray(self._batch.samples[samples])
        return self._operand.take_rows(self.backend, operand_rows)

    # Full-length rows

    def compute_rows(self, samples: np.ndarray) -> Array:
        """Return `K[samples]`."""
        rows = self.backend.empty((len(samples), self.column_count), self.dtype)
        self.write_rows(samples, rows, np.arange(len(samples)))
        return rows

    def write_rows(self, samples: np.ndarray, matrix: Array, slots: np.ndarray) -> None:
        """Set `matrix[slots] = K[samples]`."""
        device_slots = self.backend.asarray(slots)

        def write_tile(left: _LeftOperand, columns: slice, right: Operand) -> None:
            self._store_tile(left, right, TileTarget(matrix, device_slots[left.rows], columns))

        groups = self._generate_left_operands(samples)
        self._process_tiles(groups, write_tile, is_any_width=self._fuses_store)

    def write_full_matrix(self, matrix: Array, caches_span_blocks: bool) -> None:
        """Write K into the leading corner of `matrix`, computing only its upper half.

        Each span's diagonal block is the same in other batches. With `caches_span_blocks`, the
        evaluator stores it for them.
        """
        span_blocks = self._batch.evaluator.span_blocks
        itemsize = self.backend.get_itemsize(self.dtype)
        # Thin bands waste less on the diagonal, and tall ones make faster products.
        max_band_height = max(2 * _MIN_TILE_LENGTH, self._tiler.rows_per_tile)
        band_height = max(_MIN_TILE_LENGTH, min(self.column_count // 256 * 32, max_band_height))
        for index, span in enumerate(self._batch.spans):
            span_rows = slice(*self._span_edges[index : index + 2])
            cached_block = span_blocks.get((span, itemsize))
            # Other threads decide what is cached, and BLAS might round a taller band differently.
            is_one_band = cached_block is not None and self._fuses_store
            height = self.column_count if is_one_band else band_height
            for start in range(span_rows.start, span_rows.stop, height):
                band = slice(start, min(start + height, span_rows.stop))
                self._write_band(matrix, band, start if cached_block is None else span_rows.stop)
            if cached_block is not None:
                matrix[span_rows, span_rows] = cached_block
            elif caches_span_blocks:
                block = matrix[span_rows, span_rows]
                span_blocks[span, itemsize] = self.backend.xp.asarray(block, copy=True)

    def compute_product(self, weights: Array, samples: np.ndarray) -> Array:
        """Return `weights @ K[samples]` in float64. `weights` has a row for each problem."""
        backend = self.backend
        is_linear = self._tiler.strategy.kernel.is_linear
        result = backend.zeros((weights.shape[0], self.column_count), backend.xp.float64)

        def add_tile(left: _LeftOperand, columns: slice, right: Operand) -> None:
            tile = self._tiler.compute_tile(left.operand, right)
            view = result[:, columns]
            view += tile if is_linear else backend.multiply_in_float64(weights[:, left.rows], tile)

        if is_linear:
            self._process_tiles(self._generate_weighted_sums(weights, samples), add_tile)
        else:
            self._process_tiles(self._generate_left_operands(samples), add_tile)
        return result

    def _write_band(self, matrix: Array, band: slice, first_column: int) -> None:
        """Write the rows `band` from `first_column` on, and mirror what lies right of the band."""

        def write_tile(left: _LeftOperand, columns: slice, right: Operand) -> None:
            rows = slice(band.start + left.rows.start, band.start + left.rows.stop)
            self._store_tile(left, right, TileTarget(matrix, rows, columns, band.stop))

        if first_column < self.column_count:
            groups = self._generate_left_operands(np.arange(band.start, band.stop))
            self._process_tiles(groups, write_tile, first_column, is_any_width=self._fuses_store)

    def _store_tile(self, left: _LeftOperand, right: Operand, target: TileTarget) -> None:
        if self._fuses_store:
            self._tiler.strategy.store_gaussian(left.operand.values, right, target)
        else:
            self._tiler.store_tile(left.operand, right, target)

    def _generate_left_operands(self, samples: np.ndarray) -> Iterator[list[_LeftOperand]]:
        """Yield the left operands of `samples`, a group at a time."""
        tiler = self._tiler
        row_slices = [
            slice(start, min(start + tiler.rows_per_tile, len(samples)))
            for start in range(0, len(samples), tiler.rows_per_tile)
        ]
        for first in range(0, len(row_slices), _LEFT_OPERANDS_PER_GROUP):
            yield [
                _LeftOperand(
                    rows,
                    tiler.make_left_operand(self.select_operand(samples[rows])),
                    rows.stop - rows.start,
                )
                for rows in row_slices[first : first + _LEFT_OPERANDS_PER_GROUP]
            ]

    def _generate_weighted_sums(
        self, weights: Array, samples: np.ndarray
    ) -> Iterator[list[_LeftOperand]]:
        """Yield `weights @ X[samples]` in parts. Their linear kernels sum to `weights @ K`."""
        backend = self.backend
        for start, stop in split_range(len(samples), 16 * self._tiler.rows_per_tile):
            values = self.select_operand(samples[start:stop]).values
            if sparse.issparse(values):
                sums = sparse.csr_matrix(backend.to_host(weights[:, start:stop])) @ values
                sums = sums.astype(values.dtype)
            else:
                sums = backend.xp.astype(weights[:, start:stop] @ values, values.dtype)
            operand = self._tiler.make_left_operand(Operand(sums))
            yield [_LeftOperand(slice(start, stop), operand, weights.shape[0])]

    def _process_tiles(
        self,
        groups: Iterator[list[_LeftOperand]],
        process_tile: Callable[[_LeftOperand, slice, Operand], None],
        first_column: int = 0,
        *,
        is_any_width: bool = False,
    ) -> None:
        """Call `process_tile(left, columns, right)` for each tile. Threads get disjoint columns.

        With `is_any_width`, tiles need not fit the scratch, and only idle threads divide them.
        """
        for group in groups:

            def process_columns(part: _ColumnRange, group: list[_LeftOperand] = group) -> None:
                first, start, stop = part
                right = self._operand.slice_rows(start, stop)
                for left in group:
                    process_tile(left, slice(first, first + stop - start), right)

            if is_any_width:
                row_count = sum(left.row_count for left in group)
                parts = self._split_columns_by_load(first_column, row_count)
            else:
                parts = self._split_columns(first_column, group[0].row_count)
            self.backend.map(process_columns, parts)

    def _split_columns(self, first_column: int, row_count: int) -> list[_ColumnRange]:
        """Split the columns from `first_column` on, for tiles of `row_count` rows."""
        columns_per_thread = ceil_div(self.column_count - first_column, self._thread_count)
        max_columns = min(
            max(_MIN_TILE_LENGTH, columns_per_thread), self._tiler.get_column_count(row_count)
        )
        return [
            _ColumnRange(column + start, operand_start + start, operand_start + stop)
            for column, operand_start, operand_stop in self._map_columns(
                first_column, self.column_count
            )
            for start, stop in split_range(operand_stop - operand_start, max_columns)
        ]

    def _split_columns_by_load(self, first_column: int, row_count: int) -> list[_ColumnRange]:
        """Split the columns from `first_column` on, for the threads that are idle."""
        return [
            part
            for start, stop in self._split_product(row_count, self.column_count - first_column)
            for part in self._map_columns(first_column + start, first_column + stop)
        ]

    def _map_columns(self, start: int, stop: int) -> Iterator[_ColumnRange]:
        """Yield the part of the columns from `start` to `stop` that lies in each span."""
        edges = self._span_edges
        for index in range(bisect_right(edges, start) - 1, bisect_left(edges, stop)):
            first, end = max(start, edges[index]), min(stop, edges[index + 1])
            offset = self._batch.spans[index][0] - edges[index]
            if first < end:
                yield _ColumnRange(first, first + offset, end + offset)

    # Blocks, with other rows and columns for each problem

    def compute_block(self, rows: Array, columns: Array) -> Array:
        """Return `K[rows[p], columns[p]]` for each problem p."""
        shape = *rows.shape, columns.shape[1]
        parts = self._split_block(*shape)
        if len(parts) == 1:
            tile = self._compute_block_tile(rows, columns, *parts[0])
            return self.backend.xp.reshape(tile, shape)
        values = self.backend.empty(shape, self.dtype)

        def write_tile(part: tuple[slice, slice]) -> None:
            values[*part, :] = self._compute_block_tile(rows, columns, *part)

        self.backend.map(write_tile, parts)
        return values

    def fill_block(
        self, block: Array, entering: EnteringVariables, only_entering: bool = False
    ) -> None:
        """Implement `KernelMatrix.fill_block`.

        With `only_entering`, only the values between two entering variables are written.
        """
        backend = self.backend
        xp = backend.xp
        problem_count, entering_count = entering.samples.shape
        # `value_rows` has each slot's row in the computed values, flattened over all problems.
        if only_entering:
            row_samples = entering.samples
            value_rows = entering.entering_indices
        else:
            row_samples = entering.slot_samples
            flat_rows = backend.arange(problem_count * row_samples.shape[1])
            value_rows = xp.reshape(flat_rows, row_samples.shape)
        value_columns = backend.arange(entering_count)[None, :]
        parts = self._split_block(problem_count, row_samples.shape[1], entering_count)

        def write_tile(part: tuple[slice, slice]) -> None:
            problems, rows = part
            tile = self._compute_block_tile(row_samples, entering.samples, problems, rows)
            tile = xp.reshape(tile, (-1, entering_count))
            if len(parts) == 1:
                backend.fill_block(block, entering, Entries(tile, value_rows, value_columns))
                return
            # Each tile is written while it is still in the CPU cache.
            first_row = problems.start * row_samples.shape[1] + rows.start
            tile_rows = value_rows[problems, :] - first_row
            tile_rows = xp.where((tile_rows >= 0) & (tile_rows < tile.shape[0]), tile_rows, -1)
            tile_entering = EnteringVariables(*(array[problems, :] for array in entering))
            entries = Entries(tile, tile_rows, value_columns)
            backend.fill_block(block[problems, ...], tile_entering, entries)

        backend.map(write_tile, parts)

    def _split_block(
        self, problem_count: int, row_count: int, column_count: int
    ) -> list[tuple[slice, slice]]:
        """Return each tile's problems and rows: all rows of some problems, or some rows of one."""
        tiler = self._block_tiler
        if tiler.strategy.is_packed:
            rows_per_tile = tiler.rows_per_tile
            problems_per_tile = 1
        else:  # a row's memory is that of its kernel values or of its prepared copy
            values_per_row = max(column_count, tiler.strategy.column_count)
            rows_per_tile = max(1, 2 * tiler.values_per_tile // values_per_row)
            problems_per_tile = max(1, rows_per_tile // row_count)
            if problem_count == 1 and row_count * values_per_row >= 2 * _MIN_BLOCK_TILE_VALUES:
                # Equally many tiles for each thread, since no other problem keeps them busy.
                tile_count = self._thread_count * ceil_div(
                    row_count, self._thread_count * rows_per_tile
                )
                min_rows = ceil_div(_MIN_BLOCK_TILE_VALUES, values_per_row)
                rows_per_tile = min(rows_per_tile, max(min_rows, ceil_div(row_count, tile_count)))
        ranges = product(
            split_range(problem_count, problems_per_tile), split_range(row_count, rows_per_tile)
        )
        return [(slice(*problems), slice(*rows)) for problems, rows in ranges]

    def _compute_block_tile(
        self, row_samples: Array, column_samples: Array, problems: slice, rows: slice
    ) -> Array:
        tiler = self._block_tiler
        problem_key = problems.start if tiler.strategy.is_packed else problems
        left = self._take_operand(row_samples[problem_key, rows])
        is_symmetric = row_samples is column_samples and rows == slice(0, row_samples.shape[1])
        right = left if is_symmetric else self._take_operand(column_samples[problem_key, :])
        left, right = tiler.make_left_operand(left), tiler.make_right_operand(right)
        if not (self._fuses_store and tiler.strategy.fuses_store):
            return tiler.compute_tile(left, right)
        return self._compute_fused_tile(
            left, right, rows.stop - rows.start, column_samples.shape[1]
        )

    def _compute_fused_tile(
        self, left: Operand, right: Operand, row_count: int, column_count: int
    ) -> Array:
        """Return K between `left` and `right`, whose columns any idle threads divide."""
        backend = self.backend
        strategy = self._block_tiler.strategy
        tile = backend.empty((row_count, column_count), self.dtype)

        def write_columns(bounds: tuple[int, int]) -> None:
            target = TileTarget(tile, slice(0, row_count), slice(*bounds))
            strategy.store_gaussian(left.values, right.slice_rows(*bounds), target)

        backend.map(write_columns, self._split_product(row_count, column_count))
        return tile

    def _split_product(self, row_count: int, column_count: int) -> list[tuple[int, int]]:
        term_count = row_count * column_count * self._tiler.strategy.terms_per_value
        return self.backend.split_work(column_count, term_count // _TERMS_PER_READ)

    def _take_operand(self, samples: Array) -> Operand:
        """Return the prepared rows of `samples`, which are indices on the device."""
        if self._operand_rows is not None:
            samples = self.backend.take(self._operand_rows, samples)
        return self._operand.take_rows(self.backend, samples)
