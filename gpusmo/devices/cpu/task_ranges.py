"""The division of one loop into tasks for the thread pool."""

from gpusmo.backend import ceil_div
from gpusmo.kernels.tiles import split_range

# A task that reads fewer values is over before another thread wakes [mnist-5k].
_MIN_TASK_VALUES = 1 << 21
_MAX_TASK_VALUES = 1 << 30  # since Ctrl-C waits for a task to end
_MAX_TASKS_PER_THREAD = 16  # sets the length of the last and shortest tasks [table-200k]


def split_evenly(length: int, value_count: int, thread_count: int) -> list[tuple[int, int]]:
    """Do `split_guided` with equal ranges, for a loop that slows down on short ones."""
    max_task_count = max(2 * thread_count, value_count // _MAX_TASK_VALUES)
    task_count = min(max_task_count, value_count // _MIN_TASK_VALUES)
    return split_range(length, ceil_div(length, task_count)) if task_count > 1 else [(0, length)]


def split_guided(length: int, value_count: int, thread_count: int) -> list[tuple[int, int]]:
    """Split `range(length)`, whose loop reads `value_count` values, among `thread_count` threads.

    Each task takes half of a thread's part of what remains, as in guided self-scheduling
    (Polychronopoulos and Kuck 1987). So tasks are few, and yet all threads finish together.
    """
    if value_count < (2 * _MIN_TASK_VALUES if thread_count > 1 else _MAX_TASK_VALUES):
        return [(0, length)]
    max_length = ceil_div(length * _MAX_TASK_VALUES, value_count)
    min_length = max(
        ceil_div(length * _MIN_TASK_VALUES, value_count),
        length // (_MAX_TASKS_PER_THREAD * thread_count),
    )
    ranges = []
    start = 0
    while start < length:
        task_length = max(min_length, (length - start) // (2 * thread_count))
        stop = min(length, start + min(task_length, max_length))
        ranges.append((start, stop))
        start = stop
    return ranges
