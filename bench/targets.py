"""What a speed target is. The targets themselves stand beside the workloads."""

from dataclasses import dataclass

# Below this, a peer's time is mostly overhead, and a ratio against it says little.
SHORT_SECONDS = 0.5


@dataclass(frozen=True)
class PeerTarget:
    """`speedup` times faster than the fastest peer, or within `slack` where that one is short."""

    speedup: float = 3
    slack: float = 0.005
    peer: str | None = None  # compare with this peer alone
    h100_seconds: float | None = None  # replaces the rule on that card
    gemm_multiple: float = 0  # this multiple of the GEMM time is also fast enough

    def compute_limit(self, peer_seconds: float, gemm_seconds: float = 0) -> tuple[float, str]:
        """Return the maximum seconds, and the rule in words."""
        if peer_seconds < SHORT_SECONDS:
            return peer_seconds + self.slack, f"{self.peer or 'peer'} + {self.slack * 1e3:g} ms"
        if self.gemm_multiple * gemm_seconds > peer_seconds / self.speedup:
            return self.gemm_multiple * gemm_seconds, f"{self.gemm_multiple:g} x GEMM time"
        return peer_seconds / self.speedup, f"{self.speedup:g}x"


@dataclass(frozen=True)
class SelfTarget:
    """At most `max_ratio` times gpusmo's time for the same call in another workload."""

    max_ratio: float
    workload: str
    per_work: bool = False  # both times are divided by samples x support vectors
    h100_seconds: float | None = None


Target = PeerTarget | SelfTarget
DEFAULT_TARGET = PeerTarget(gemm_multiple=1.3)
