"""gpusmo's time for a call, against its peers and its target."""

from dataclasses import dataclass

from bench.runner.results import Row
from bench.runner.solvers import CUML, GPUSMO, SOLVERS
from bench.targets import DEFAULT_TARGET, PeerTarget, SelfTarget, Target
from bench.workloads import WORKLOADS


@dataclass(frozen=True)
class TargetResult:
    rule: str = ""
    is_met: bool | None = None  # None: the rows do not decide it
    max_seconds: float | None = None


@dataclass(frozen=True)
class Comparison:
    row: Row
    call: str
    peer: Row | None
    target_result: TargetResult

    @property
    def ratio(self) -> float:
        return self._peer_seconds / self.row.timings[self.call].seconds

    @property
    def target_ratio(self) -> float | None:
        """The ratio that would just meet the target."""
        return (
            self._peer_seconds / self.target_result.max_seconds
            if self.target_result.max_seconds
            else None
        )

    @property
    def ratio_text(self) -> str:
        if self.peer is None:
            return ""
        ratio = f"{self.ratio:.1f}x" if self.ratio >= 0.95 else f"{self.ratio:.2f}x"
        return f"over {ratio}" if self.peer.timings[self.call].timed_out else ratio

    @property
    def _peer_seconds(self) -> float:
        return self.peer.timings[self.call].seconds if self.peer else float("nan")


def compare_with_peers(gpusmo_row: Row, call: str, rows: list[Row]) -> Comparison:
    target = WORKLOADS[gpusmo_row.workload].calls.get(call, DEFAULT_TARGET)
    peer = find_fastest_peer(gpusmo_row, call, target, rows)
    return Comparison(gpusmo_row, call, peer, evaluate_target(gpusmo_row, call, target, rows))


def sort_rows(rows: list[Row]) -> list[Row]:
    """Sort `rows` by `WORKLOADS` and `SOLVERS`, and drop those of unknown workloads."""
    return sorted(
        (row for row in rows if row.workload in WORKLOADS),
        key=lambda row: (list(WORKLOADS).index(row.workload), list(SOLVERS).index(row.solver)),
    )


def compute_max_split_difference(first: list[int] | None, second: list[int] | None) -> int | None:
    """Return the largest difference between two searches in a split's correct predictions."""
    return max(abs(a - b) for a, b in zip(first, second, strict=True)) if first and second else None


def find_fastest_peer(gpusmo_row: Row, call: str, target: Target, rows: list[Row]) -> Row | None:
    """Search the peers that did the same work on the same host. A CPU row skips cuML."""
    required_peer = target.peer if isinstance(target, PeerTarget) else None
    peers = [
        row
        for row in rows
        if (row.workload, row.params, row.shape)
        == (gpusmo_row.workload, gpusmo_row.params, gpusmo_row.shape)
        and (row.hardware.cpu, row.hardware.cores)
        == (gpusmo_row.hardware.cpu, gpusmo_row.hardware.cores)
        and row.solver != GPUSMO.name
        and (row.solver != CUML.name or gpusmo_row.device != "cpu")
        and required_peer in (None, row.solver)
        and call in row.timings
    ]
    return min(peers, key=lambda row: row.timings[call].seconds, default=None)


def evaluate_target(gpusmo_row: Row, call: str, target: Target, rows: list[Row]) -> TargetResult:
    seconds = gpusmo_row.timings[call].seconds
    if target.h100_seconds and "H100" in (gpusmo_row.hardware.gpu or ""):
        limit = target.h100_seconds
        return TargetResult(f"{limit:g} s", seconds <= limit, limit)
    if isinstance(target, SelfTarget):
        return _evaluate_self_target(gpusmo_row, call, target, rows)
    peer = find_fastest_peer(gpusmo_row, call, target, rows)
    if peer is None:
        return TargetResult()
    limit, rule = target.compute_limit(
        peer.timings[call].seconds, gpusmo_row.timings[call].gemm_seconds or 0
    )
    if seconds > limit and peer.timings[call].timed_out:
        return TargetResult(rule, None, limit)  # the true limit is higher, by an unknown amount
    return TargetResult(rule, seconds <= limit, limit)


def _evaluate_self_target(
    gpusmo_row: Row, call: str, target: SelfTarget, rows: list[Row]
) -> TargetResult:
    rule = (
        f"{target.max_ratio:g} x {target.workload}" + ", per (samples x support)" * target.per_work
    )
    reference_key = (target.workload, gpusmo_row.solver, gpusmo_row.device)
    for row in rows:
        if (row.workload, row.solver, row.device) == reference_key and call in row.timings:
            limit = target.max_ratio * row.timings[call].seconds
            if target.per_work:
                if not (gpusmo_row.work and row.work):
                    break
                limit *= gpusmo_row.work / row.work
            return TargetResult(rule, gpusmo_row.timings[call].seconds <= limit, limit)
    return TargetResult(rule)
