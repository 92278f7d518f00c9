"""Progress reports of the solver, for the progress bar of `verbose=True` and for `record_gaps`."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, Self

import numpy as np

from gpusmo.imports import load_module
from gpusmo.solver.workspace import TraceCallback
from gpusmo.training.problem_set import ProblemSet

MAX_PATH_COUNT = 100  # more curves would only overlap in a plot, and tracing them slows a fit
_NOTEBOOK_REFRESH_SECONDS = 0.25


class IterationRecord(NamedTuple):
    """One outer iteration of one batch. The field names are public."""

    seconds: float  # since the first recorded fit had validated its input
    gap: float  # the largest KKT gap in the batch
    finished: int  # the number of problems that finished in this iteration
    thread: int  # the identifier of the thread, which solves its batches sequentially


class GapPath(NamedTuple):
    """One problem's KKT gap as a function of its iteration count. The field names are public."""

    classes: tuple[int, ...]  # the indices of its two classes, or the index of its target
    steps: list[int]
    gaps: list[float]

    def add_point(self, iteration_count: int, kkt_gap: float) -> None:
        """Append a point, replacing any points at `iteration_count` or beyond.

        Such points come from a traced copy of the subproblem, which may outrun the solver.
        """
        while self.steps and self.steps[-1] >= iteration_count:
            del self.steps[-1], self.gaps[-1]
        self.steps.append(iteration_count)
        self.gaps.append(kkt_gap)


class GapHistory(list[IterationRecord]):
    """The result of `record_gaps`."""

    def __init__(self) -> None:
        super().__init__()
        self.paths: list[GapPath] = []
        self.start_time = 0.0  # a value of `time.perf_counter`


class ProgressReporter:
    """The callback of all batches of a fit. It is thread-safe, and by default does nothing."""

    def __init__(
        self,
        history: GapHistory | None = None,
        update_bar: Callable[[int, float], None] | None = None,
    ) -> None:
        self.history = history
        self._update_bar = update_bar
        self._lock = threading.Lock()

    def __call__(self, finished_count: int, kkt_gap: float) -> None:
        """Record an outer iteration, given the largest `kkt_gap` in its batch."""
        if self.history is not None:
            with self._lock:  # so that the records are in chronological order
                seconds = time.perf_counter() - self.history.start_time
                record = IterationRecord(seconds, kkt_gap, finished_count, threading.get_ident())
                self.history.append(record)
        if self._update_bar:
            self._update_bar(finished_count, kkt_gap)

    def add_paths(self, paths: list[GapPath]) -> list[GapPath]:
        """Add `paths` to the history, up to `MAX_PATH_COUNT` in total, and return those added."""
        if self.history is None:
            return []
        with self._lock:
            paths = paths[: MAX_PATH_COUNT - len(self.history.paths)]
            self.history.paths += paths
        return paths

    def create_trace(
        self, problem_set: ProblemSet, problem_indices: np.ndarray
    ) -> TraceCallback | None:
        """Return a callback that records the paths of a batch, or None if none is recorded."""
        if self.history is None:
            return None
        batch_rows = np.flatnonzero(~problem_set.specs.calibrates[problem_indices])[:MAX_PATH_COUNT]
        new_paths = [
            GapPath(_get_class_indices(problem_set, problem_index), [], [])
            for problem_index in problem_indices[batch_rows]
        ]
        paths_by_row = dict(zip(batch_rows, self.add_paths(new_paths), strict=False))

        def record_points(
            running_rows: np.ndarray, iteration_counts: np.ndarray, kkt_gaps: np.ndarray
        ) -> None:
            for index in np.flatnonzero(np.isin(running_rows, list(paths_by_row))):
                path = paths_by_row[running_rows[index]]
                path.add_point(int(iteration_counts[index]), float(kkt_gaps[index]))

        return record_points if paths_by_row else None


def _get_class_indices(problem_set: ProblemSet, problem_index: int) -> tuple[int, ...]:
    """Return the value of `GapPath.classes` for a problem."""
    specs = problem_set.specs
    if len(problem_set.class_sizes) > 1:
        return int(specs.first_class[problem_index]), int(specs.second_class[problem_index])
    return (int(specs.target_index[problem_index]),) if len(problem_set.targets) > 1 else ()


_active_history: ContextVar[GapHistory | None] = ContextVar("history", default=None)


@contextmanager
def record_gaps() -> Iterator[GapHistory]:
    """Record the KKT gaps of the fits that this thread starts within a ``with`` block.

    Yields
    ------
    list
        It gains a named tuple for each outer iteration, in which the solver selects a working set
        and optimises it. The fields are the ``seconds`` since the first fit began, the largest
        ``gap`` in the batch, the number of problems that ``finished``, and the batch's ``thread``.
        Its attribute ``paths`` has a named tuple for each of the first 100 problems: the indices
        of its ``classes`` or target, a list of iteration counts (``steps``), and the ``gaps`` at
        those counts.

    Examples
    --------
    >>> from gpusmo import SVC, plot
    >>> with plot.record_gaps() as history:
    ...     model = SVC().fit([[0], [1], [4], [5]], [0, 0, 1, 1])
    >>> history[-1].finished, history[-1].gap <= model.tol
    (1, True)
    >>> history.paths[0].steps[0], history.paths[0].gaps[0]
    (0, 2.0)
    """
    history = GapHistory()
    token = _active_history.set(history)
    try:
        yield history
    finally:
        _active_history.reset(token)


class Progress(ExitStack):
    """The context of one fit or search. Its bar is on standard error, or in a notebook's cell."""

    def __init__(self, shows_bar: bool) -> None:
        super().__init__()
        self._history = _active_history.get()  # read here, since worker threads do not inherit it
        self._bar = _create_bar() if shows_bar else None
        self._has_report = False

    def __enter__(self) -> Self:
        if bar := self._bar:
            self._task_id = bar.add_task("", total=None, gap=None)
            self.enter_context(_display_in_notebook(bar) if bar.console.is_jupyter else bar)
        return self

    def create_reporter(self, problem_count: int, solved_count: int = 0) -> ProgressReporter:
        """Set the bar to `solved_count` of `problem_count`, and return the solver's callback."""
        if self._bar:
            self._bar.update(self._task_id, total=problem_count, completed=solved_count)
        if self._history is not None:
            self._history.start_time = self._history.start_time or time.perf_counter()
        return ProgressReporter(self._history, self._update_bar)

    def _update_bar(self, finished_count: int, kkt_gap: float) -> None:
        # The first report precedes the first outer iteration, which is the one that compiles.
        if self._bar and (self._has_report or finished_count):
            self._bar.update(self._task_id, advance=finished_count, gap=kkt_gap)
        self._has_report = True


def describe_state(kkt_gap: float | None) -> str:
    """Return the text that follows the problem count. `kkt_gap` is None during start-up."""
    if kkt_gap is None:
        return "problems; starting (a first run also compiles)"
    return f"problems, gap {kkt_gap:.1e}"


def _create_bar() -> Any:
    rich_progress = load_module("rich.progress")
    rich_console = load_module("rich.console")

    class StateColumn(rich_progress.ProgressColumn):  # type: ignore[name-defined]
        def render(self, task: Any) -> str:
            return describe_state(task.fields["gap"])

    return rich_progress.Progress(
        rich_progress.BarColumn(),
        rich_progress.MofNCompleteColumn(),
        StateColumn(),
        rich_progress.TimeElapsedColumn(),
        console=rich_console.Console(stderr=True),
    )


@contextmanager
def _display_in_notebook(bar: Any) -> Iterator[None]:
    """Keep one output of the cell up to date. Rich's own live display would need ipywidgets."""
    display_handle = load_module("IPython.display").display(bar, display_id=True)
    has_ended = threading.Event()

    def refresh_display() -> None:
        while not has_ended.wait(_NOTEBOOK_REFRESH_SECONDS):
            display_handle.update(bar)

    thread = threading.Thread(target=refresh_display, daemon=True)
    thread.start()
    try:
        yield
    finally:
        has_ended.set()
        thread.join()
        display_handle.update(bar)
