"""Result rows, and their JSON file."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from bench.runner.gpu_profile import KernelTotal
from bench.runner.machine import Hardware


@dataclass
class Timing:
    seconds: float  # warm: the median of the repeats, or the only call if there were none
    first_seconds: float | None = None  # in a fresh process, with any warm-up counted in
    repeats: int = 0
    timed_out: bool = False  # then `seconds` is a lower bound
    gemm_seconds: float | None = None
    gpu_busy_seconds: float | None = None  # in one further call, under the profiler
    slowest_kernels: list[KernelTotal] = field(default_factory=list)


@dataclass
class Row:
    """One solver on one workload. None stands for "not measured"."""

    workload: str
    solver: str
    estimator: str
    params: dict[str, Any]
    run: str  # when the run began: rows with the same value were measured side by side
    hardware: Hardware
    versions: dict[str, str]
    device: str | None = None
    shape: tuple[int, int] | None = None
    timings: dict[str, Timing] = field(default_factory=dict)
    peak_mb: float | None = None  # the process's resident peak by the end of its first fit
    peak_over_data_mb: float | None = None  # less what it held once data and solver were loaded
    n_support: int | None = None
    kkt_gap: float | None = None
    objective: float | None = None
    infeasibility: float | None = None
    score: float | None = None
    log_loss: float | None = None
    split_correct: list[int] | None = None  # a search's correct predictions, by candidate and split
    failed: bool = False
    notes: list[str] = field(default_factory=list)

    @property
    def work(self) -> int | None:
        """Samples x support vectors."""
        return self.shape[0] * self.n_support if self.shape and self.n_support else None


def read_rows(path: Path) -> list[Row]:
    try:
        stored = json.loads(path.read_text())
        return [_parse_row(fields, stored["machines"]) for fields in stored["rows"]]
    except (ValueError, LookupError, TypeError) as error:
        raise ValueError(f"{path} does not hold this benchmark's results: {error!r}.") from error


def write_rows(path: Path, rows: list[Row]) -> None:
    """Write one line for each row. What the rows of a run share is stored once."""
    machines: list[dict[str, Any]] = []
    lines = []
    for row in rows:
        fields = asdict(row, dict_factory=_drop_unset_fields)
        machine = {name: fields.pop(name) for name in ("run", "hardware", "versions")}
        if machine not in machines:
            machines.append(machine)
        lines.append(fields | {"machine": machines.index(machine)})
    first, second = (",\n".join(map(json.dumps, part)) for part in (machines, lines))
    # Renamed atomically, so that an interrupt cannot lose the earlier results.
    temporary_path = path.with_suffix(".part")
    temporary_path.write_text(f'{{"machines": [\n{first}\n],\n"rows": [\n{second}\n]}}\n')
    temporary_path.replace(path)


def _parse_row(fields: dict[str, Any], machines: list[dict[str, Any]]) -> Row:
    fields = machines[fields.pop("machine")] | fields
    fields["hardware"] = Hardware(**fields["hardware"])
    fields["timings"] = {call: Timing(**timing) for call, timing in fields["timings"].items()}
    if "shape" in fields:
        fields["shape"] = tuple(fields["shape"])
    return Row(**fields)


def _drop_unset_fields(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    """Leave out what is unset, and digits that no table shows."""
    return {
        name: float(f"{value:.8g}") if isinstance(value, float) else value
        for name, value in fields
        if value is not None and value is not False and value != []
    }


def merge_rows(stored: list[Row], fresh: list[Row], keep_other_solvers: bool) -> list[Row]:
    """Replace one workload's stored rows by `fresh`. A skip erases no measurement."""
    workload = fresh[0].workload
    measured = {row.solver for row in stored if row.workload == workload and row.timings}
    if keep_other_solvers or not any(row.timings or row.failed for row in fresh):
        fresh = [row for row in fresh if row.timings or row.failed or row.solver not in measured]
        replaced = {row.solver for row in fresh}
    else:
        replaced = {row.solver for row in stored}
    return [r for r in stored if r.workload != workload or r.solver not in replaced] + fresh
