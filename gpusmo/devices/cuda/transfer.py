"""Uploads of large arrays, through pinned staging buffers that several threads fill.

The driver copies pageable memory with one thread, at about a quarter of this rate.
"""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from gpusmo.devices.cuda.launch import CupyArray
from gpusmo.imports import load_module
from gpusmo.kernels.tiles import split_range

MIN_STAGED_BYTES = 1 << 24  # below this, starting threads costs more than it saves
BUFFER_BYTES = 1 << 22  # smaller buffers are slower
_THREAD_COUNT = 4  # more are no faster
_PORTABLE = 1  # cudaHostAllocPortable: pinned for all devices


class StagingBuffers:
    """Double buffering: a thread fills one buffer while its other is in transfer. None is freed."""

    def __init__(self) -> None:
        self._buffers: list[np.ndarray] = []
        self._lock = threading.Lock()

    def upload_array(self, source: np.ndarray, destination: CupyArray) -> bool:
        """Copy `source` to the contiguous `destination`, converting its type and layout.

        Return False, with nothing copied, if the buffers are in use, too small or unavailable.
        """
        row_bytes = destination.nbytes // len(destination)
        if row_bytes > BUFFER_BYTES or not self._lock.acquire(blocking=False):
            return False
        try:
            if not self._allocate_buffers():
                return False
            stream = load_module("cupy").cuda.get_current_stream()
            stream.synchronize()  # other threads may not share its order of operations
            segments = split_range(len(source), BUFFER_BYTES // row_bytes)
            copy_segments = partial(self._copy_segments, source, destination, stream, segments)
            with ThreadPoolExecutor(_THREAD_COUNT) as pool:
                list(pool.map(copy_segments, range(_THREAD_COUNT)))
            return True
        finally:
            self._lock.release()

    def _allocate_buffers(self) -> bool:
        cuda = load_module("cupy").cuda
        try:
            while len(self._buffers) < 2 * _THREAD_COUNT:
                memory = cuda.PinnedMemoryPointer(cuda.PinnedMemory(BUFFER_BYTES, _PORTABLE), 0)
                self._buffers.append(np.frombuffer(memory, np.uint8, BUFFER_BYTES))
        except cuda.runtime.CUDARuntimeError:  # the host limits pinned memory
            return False
        return True

    def _copy_segments(
        self,
        source: np.ndarray,
        destination: CupyArray,
        stream: Any,
        segments: list[tuple[int, int]],
        thread_index: int,
    ) -> None:
        """Copy one thread's segments of rows. Their transfers are complete when it returns."""
        with destination.device:
            events = [load_module("cupy").cuda.Event(disable_timing=True) for _ in range(2)]
            try:
                for index, (start, stop) in enumerate(segments[thread_index::_THREAD_COUNT]):
                    target = destination[start:stop]
                    event = events[index % 2]
                    _wait_for_event(event)
                    buffer = self._buffers[2 * thread_index + index % 2][: target.nbytes]
                    buffer.view(target.dtype).reshape(target.shape)[...] = source[start:stop]
                    target.data.copy_from_host_async(buffer.ctypes.data, target.nbytes, stream)
                    event.record(stream)
            finally:
                for event in events:
                    _wait_for_event(event)


def _wait_for_event(event: Any) -> None:
    if not event.done:  # a transfer is usually over before the next buffer is full
        event.synchronize()
