"""The buffer behind a kernel matrix, whose memory is committed as its rows need it."""

from gpusmo.backend import Array, Backend
from gpusmo.gram.matrix import DType
from gpusmo.kernels.tiles import split_range

# Other processes and threads plan with the same free memory, so it is queried again for each
# chunk of this many bytes. Growth ends before less than a fraction of the first result is free.
_CHUNK_BYTES = 32 << 20
_MIN_FREE_FRACTION = 0.3
_MAX_OPTIONAL_FRACTION = 0.25  # of the free memory, so that three processes can take it at once
_PAGE_BYTES = 4096
_PAGES_PER_TASK = 1024  # NumPy holds the GIL while it writes under 500 values
_MAX_COPIED_FRACTION = 0.2  # of a GPU's budget: the largest buffer that is copied into a new one


def can_allocate(backend: Backend, byte_count: int) -> bool:
    """Return whether the host can spare `byte_count` bytes for an optional array outside an arena.

    Several processes may ask at the same moment, so each takes only a fraction of what is free.
    """
    if byte_count <= _CHUNK_BYTES or not backend.tuning.commits_pages_lazily:
        return True
    return byte_count <= _MAX_OPTIONAL_FRACTION * backend.get_usable_bytes()


class Arena:
    """One buffer that successive batches reuse, since page faults on fresh memory are slow.

    The methods raise `MemoryError` if the memory is not available.
    """

    def __init__(self) -> None:
        self._buffer: Array | None = None
        self._committed_count = 0  # values at the start of the buffer that have physical memory
        self._min_free_bytes = 0.0

    def allocate_matrix(
        self, backend: Backend, row_count: int, column_count: int, dtype: DType
    ) -> Array:
        """Return an uninitialised matrix, all of which the caller is about to write."""
        value_count = row_count * column_count
        buffer = self._reserve_buffer(backend, value_count, dtype)
        self._commit_pages(backend, buffer, value_count)
        return backend.xp.reshape(buffer[:value_count], (row_count, column_count))

    def grow_matrix(self, backend: Backend, matrix: Array, min_rows: int, max_rows: int) -> Array:
        """Return a matrix that starts with `matrix`, and has `min_rows` rows if the budget allows.

        `matrix` is empty or an earlier result. `max_rows` is the budget for the buffer.
        """
        old_rows, column_count = matrix.shape
        if backend.tuning.commits_pages_lazily:
            buffer = self._reserve_buffer(backend, max_rows * column_count, matrix.dtype)
            self._commit_pages(backend, buffer, min(min_rows, max_rows) * column_count)
            new_rows = min(max_rows, self._committed_count // column_count)
            return backend.xp.reshape(buffer[: new_rows * column_count], (new_rows, column_count))

        # The old and the new buffer both exist while the rows are copied.
        can_copy_again = 2 * min_rows <= _MAX_COPIED_FRACTION * max_rows
        new_rows = 2 * min_rows if can_copy_again else max_rows - old_rows
        if new_rows <= old_rows:
            return matrix
        buffer = self._reserve_buffer(backend, new_rows * column_count, matrix.dtype)
        grown = backend.xp.reshape(buffer[: new_rows * column_count], (new_rows, column_count))
        if old_rows:
            grown[:old_rows, :] = matrix
        return grown

    def _reserve_buffer(self, backend: Backend, value_count: int, dtype: DType) -> Array:
        if (
            self._buffer is None
            or self._buffer.dtype != dtype
            or self._buffer.shape[0] < value_count
        ):
            self._buffer = None  # free it before allocating its replacement
            self._committed_count = 0
            with backend.bypass_memory_pool():
                self._buffer = backend.empty(value_count, dtype)
        return self._buffer

    def _commit_pages(self, backend: Backend, buffer: Array, value_count: int) -> None:
        """Ensure, chunk by chunk, that the host has memory for the first `value_count` values."""
        if not backend.tuning.commits_pages_lazily:
            return
        itemsize = backend.get_itemsize(buffer.dtype)
        chunk_size = _CHUNK_BYTES // itemsize
        self._committed_count = max(self._committed_count, min(chunk_size, buffer.shape[0]))
        while self._committed_count < value_count:
            free_bytes = backend.get_free_bytes()
            self._min_free_bytes = self._min_free_bytes or _MIN_FREE_FRACTION * free_bytes
            if free_bytes - _CHUNK_BYTES < self._min_free_bytes:
                raise MemoryError(f"Only {free_bytes:,} bytes of memory are free.")
            stop = min(self._committed_count + chunk_size, buffer.shape[0])
            if stop < value_count:  # pages count as free until they are written
                chunk = buffer[self._committed_count : stop]
                _touch_pages(backend, chunk, _PAGE_BYTES // itemsize)
            self._committed_count = stop


def _touch_pages(backend: Backend, values: Array, values_per_page: int) -> None:
    def write_range(bounds: tuple[int, int]) -> None:
        start, stop = bounds
        values[start:stop:values_per_page] = 0.0

    value_count = values.shape[0]
    backend.map(write_range, split_range(value_count, _PAGES_PER_TASK * values_per_page))
