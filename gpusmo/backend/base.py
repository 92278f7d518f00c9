"""The interface of a device: the operations that the solver needs beyond the array API.

They are written here in the array API itself, for any library whose arrays are mutable through
views. That is their specification: the devices override them with fast ones, under the same tests.
Indices are int64.
"""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from gpusmo.backend.strategy import SolverStrategy
from gpusmo.backend.tuning import Tuning

# An array of the back end's library, on its device. NumPy's type stands for CuPy's too, which has
# the same interface and no type stubs.
type Array = np.ndarray[tuple[Any, ...], np.dtype[Any]]

# Up to this many rows of weights, casting a tile to float64 costs more than the product itself.
_MAX_THIN_PRODUCT_ROWS = 8
# A pair step costs `Tuning.pair_step_seconds` on a working set of the reference size. Its fixed
# cost equals that of `_PAIR_STEP_OVERHEAD` more variables.
_PAIR_STEP_REFERENCE_SIZE = 1280
_PAIR_STEP_OVERHEAD = 128
# Pair steps times variables in one subproblem: about 0.3 s, so that Ctrl-C is handled promptly.
_MAX_SUBPROBLEM_WORK = 1 << 29


class DifferenceTerm(IntEnum):
    """The term that one column of two rows contributes. Compiled loops use the integer values."""

    SQUARED = 0  # (x - y)^2
    ABSOLUTE = 1  # |x - y|
    CHI_SQUARED = 2  # (x - y)^2 / (x + y), or 0 if both are 0


class Spans(NamedTuple):
    """Consecutive ranges of rows: span s is `range(edges[s], edges[s + 1])`."""

    edges: list[int]
    device_edges: Array


class Entries(NamedTuple):
    """The values `source[rows[b, r], columns[b, c]]` of each problem b.

    All problems share `columns` if it has only one row.
    """

    source: Array
    rows: Array
    columns: Array


class EnteringVariables(NamedTuple):
    """The variables that enter each problem's working set. The sample index -1 means none."""

    slots: Array  # (problems, entering): their positions in the working set
    samples: Array  # (problems, entering): their sample indices
    slot_samples: Array  # (problems, working set size): the sample in every slot, after they enter
    # (problems, working set size): the slot's index in the flattened `slots`, or -1 if it has none.
    entering_indices: Array


class TileTarget(NamedTuple):
    """The part `matrix[rows, columns]` of a contiguous matrix.

    Columns from `first_mirrored_column` on are also written transposed, which needs `rows` to be a
    slice.
    """

    matrix: Array
    rows: slice | Array
    columns: slice
    first_mirrored_column: int | None = None


class Backend(ABC):
    """An array library `xp` on one `device`, with that device's threads and memory.

    A device's solver operations and dense product are registered with `create_solver_operations`
    and `create_dense_strategy`, since their types belong to packages above this one.
    """

    name: str
    thread_count = 1
    tuning = Tuning()
    strategy = SolverStrategy()
    is_host = True  # whether its arrays are in the host's memory
    has_float32_products = True  # whether a product of float32 matrices uses their full precision
    exp_error = 1.0  # of float32's `exp`, in unit roundoffs: a quarter of its largest error

    def __init__(self, xp: Any, device: Any) -> None:
        self.xp = xp
        self.device = device
        self.chunk_values = self.tuning.tile_values  # of raw data that one thread takes at a time
        self._cached_arange: Array | None = None

    # Execution

    @contextmanager
    def activate_device(self) -> Iterator[None]:
        """Hold the device's resources for the duration of one fit or prediction."""
        try:
            with np.errstate(all="ignore"):  # overflow is detected by checking the results
                yield
        finally:
            self._cached_arange = None

    def map[Item, Result](
        self, function: Callable[[Item], Result], items: Sequence[Item]
    ) -> list[Result]:
        """Apply `function` to independent `items`, concurrently where that is faster."""
        return [function(item) for item in items]

    def split_work(self, length: int, value_count: int) -> list[tuple[int, int]]:
        """Split `range(length)` into items for `map`, which read `value_count` values in all.

        The ranges may depend on how many threads are idle, so no result may depend on them.
        """
        return [(0, length)]

    def raise_if_cancelled(self) -> None:  # noqa: B027
        """Raise if another task of this fit or prediction has failed or been interrupted."""

    def load_loops(self) -> None:  # noqa: B027
        """Prepare for a job that uses compiled loops. Raise `MemoryError` if they cannot load."""

    # Memory

    @abstractmethod
    def get_free_bytes(self) -> int:
        """Return the free physical memory of the device."""

    def get_usable_bytes(self) -> int:
        """Return the free memory that the process's limit on address space lets arrays take."""
        return self.get_free_bytes()

    def reclaim_memory(self) -> None:  # noqa: B027
        """Prepare to retry after a `MemoryError`: release the idle memory that allocators hold."""

    def bypass_memory_pool(self) -> AbstractContextManager[Any]:
        """Return a context for allocating large buffers, and arrays that outlive the job."""
        return nullcontext()

    # The cost of pair steps

    def get_pair_step_limit(self, problem_count: int, working_set_size: int) -> int:
        """Return the maximum pair steps in one subproblem, which Ctrl-C cannot interrupt."""
        return max(_MAX_SUBPROBLEM_WORK // (working_set_size + 512), working_set_size)

    def estimate_pair_step_seconds(self, problem_count: int, working_set_size: int) -> float:
        """Return the time in which `problem_count` problems take one step, divided among them."""
        reference_work = _PAIR_STEP_REFERENCE_SIZE + _PAIR_STEP_OVERHEAD
        relative_work = (working_set_size + _PAIR_STEP_OVERHEAD) / reference_work
        return relative_work * self.tuning.pair_step_seconds

    # Transferring and creating arrays

    def asarray(self, array: Any, dtype: Any = None) -> Array:
        return self.xp.asarray(array, dtype=dtype, device=self.device)

    @abstractmethod
    def upload_data(self, data: Any) -> Array:
        """Return the user's dense `data` on this device. It may be on the host or on any GPU."""

    def to_host(self, array: Array) -> np.ndarray:
        return np.from_dlpack(array, device="cpu", copy=True)

    def read_rows(self, matrices: Sequence[Array], rows: np.ndarray) -> list[np.ndarray]:
        """Copy the same `rows` of several float64 or int64 `matrices` to the host."""
        return [self.to_host(self.take(matrix, self.asarray(rows))) for matrix in matrices]

    def read_entries(
        self, mask: Array, matrices: Sequence[Array]
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        """Return on the host the row of each true entry of `mask`, and its values in `matrices`."""
        flat_indices = np.flatnonzero(self.to_host(mask))
        flat_matrices = [self.xp.reshape(matrix, (-1, 1)) for matrix in matrices]
        entries = self.read_rows(flat_matrices, flat_indices)
        return flat_indices // mask.shape[1], [column[:, 0] for column in entries]

    def empty(self, shape: int | tuple[int, ...], dtype: Any) -> Array:
        return self.xp.empty(shape, dtype=dtype, device=self.device)

    def zeros(self, shape: int | tuple[int, ...], dtype: Any) -> Array:
        return self.xp.zeros(shape, dtype=dtype, device=self.device)

    def arange(self, stop: int) -> Array:
        """Return the integers below `stop`, as a view of a cache that must not be written to."""
        cached = self._cached_arange
        if cached is None or cached.shape[0] < stop:
            cached = self._cached_arange = self.asarray(np.arange(2 * stop))
        return cached[:stop]

    def get_itemsize(self, dtype: Any) -> int:
        """Return the bytes in one value of `dtype`, which is float32 or a 64-bit type."""
        return 4 if dtype == self.xp.float32 else 8

    # Operations that the array API lacks

    def take(self, array: Array, indices: Array) -> Array:
        """Return `array[indices]`: entries or rows of `array`, for `indices` of any shape."""
        rows = self.xp.take(array, self.xp.reshape(indices, (-1,)), axis=0)
        return self.xp.reshape(rows, indices.shape + array.shape[1:])

    def put(self, array: Array, indices: Array, values: Array | float) -> None:
        """Set `array[indices] = values`. Where an index repeats, any of its values may be kept."""
        xp = self.xp
        rows = xp.broadcast_to(self.asarray(values, array.dtype), indices.shape + array.shape[1:])
        rows = xp.reshape(rows, (-1, *array.shape[1:]))
        indices = xp.reshape(indices, (-1,))
        # The array API has no scatter, so each destination searches `indices` for its source.
        order = xp.argsort(indices)
        destinations = self.arange(array.shape[0])
        positions = xp.searchsorted(xp.take(indices, order), destinations)
        sources = xp.take(order, xp.where(positions < indices.shape[0], positions, 0))
        is_written = xp.take(indices, sources) == destinations
        is_written = xp.reshape(is_written, (-1,) + (1,) * (array.ndim - 1))
        array[...] = xp.where(is_written, xp.take(rows, sources, axis=0), array)

    def grow_blocks(self, blocks: Array, size: int, capacity: int) -> Array:
        """Return square blocks of zeros with `capacity` rows, and the leading `size` copied."""
        grown = self.zeros((blocks.shape[0], capacity, capacity), blocks.dtype)
        grown[:, :size, :size] = blocks[:, :size, :size]
        return grown

    def store_tile(self, tile: Array, target: TileTarget) -> None:
        """Write `tile` to `target`."""
        matrix, rows, columns, first_mirrored_column = target
        if not isinstance(rows, slice):
            self.put(matrix[:, columns], rows, tile)
            return
        matrix[rows, columns] = tile
        if first_mirrored_column is not None and first_mirrored_column < columns.stop:
            start = max(first_mirrored_column, columns.start)
            matrix[start : columns.stop, rows] = tile[:, start - columns.start :].mT

    def sum_by_index(self, indices: Array, values: Array, length: int) -> Array:
        """Return, for each index below `length`, the sum of its `values`. Both arrays are flat."""
        matches = indices[:, None] == self.arange(length)
        return self.xp.sum(self.xp.where(matches, values[:, None], 0.0), axis=0)

    def apply_elementwise(self, function_name: str, array: Array) -> Array:
        """Return an element-wise function of `array`, which may be overwritten."""
        return getattr(self.xp, function_name)(array)

    def multiply_in_float64(self, weights: Array, tile: Array) -> Array:
        """Return `weights @ tile` with float64 `weights` and sums, whatever the tile's dtype."""
        xp = self.xp
        if tile.dtype == xp.float64 or weights.shape[0] > _MAX_THIN_PRODUCT_ROWS:
            return weights @ xp.astype(tile, xp.float64, copy=False)
        return self._multiply_without_cast(weights, tile)

    def _multiply_without_cast(self, weights: Array, tile: Array) -> Array:
        """Return `weights @ tile` in float64, without making a float64 copy of `tile`."""
        product = self.zeros((weights.shape[0], tile.shape[1]), self.xp.float64)
        rows = self.xp.broadcast_to(self.arange(tile.shape[0])[None, :], weights.shape)
        columns = self.arange(tile.shape[1])[None, :]
        self.add_rows(product, Entries(tile, rows, columns), weights)
        return product

    def add_rows(self, sums: Array, entries: Entries, weights: Array) -> None:
        """Add `weights[b] @ entries[b]` to `sums[b]` for each problem b, in float64.

        Rows and columns with index -1, and rows with weight 0, are skipped.
        """
        source, rows, columns = entries
        self._add_weighted_values(
            sums, source[rows[:, :, None], columns[:, None, :]], entries, weights
        )

    def add_radial_rows(self, sums: Array, entries: Entries, weights: Array) -> None:
        """Do `add_rows` on the RBF kernel's matrix, whose values are computed and never stored.

        `entries.source` holds the prepared rows; see `kernels.product_strategy`. The CPU takes only
        float32.
        """
        xp = self.xp
        points, rows, columns = entries
        left = self.take(points, rows)
        left = xp.concat([left[..., :-2], xp.flip(left[..., -2:], axis=-1)], axis=-1)
        values = xp.exp(left @ self.take(points, columns).mT)
        self._add_weighted_values(sums, values, entries, weights)

    def _add_weighted_values(
        self, sums: Array, values: Array, entries: Entries, weights: Array
    ) -> None:
        """Finish `add_rows`, given the (problems, rows, columns) `values` of `entries`."""
        xp = self.xp
        is_row_used = (entries.rows >= 0) & (weights != 0)
        is_used = is_row_used[:, :, None] & (entries.columns >= 0)[:, None, :]
        terms = weights[:, :, None] * xp.astype(values, xp.float64)
        # Unlike `sum`, this fixes the order of the additions.
        sums += xp.cumulative_sum(xp.where(is_used, terms, 0.0), axis=1)[:, -1, :]

    def fill_block(self, block: Array, entering: EnteringVariables, entries: Entries) -> None:
        """Write the columns and rows of the `entering` variables in each problem's square `block`.

        `entries` has a row for each slot and a column for each entering variable. Its rows with
        index -1 are skipped, and its columns with index -1 read column 0. The rows of retained
        variables are also written transposed.
        """
        xp = self.xp
        source, rows, columns = entries
        problem_count, size, _ = block.shape
        values = source[rows[:, :, None], xp.maximum(columns, 0)[:, None, :]]
        offsets = self.arange(problem_count)[:, None, None] * size * size
        entering_slots = entering.slots[:, None, :]
        all_slots = self.arange(rows.shape[1])[:, None]
        # Skipped values go to one extra element after the block.
        flat_block = xp.concat([xp.reshape(block, (-1,)), self.zeros(1, block.dtype)])
        extra_index = problem_count * size * size
        for indices, is_written in [
            (all_slots * size + entering_slots, rows >= 0),
            (entering_slots * size + all_slots, (rows >= 0) & (entering.entering_indices < 0)),
        ]:
            flat_indices = xp.where(is_written[:, :, None], offsets + indices, extra_index)
            self.put(flat_block, flat_indices, values)
        block[...] = xp.reshape(flat_block[:extra_index], block.shape)

    def add_spans(
        self, sums: Array, weights: Array, tile: Array, first_row: int, spans: Spans
    ) -> None:
        """Add `weights[:, rows] @ K[rows]` to `sums[s]` in float64, for the rows of each span s.

        `tile` holds the rows of K from `first_row` on.
        """
        edges = spans.edges
        end_row = first_row + tile.shape[0]
        for span in range(bisect_right(edges, first_row) - 1, bisect_right(edges, end_row - 1)):
            start, stop = max(edges[span], first_row), min(edges[span + 1], end_row)
            if start < stop:
                rows = tile[start - first_row : stop - first_row, :]
                sums[span, ...] += self.multiply_in_float64(weights[:, start:stop], rows)

    # Sums over the columns of two sets of float64 rows, for every pair of rows

    def sum_differences(
        self, term: DifferenceTerm, left: Array, right: Array, factor: float
    ) -> Array:
        """Return `factor * sum_k term(left[..., i, k], right[..., j, k])` for all i and j."""
        xp = self.xp
        sums = self.zeros((*left.shape[:-1], right.shape[-2]), xp.float64)
        for column in range(left.shape[-1]):
            x, y = left[..., column][..., :, None], right[..., column][..., None, :]
            terms = xp.abs(x - y) if term == DifferenceTerm.ABSOLUTE else (x - y) ** 2
            if term == DifferenceTerm.CHI_SQUARED:
                terms /= xp.where(x + y > 0, x + y, 1.0)
            sums += terms
        return factor * sums

    def sum_sparse_differences(
        self, term: DifferenceTerm, left: Any, right: Any, factor: float
    ) -> Array:
        """Do `sum_differences` on canonical SciPy CSR matrices. `term(x, 0)` must equal |x|."""
        used_columns = np.union1d(left.indices, right.indices)
        left, right = (self.asarray(rows[:, used_columns].toarray()) for rows in (left, right))
        return self.sum_differences(term, left, right, factor)

    # Products of SciPy CSR matrices. The packed layout is the device's own.

    def pack_sparse_left(self, matrix: Any) -> Any:
        """Return `matrix` as a left operand of `multiply_sparse`."""
        return matrix

    def pack_sparse_right(self, matrix: Any) -> Any:
        """Return `matrix` as a right operand of `multiply_sparse`, whose rows can be sliced."""
        return matrix

    def multiply_sparse(self, left: Any, right: Any) -> Array:
        """Return `left @ right.T` as a dense array."""
        return self.asarray((left @ right.T).toarray())
