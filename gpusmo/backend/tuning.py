"""The unit costs and sizes that depend on the device. They change time and memory, not accuracy.

The defaults were set on one CPU, with the workloads of `bench/workloads.py` that are named in
brackets. `devices/cpu/tuning.py` adds the CPU's settings, and `devices/cuda/tuning.py` has a GPU's
values. An algorithm's fixed parameters are named constants beside the formulas that use them.
"""

from dataclasses import dataclass
from math import inf

FAST_FLOAT64_SLOWDOWN = 4  # the largest `float64_slowdown` of a data-centre GPU


@dataclass(frozen=True)
class Tuning:
    # Unit costs on one core, for `cost_model.py`.

    value_seconds: float = 7e-10  # one kernel value, without its dot product [low-dim-100k]
    feature_seconds: float = 2e-11  # one term of that dot product [fashion-60k-standard]
    store_seconds: float = 3e-9  # storing one value in newly allocated memory [mnist-60k-even]
    outer_iteration_seconds: float = 5e-4  # the fixed cost of an outer iteration [letters-26]
    operation_seconds: float = 1.5e-6  # the fixed cost of one array operation
    pair_step_seconds: float = 1e-6  # one step on a working set of 1,280 variables [svr-30k]
    newton_step_seconds: float = 2.5e-4  # a Newton step's projection and line search, on the host
    newton_variable_seconds: float = 6e-8  # the additional cost of those for each variable
    upload_byte_seconds: float = 1e-10  # from pageable memory to a GPU
    float64_slowdown: float = 2.0  # the rate of float32 arithmetic over that of float64
    # A row cache's additional launches and synchronisations in one fit, in outer iterations [a9a].
    cache_overhead_iterations: int = 0

    # Kernel values.

    launch_seconds: float = inf  # the maximum duration of one operation on the device
    tile_values: int = 1 << 18  # a megabyte of float32 stays in a core's cache [mnist-60k]
    commits_pages_lazily: bool = True  # whether an array takes memory only where it is written
    # Sparse data stays sparse if it has more columns, and a lower density, than these
    # [a9a-sparse, text-20k].
    max_dense_features: int = 256
    max_sparse_density: float = 0.05
    # Linear and RBF rows of up to this many features are computed about as fast as a cache is
    # read, so none are stored [table-200k]. The CUDA kernel supports at most 32.
    max_fused_features: int = 32
    # From this many rows, one RBF function of few features is predicted by the fused loop. Fewer
    # rows would not fill a GPU [table-200k].
    fused_prediction_rows: float = inf

    # The working set.

    small_problem_size: int = 640  # up to this many variables, it holds them all [classes-200]
    max_block_row_bytes: int = 1 << 18  # for one row of its block of kernel values
    entering_count: int = 256  # variables that enter it in an outer iteration [mnist-60k]
    batch_entering_count: int = 0  # divided among a batch's problems, if each then gets more [a9a]
    # With a fused matrix, every updated variable costs a full row in each outer iteration. So the
    # entering count follows the problem's size, within this range [letters-26, table-200k].
    fused_entering_range: tuple[int, int] = 48, 2048
    # The largest of very many violations are outliers whose updates cancel, so a sample makes more
    # progress. Each entering variable is the largest of this many violators [low-dim-100k].
    candidates_per_entering: int = 4
    # A subproblem is solved until its KKT gap is this fraction of the initial one [mnist-60k].
    inner_tolerance_ratio: float = 0.1

    # Batches.

    max_batch_variables: int = 1 << 22  # more would not stay in the caches [search-10k]
    max_fused_variables: int = 1 << 17  # of class pairs that share no rows [separated-30]
    # Solved problems stay in their batch up to this many variables in total. On a GPU that costs
    # less than copying the other problems' arrays [mnist-60k].
    max_idle_variables: int = 0
    # Whether all problems of a batch advance in parallel, so that fewer batches are faster.
    solves_in_parallel: bool = False
    newton_batch_size: int = 1  # Newton phases in lock step; a CPU has no launches to share
    min_cluster_seconds: float = 0.5  # a job estimated as shorter stays in the calling process

    def estimate_value_seconds(self, feature_count: float) -> float:
        """Return the cost of one kernel value whose dot product has `feature_count` terms."""
        return self.value_seconds + feature_count * self.feature_seconds

    def is_trivial(self, value_count: int, feature_count: int) -> bool:
        """Return whether `value_count` kernel values cost less in float64 than checking float32."""
        seconds = value_count * self.estimate_value_seconds(feature_count) * self.float64_slowdown
        return seconds < 4 * self.outer_iteration_seconds
