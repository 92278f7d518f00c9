"""A description of all the problems that share one kernel: class pairs, folds and values of C.

It is compact and independent of the device. `ProblemSet.build_inputs` expands one batch of it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import NamedTuple, Self

import numpy as np

from gpusmo.backend import Array, Backend
from gpusmo.model.model import list_class_pairs
from gpusmo.qp.formulations import Formulation, ProblemInputs


class Variants(NamedTuple):
    """The settings with which each class pair is solved. Arrays have an entry for each variant."""

    fold: np.ndarray  # a row index of `ProblemSet.weights`
    cost: np.ndarray  # C
    epsilon: np.ndarray
    nu: np.ndarray

    @classmethod
    def from_grid(
        cls,
        fold_count: int,
        costs: list[float],
        epsilons: list[float],
        nus: Sequence[float] = (0.5,),
    ) -> Self:
        """Return all combinations, with the fold varying slowest and nu fastest."""
        combinations = list(product(range(fold_count), costs, epsilons, nus))
        fold, cost, epsilon, nu = np.array(combinations, float).T
        return cls(fold.astype(np.int32), cost, epsilon, nu)


class ProblemSpecs(NamedTuple):
    """Arrays with an entry for each problem, indexed by the *problem index*."""

    # A problem has the samples of these two classes. Without classes, both are 0.
    first_class: np.ndarray
    second_class: np.ndarray
    target_index: np.ndarray  # a row of `ProblemSet.targets`; a class pair has +1 and -1 instead
    weight_index: np.ndarray  # a row of `ProblemSet.weights`
    cost: np.ndarray
    epsilon: np.ndarray
    nu: np.ndarray
    model_index: np.ndarray  # the model to which the problem belongs
    function_index: np.ndarray  # which decision function of that model it is
    # Whether it is a calibration fold, of which only the held-out decision values are kept.
    calibrates: np.ndarray


@dataclass(frozen=True)
class ProblemSet:
    """Sample i is row `row_indices[i]` of the data, and the samples are sorted by class.

    Class c has the samples from `class_offsets[c]` to `class_offsets[c + 1]`. Without classes,
    all samples count as class 0.
    """

    formulation: Formulation
    row_indices: np.ndarray
    class_offsets: np.ndarray
    specs: ProblemSpecs
    targets: np.ndarray  # (target vectors, samples)
    weights: np.ndarray  # (weight vectors, samples); a sample with the weight 0 is held out
    calibration_weight: np.ndarray | None = None  # sample weights in Platt scaling, if requested
    has_exclusive_targets: bool = False  # whether the targets are classes, each against the rest
    solver: str = "batched"
    seed: int = 0  # for the textbook solvers

    @classmethod
    def from_single_target(
        cls,
        formulation: Formulation,
        target: np.ndarray,
        class_count: int,
        weights: np.ndarray,
        variants: Variants,
        calibration_weight: np.ndarray | None = None,
    ) -> Self:
        """Return the problems of a one-vs-one model for each variant.

        The last axis of each array is the row of the data. If `class_count` > 1, `target` holds
        class indices. With `calibration_weight`, only the variants of the first fold are models,
        and those of the other folds calibrate them.
        """
        (row_indices,) = weights.any(axis=0).nonzero()
        class_offsets = np.array([0, len(row_indices)])
        if class_count > 1:
            row_indices = row_indices[target[row_indices].argsort(kind="stable")]
            class_offsets = target[row_indices].searchsorted(np.arange(class_count + 1))
        if calibration_weight is not None:
            calibration_weight = calibration_weight[row_indices]

        first_class, second_class = list_class_pairs(class_count).T.astype(np.int32)
        pair_count = len(first_class)
        variant_count = len(variants.fold)
        calibrates = (variants.fold > 0) & (calibration_weight is not None)
        model_count = variant_count - int(np.count_nonzero(calibrates))
        model_index = np.arange(variant_count, dtype=np.int32) % model_count
        function_index = np.arange(pair_count * variant_count, dtype=np.int32) % pair_count
        specs = ProblemSpecs(
            first_class=first_class[function_index],
            second_class=second_class[function_index],
            target_index=np.zeros(pair_count * variant_count, np.int8),
            weight_index=variants.fold.repeat(pair_count),
            cost=variants.cost.repeat(pair_count),
            epsilon=variants.epsilon.repeat(pair_count),
            nu=variants.nu.repeat(pair_count),
            model_index=model_index.repeat(pair_count),
            function_index=function_index,
            calibrates=calibrates.repeat(pair_count),
        )
        targets = target[row_indices][None].astype(np.float64)
        weights = weights.take(row_indices, axis=1)
        return cls(
            formulation, row_indices, class_offsets, specs, targets, weights, calibration_weight
        )

    @classmethod
    def from_multiple_targets(
        cls,
        formulation: Formulation,
        targets: np.ndarray,
        weights: np.ndarray,
        variants: Variants,
        calibration_weight: np.ndarray | None = None,
    ) -> Self:
        """Return the problems of a model for each row of `targets`: real values, or +1 and -1.

        `weights` has the shape (folds, targets, rows), and there is one variant for each fold. All
        folds but the first are for calibration.
        """
        target_count = len(targets)
        weights = weights.reshape(-1, targets.shape[1])
        row_indices = np.flatnonzero(weights.any(axis=0))
        class_offsets = np.array([0, len(row_indices)])
        if calibration_weight is not None:
            calibration_weight = calibration_weight[row_indices]

        problem_indices = np.arange(len(weights), dtype=np.int32)
        target_index = problem_indices % target_count
        zeros = np.zeros_like(problem_indices)
        specs = ProblemSpecs(
            first_class=zeros,
            second_class=zeros,
            target_index=target_index,
            weight_index=problem_indices,
            cost=variants.cost.repeat(target_count),
            epsilon=variants.epsilon.repeat(target_count),
            nu=variants.nu.repeat(target_count),
            model_index=target_index,
            function_index=zeros,
            calibrates=variants.fold.repeat(target_count) > 0,
        )
        targets = targets[:, row_indices].astype(np.float64, order="C")
        weights = weights.take(row_indices, axis=1)
        return cls(
            formulation, row_indices, class_offsets, specs, targets, weights, calibration_weight
        )

    @cached_property
    def class_sizes(self) -> np.ndarray:
        """The number of samples in each class."""
        return self.class_offsets[1:] - self.class_offsets[:-1]

    @cached_property
    def function_count(self) -> int:
        """The number of decision functions in a model."""
        return int(self.specs.function_index.max()) + 1

    @cached_property
    def model_count(self) -> int:
        return int(self.specs.model_index.max()) + 1

    def __len__(self) -> int:
        return len(self.specs.model_index)

    def count_samples(self, problem_indices: np.ndarray) -> np.ndarray:
        """Return the number of samples in each problem of `problem_indices`."""
        first_sizes = self.class_sizes.take(self.specs.first_class[problem_indices])
        if len(self.class_sizes) == 1:
            return first_sizes
        return first_sizes + self.class_sizes.take(self.specs.second_class[problem_indices])

    def get_model_mask(self, model_indices: range) -> np.ndarray:
        """Return a mask of the problems that are decision functions of `model_indices`."""
        model_index = self.specs.model_index
        is_in_range = (model_index >= model_indices.start) & (model_index < model_indices.stop)
        return is_in_range & ~self.specs.calibrates

    def is_positive(self, problem_indices: np.ndarray, sample_indices: np.ndarray) -> np.ndarray:
        """Return whether each sample has the label +1 in the corresponding problem."""
        if len(self.class_sizes) > 1:
            return sample_indices < self.class_offsets[self.specs.second_class[problem_indices]]
        return self.targets[self.specs.target_index[problem_indices], sample_indices] > 0

    def build_inputs(
        self, backend: Backend, problem_indices: np.ndarray
    ) -> tuple[ProblemInputs, list[tuple[int, int]]]:
        """Return the inputs of the batch `problem_indices` on the device, and its sample spans.

        `ProblemInputs.samples` indexes the concatenation of those spans.
        """
        xp = backend.xp
        specs = ProblemSpecs(*(column[problem_indices] for column in self.specs))
        is_class_used = np.zeros(len(self.class_sizes), bool)
        is_class_used[specs.first_class] = is_class_used[specs.second_class] = True

        # Each problem's row has three segments: its first class, its second class, and padding.
        first_sizes = self.class_sizes[specs.first_class]
        sample_counts = self.count_samples(problem_indices)
        columns = backend.arange(int(sample_counts.max()) + 1)[None, :]
        in_first_class = columns < backend.asarray(first_sizes[:, None])
        is_sample = columns < backend.asarray(sample_counts[:, None])

        def index_samples(
            class_starts: np.ndarray, row_offsets: np.ndarray | int, padding: int
        ) -> Array:
            first_start = class_starts[specs.first_class] + row_offsets
            second_start = class_starts[specs.second_class] - first_sizes + row_offsets
            indices = columns + xp.where(
                in_first_class,
                backend.asarray(first_start[:, None]),
                backend.asarray(second_start[:, None]),
            )
            return xp.where(is_sample, indices, padding)

        def gather_samples(vectors: np.ndarray, vector_indices: np.ndarray) -> Array:
            if not backend.is_host:  # with many targets, one batch uses few of the vectors
                used_indices, vector_indices = np.unique(vector_indices, return_inverse=True)
                vectors = vectors[used_indices]
            row_offsets = vector_indices.astype(np.int64) * len(self.row_indices)
            indices = index_samples(self.class_offsets, row_offsets, 0)
            return xp.where(is_sample, backend.take(backend.asarray(vectors.ravel()), indices), 0.0)

        if len(self.class_sizes) > 1:
            target = xp.where(in_first_class, backend.asarray(np.ones((1, 1))), -1.0)
        else:
            target = gather_samples(self.targets, specs.target_index)
        skipped_counts = np.where(is_class_used, 0, self.class_sizes).cumsum()
        inputs = ProblemInputs(
            index_samples(self.class_offsets[:-1] - skipped_counts, 0, -1),
            target,
            gather_samples(self.weights, specs.weight_index),
            backend.asarray(specs.cost[:, None]),
            backend.asarray(specs.epsilon[:, None]),
            specs.nu[:, None],
        )
        return inputs, self._get_sample_spans(is_class_used)

    def _get_sample_spans(self, is_class_used: np.ndarray) -> list[tuple[int, int]]:
        """Return the nonempty ranges of samples that cover the classes in `is_class_used`."""
        used_count = np.count_nonzero(is_class_used)
        if used_count == len(is_class_used):
            return [(0, len(self.row_indices))]
        if used_count == 2:
            # The classes of a single pair stay separate, so that batches can share the kernel
            # values within a class.
            class_ranges = np.flatnonzero(is_class_used)[:, None] + np.arange(2)
        else:
            is_boundary = np.diff(is_class_used, prepend=False, append=False)
            class_ranges = np.flatnonzero(is_boundary).reshape(-1, 2)
        spans = self.class_offsets[class_ranges].tolist()
        return [(start, stop) for start, stop in spans if start < stop]
