"""Counts of the launches, copies, waits and allocations of a block of code."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import process_time
from typing import NamedTuple

from tests.rig import build


class Total(NamedTuple):
    calls: float = 0
    amount: float = 0  # floating-point operations for products; otherwise bytes, where known
    seconds: float = 0  # spent on emulation


@dataclass
class Counts:
    events: dict[str, Total] = field(default_factory=dict)
    seconds: float = 0.0

    def sum_events(self, *prefixes: str) -> Total:
        """Return the sum of the events whose names start with any of `prefixes`."""
        matching = (total for name, total in self.events.items() if name.startswith(prefixes))
        return Total(*map(sum, zip(*matching, strict=True)))

    @property
    def host_seconds(self) -> float:
        """The time in Python and CuPy, which a real GPU would not shorten."""
        return self.seconds - self.sum_events("").seconds

    def __str__(self) -> str:
        launch_count = self.sum_events("launch").calls
        wait_count = self.sum_events("wait").calls
        lines = [
            f"{launch_count:.0f} launches, {wait_count:.0f} waits, "
            f"{self.host_seconds:.3f} s on the host, {self.seconds:.3f} s in all"
        ]
        for name, total in sorted(self.events.items(), key=lambda item: -item[1].calls):
            lines.append(f"{total.calls:9.0f} {total.amount:10.3g} {total.seconds:8.3f} s  {name}")
        return "\n".join(lines)


@contextmanager
def trace() -> Iterator[Counts]:
    """Yield counts that are filled in on exit, with the work of all threads. Traces may nest."""
    counts = Counts()
    before = _read_totals()
    start = process_time()
    try:
        yield counts
    finally:
        counts.seconds = process_time() - start
        for name, current in _read_totals().items():
            if current != (previous := before.get(name, Total())):
                counts.events[name] = Total(
                    *(a - b for a, b in zip(current, previous, strict=True))
                )


def _read_totals() -> dict[str, Total]:
    rows = (
        line.split("\t") for line in build.load_device_library().rig_totals().decode().splitlines()
    )
    return {name: Total(*map(float, fields)) for name, *fields in rows}
