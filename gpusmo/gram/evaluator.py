"""A kernel together with its training data, and the part of that data which one batch uses."""

import sys
import threading
from abc import ABC, abstractmethod
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from gpusmo.backend import Array, Backend
from gpusmo.gram.arena import Arena
from gpusmo.gram.matrix import DType, KernelMatrix
from gpusmo.kernels import rounding
from gpusmo.kernels.data_profile import UsedColumns, is_hypersparse
from gpusmo.kernels.formula import Kernel
from gpusmo.kernels.operand import Operand
from gpusmo.kernels.product_strategy import PreparedRows, ProductStrategy
from gpusmo.kernels.statistics import compute_min_max
from gpusmo.kernels.tiles import create_product_strategy, split_range

# The solver squares differences of kernel values, in float32 too.
_MAX_SENSITIVITY = 1e150
_MIN_FLOAT32_SENSITIVITY = 1e-12
# On data of up to so many values, `describe_samples` computes the buckets of all rows at once,
# which saves later synchronisations with the device.
_MAX_EAGER_BUCKET_VALUES = 1 << 21


class KernelEvaluator(ABC):
    """Evaluates `kernel` on *samples*: the rows `order` of `data`, with each class in one span.

    With a precomputed kernel, `data` is the kernel matrix itself. The abstract methods depend on
    where the data is: `LocalKernelEvaluator` has it on one device, and `ShardedKernelEvaluator` in
    shards.
    """

    # These differ where the data is sharded.
    is_streamed = False  # whether each product with full rows copies all the data to the device
    max_gathered_rows = sys.maxsize  # in the result of `select_samples`, or in a block
    gathered_row_bytes = 0  # that each of those rows takes beside its prepared copy

    def __init__(
        self,
        backend: Backend,
        kernel: Kernel,
        data: Any,
        order: np.ndarray,
        reference: Any = None,
        is_generic: bool = False,
    ) -> None:
        """The product strategy is chosen for the rows `reference`, by default `data`.

        With `is_generic`, the strategy accepts any rows. A faster one might accept only `data`.
        """
        if is_hypersparse(data):
            data = UsedColumns(data).select_columns(data)[0]
        self.backend = backend
        self.kernel = kernel
        self.data = data
        self.order = order
        self._reset_caches()
        self._reset_buckets(data.shape[0])
        self.dtype: DType  # the first precision to try
        self.norms: np.ndarray  # of each sample's prepared row
        self.term_count: int  # in the dot product of one kernel value
        self.value_seconds: float  # the estimated cost of one kernel value
        if kernel.is_precomputed:
            self.dtype = data.dtype
            self.norms = np.zeros(len(order))
            self.term_count = 0
            self.value_seconds = 0.0
            return

        self._prepare_data(data if reference is None else reference, is_generic)
        tuning = backend.tuning
        strategy = self.get_product_strategy(self.dtype)
        self.value_seconds = tuning.estimate_value_seconds(
            strategy.terms_per_value / strategy.speedup
        )
        self.value_seconds += (kernel.transform_cost - 1) * tuning.value_seconds

    @abstractmethod
    def create_matrix(
        self,
        batch: "BatchSamples",
        dtype: DType,
        memory_bytes: int,
        arena: Arena,
        problem_count: int,
        needed_fraction: float = 0.0,
    ) -> tuple[KernelMatrix, float]:
        """Return the fastest matrix of `batch` within `memory_bytes`.

        `needed_fraction` of its rows are known to be needed. The second result is the fraction
        from which the full matrix would be faster than the one returned, or else infinity.
        """

    @abstractmethod
    def create_uncached_matrix(
        self, batch: "BatchSamples", dtype: DType, scratch_bytes: int
    ) -> KernelMatrix:
        """Return a matrix of `batch` that computes every requested value, and stores none."""

    @abstractmethod
    def compute_exact_product(
        self,
        support: np.ndarray,
        coef: np.ndarray,
        samples: np.ndarray,
        accuracy: float,
        scratch_bytes: int,
        norm: float | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return `K[samples, support] @ coef` in float64, and a bound on each value's error.

        No effort goes into an error below `accuracy`. `norm` is sqrt(coef . K coef), and may be
        omitted if `samples` includes `support`.
        """

    @abstractmethod
    def compute_densities(
        self, batch: "BatchSamples", weight: np.ndarray, samples: np.ndarray, scratch_bytes: int
    ) -> np.ndarray:
        """Return the sum over j != i of `weight[j] * K[i, j]` in `batch`, for i in `samples`."""

    @cached_property
    def largest_value(self) -> float:
        """An estimate of the largest |K|."""
        if self.kernel.is_precomputed:
            return float(np.abs(compute_min_max(self.backend, self.data)).max())
        return float(self.kernel.compute_value_bound(self.norms).max())

    def can_fuse(self, dtype: DType) -> bool:
        """Return whether a `FusedMatrix` can give kernel values in `dtype`."""
        is_float32_rbf = self.kernel.is_gaussian and dtype == self.backend.xp.float32
        if not (self.kernel.is_linear or is_float32_rbf):
            return False
        return self.get_product_strategy(dtype).is_fusable(self.backend)

    def get_product_strategy(self, dtype: DType) -> ProductStrategy:
        return self._strategies[self.backend.get_itemsize(dtype)]

    def get_operand(self, dtype: DType) -> Operand:
        """Return all samples in `dtype`, prepared as either operand of a product."""
        itemsize = self.backend.get_itemsize(dtype)
        with self._lock:
            if itemsize not in self._operands:
                strategy = self.get_product_strategy(dtype)
                prepared = strategy.prepare_rows(self.backend, self.data, dtype, self.order)
                self._operands[itemsize] = self._pack_operand(prepared)
            return self._operands[itemsize]

    def select_samples(self, samples: np.ndarray) -> "KernelEvaluator":
        """Return the same kernel on `samples` alone, which get a prepared copy of their own."""
        subset = copy(self)
        subset.order = self.order[samples]
        subset.norms = self.norms[samples]
        subset._reset_caches()
        return subset

    def with_data(self, data: Any, norms: np.ndarray) -> "KernelEvaluator":
        """Return the same kernel and product strategy on `data`, with norms up to `norms`."""
        other = copy(self)
        other.data = data
        other.order = np.arange(len(norms))
        other.norms = norms
        vars(other).pop("largest_value", None)
        other._reset_caches()
        other._reset_buckets(len(norms))
        return other

    def get_error_terms(self, dtype: DType) -> np.ndarray:
        """Return each sample's `Kernel.compute_error_terms`, for kernel values in `dtype`."""
        backend = self.backend
        itemsize = backend.get_itemsize(dtype)
        if itemsize in self._error_terms:
            return self._error_terms[itemsize]
        if self.kernel.is_precomputed:  # only sums round, and the diagonal estimates their size
            rows = backend.asarray(self.order)
            error_terms = np.abs(backend.to_host(self.data[rows, rows]), dtype=float) / 2
        else:
            strategy = self.get_product_strategy(dtype)
            error_terms = rounding.compute_error_terms(
                backend, strategy, self.get_operand(dtype), self.norms, itemsize
            )
        return self._error_terms.setdefault(itemsize, error_terms)

    def describe_samples(self, samples: np.ndarray, dtype: DType) -> rounding.RoundingProfile:
        """Return the rounding profile of `samples`, for kernel values in `dtype`."""
        error_terms = self.get_error_terms(dtype)[samples]
        if self.kernel.is_precomputed:  # rows with the same diagonal entry may be duplicates
            buckets = error_terms.view(np.int64)
            return rounding.RoundingProfile(error_terms, buckets, buckets)
        self._compute_buckets(samples[~self._has_buckets[self.order[samples]]], dtype)
        return rounding.RoundingProfile(error_terms, *self._buckets[:, self.order[samples]])

    def _compute_buckets(self, samples: np.ndarray, dtype: DType) -> None:
        backend = self.backend
        strategy = self.get_product_strategy(dtype)
        operand = self.get_operand(dtype)
        value_count = len(self.order) * strategy.terms_per_value
        if len(samples) and value_count <= min(backend.chunk_values, _MAX_EAGER_BUCKET_VALUES):
            samples = np.arange(len(self.order))
        rows_per_chunk = 1 + backend.chunk_values // (1 + strategy.terms_per_value)
        for start, stop in split_range(len(samples), rows_per_chunk):
            chunk = samples[start:stop]
            is_all = len(chunk) == len(self.order)
            rows = operand if is_all else operand.take_rows(backend, backend.asarray(chunk))
            buckets = rounding.compute_buckets(backend, strategy, rows, self.norms[chunk])
            self._buckets[:, self.order[chunk]] = buckets
            self._has_buckets[self.order[chunk]] = True

    def _prepare_data(self, reference: Any, is_generic: bool) -> None:
        """Prepare the samples in float32 if that is safe and worthwhile, or else in float64."""
        backend = self.backend
        xp = backend.xp
        kernel = self.kernel
        strategy = create_product_strategy(
            backend, kernel, reference, is_sample=reference is not self.data
        )
        is_trivial = backend.strategy.precision == "auto" and backend.tuning.is_trivial(
            len(self.order) ** 2, strategy.terms_per_value
        )
        if is_trivial or kernel.is_linear:
            strategy = strategy.get_unpacked_strategy()
        self.term_count = strategy.terms_per_value
        self._strategies = {4: strategy.get_float32_strategy(), 8: strategy}  # by item size

        sensitivity = np.inf
        if backend.has_float32_products and not is_trivial:
            # The prepared rows are temporaries, so that `_operands.clear` frees them.
            sensitivity = self._set_precision(
                xp.float32,
                self._strategies[4].prepare_rows(backend, self.data, xp.float32, self.order)
                if is_generic
                else strategy.prepare_fastest_rows(backend, self.data, self.order),
            )
        if not _MIN_FLOAT32_SENSITIVITY < sensitivity < kernel.float32_limit:
            self._operands.clear()
            prepared = strategy.prepare_rows(backend, self.data, xp.float64, self.order)
            sensitivity = self._set_precision(xp.float64, prepared)
        if not sensitivity < _MAX_SENSITIVITY:
            raise ValueError(
                f"The {kernel.name} kernel overflows on this data. Scale the features"
                + (", or lower gamma or degree." if "degree" in kernel.parameters else ".")
            )

    def _set_precision(self, dtype: DType, prepared: PreparedRows) -> float:
        """Make `dtype` the first precision to try. Returns the largest sensitivity to rounding."""
        itemsize = self.backend.get_itemsize(dtype)
        self.dtype = dtype
        self.norms = self.backend.to_host(prepared.norms).astype(np.float64)
        self._strategies[itemsize] = prepared.strategy
        self._operands[itemsize] = self._pack_operand(prepared)
        return float(self.kernel.compute_sensitivity(self.norms).max())

    def _pack_operand(self, prepared: PreparedRows) -> Operand:
        packed = prepared.strategy.pack_right_operand(self.backend, prepared.operand.values)
        return prepared.operand._replace(packed=packed)

    def _reset_caches(self) -> None:
        self._operands: dict[int, Operand] = {}  # by item size
        self._error_terms: dict[int, np.ndarray] = {}  # by item size
        # K within one span, by span and item size.
        self.span_blocks: dict[tuple[tuple[int, int], int], Array] = {}
        self._lock = threading.Lock()

    def _reset_buckets(self, row_count: int) -> None:
        """Allocate the position and norm buckets by row of `data`, so that subsets share them."""
        self._buckets = np.empty((2, row_count), np.int64)
        self._has_buckets = np.zeros(row_count, bool)


@dataclass(frozen=True)
class BatchSamples:
    """The samples that one batch uses, indexed from 0 along `spans` of the evaluator's samples."""

    evaluator: KernelEvaluator
    spans: list[tuple[int, int]]

    def __len__(self) -> int:
        return len(self.samples)

    @cached_property
    def samples(self) -> np.ndarray:
        """The evaluator's index of each sample."""
        return np.concatenate([np.arange(*span) for span in self.spans])

    def select_samples(self, samples: np.ndarray) -> "BatchSamples":
        evaluator = self.evaluator.select_samples(self.samples[samples])
        return BatchSamples(evaluator, [(0, len(samples))])
