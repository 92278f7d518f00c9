"""The costs of work on a GPU: those of an H100, scaled to other cards by their attributes."""

from collections.abc import Mapping
from dataclasses import replace

from gpusmo.backend.tuning import Tuning

H100 = Tuning(
    tile_values=1 << 26,
    entering_count=512,
    batch_entering_count=2048,
    candidates_per_entering=3,
    inner_tolerance_ratio=0.2,
    small_problem_size=1024,
    max_block_row_bytes=1 << 15,  # with the threads' flags, within 48 KB of shared memory
    fused_entering_range=(512, 2048),
    max_fused_variables=1 << 26,
    max_sparse_density=0.01,
    value_seconds=4e-12,  # 12 bytes moved at 3 TB/s
    feature_seconds=3.8e-14,  # 52 TFLOP/s
    store_seconds=4e-12,
    outer_iteration_seconds=4e-4,
    operation_seconds=1e-5,
    pair_step_seconds=2e-6,
    launch_seconds=0.2,  # a tenth of the two seconds that a display's watchdog allows
    newton_batch_size=64,
    newton_step_seconds=6e-4,  # with the packing of a batch's arrays, on a server's slower core
    commits_pages_lazily=False,
    fused_prediction_rows=2048,
    cache_overhead_iterations=24,
    max_idle_variables=1 << 21,
    solves_in_parallel=True,
)
_H100_LANE_KILOHERTZ = 132 * 128 * 1_980_000  # multiprocessors x float32 lanes x clock
_H100_BUS_KILOHERTZ = 5120 * 2_619_000  # bits x clock
_NARROW_MULTIPROCESSORS = {"60", "70", "72", "75", "80"}  # capabilities with 64 float32 lanes
_TILES_PER_CARD = 256  # so that a float64 tile takes at most 1/32 of the memory


def scale_tuning_to_device(
    reference: Tuning, attributes: Mapping[str, int], capability: str, total_bytes: int
) -> Tuning:
    """Scale the costs of an H100 to the card that CuPy describes."""
    lanes = 64 if capability in _NARROW_MULTIPROCESSORS else 128
    arithmetic = attributes["MultiProcessorCount"] * lanes * attributes.get("ClockRate", 0)
    bandwidth = attributes.get("GlobalMemoryBusWidth", 0) * attributes.get("MemoryClockRate", 0)
    # Cards that share the host's memory report no bus.
    slower_arithmetic = _H100_LANE_KILOHERTZ / arithmetic if arithmetic else 1.0
    slower_memory = _H100_BUS_KILOHERTZ / bandwidth if bandwidth else slower_arithmetic
    float64_slowdown = attributes.get("SingleToDoublePrecisionPerfRatio") or 2
    return replace(
        reference,
        tile_values=min(reference.tile_values, max(1 << 12, total_bytes // _TILES_PER_CARD)),
        value_seconds=reference.value_seconds * slower_memory,
        feature_seconds=reference.feature_seconds * slower_arithmetic,
        store_seconds=reference.store_seconds * slower_memory,
        float64_slowdown=float64_slowdown,
    )
