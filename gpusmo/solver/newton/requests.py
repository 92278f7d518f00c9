"""The device's part of a Newton step, for a batch of problems that read the same matrix.

Arguments and responses are on the host. Problems differ in their numbers of free variables, so
their arrays are padded to a common length. Each `execute_batch` synchronises once.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from gpusmo.backend import Array, Backend, Entries

_FEATURE_RIDGE = 1e-14  # relative to a diagonal entry; with less, rounding makes it indefinite
_MAX_GATHER_FRACTION = 0.25  # of the rows; beyond it a product with all of them is faster
# CuPy factorises larger matrices one by one, and padding then costs time. So those are batched
# only with matrices of at least this fraction of their order.
_MAX_BATCHED_ORDER = 256
_MIN_ORDER_FRACTION = 0.75


@dataclass(frozen=True, eq=False)
class DeviceMatrix:
    """A kernel matrix K or a factor Z of it, in float64, with a row for each sample."""

    backend: Backend
    values: Array
    max_scratch_values: int  # in one temporary array of several problems

    @cached_property
    def flat_values(self) -> Array:
        return self.backend.xp.reshape(self.values, (-1,))

    @cached_property
    def diagonal(self) -> np.ndarray:
        """The diagonal of a square matrix, on the host."""
        order = self.values.shape[0]
        return self.backend.to_host(self.flat_values[:: order + 1]).copy()


class KernelProduct(NamedTuple):
    """The response is `weights @ K[row_indices]`."""

    matrix: DeviceMatrix
    row_indices: np.ndarray
    weights: np.ndarray

    @classmethod
    def execute_batch(cls, requests: list[Self]) -> Sequence[np.ndarray]:
        matrix = requests[0].matrix
        images = _combine_kernel_rows(matrix, *_upload_weighted_rows(requests))
        return list(matrix.backend.to_host(images))


class FeatureProduct(NamedTuple):
    """The response is `v = offset + weights @ Z[row_indices]`, and `Z v`."""

    matrix: DeviceMatrix
    row_indices: np.ndarray
    weights: np.ndarray
    offset: np.ndarray

    @classmethod
    def execute_batch(cls, requests: list[Self]) -> Sequence[tuple[np.ndarray, np.ndarray]]:
        matrix = requests[0].matrix
        offsets = matrix.backend.asarray(np.array([request.offset for request in requests]))
        sums = _combine_feature_rows(matrix, *_upload_weighted_rows(requests))
        return _download_with_images(matrix, offsets + sums)


class KernelSolve(NamedTuple):
    """With F the `row_indices`, solves for c and the thresholds t in

        (K[F, F] + diag(ridge)) c + membership t = right_side,    membership^T c = 0.

    The response is c, t and `c @ K[F]`. A group with no row has the threshold 0.
    """

    matrix: DeviceMatrix
    row_indices: np.ndarray
    membership: np.ndarray  # (rows, groups): 1 in the column of the row's group
    ridge: np.ndarray
    right_side: np.ndarray

    @classmethod
    def execute_batch(cls, requests: list[Self]) -> Sequence[tuple[np.ndarray, ...]]:
        matrix = requests[0].matrix
        backend, xp = matrix.backend, matrix.backend.xp
        group_count = max(request.membership.shape[1] for request in requests)
        orders = [len(request.row_indices) + group_count for request in requests]

        def get_max_batch_size(order: int) -> int:
            min_order = 0.0
            if order > _MAX_BATCHED_ORDER:
                min_order = max(_MIN_ORDER_FRACTION * order, _MAX_BATCHED_ORDER + 1)
            similar_count = sum(min_order <= other <= order for other in orders)
            return min(similar_count, matrix.max_scratch_values // order**2)

        batches = list(_partition_by_size(orders, get_max_batch_size))
        outputs = [cls._solve_batch([requests[i] for i in batch], group_count) for batch in batches]
        flat_outputs = [xp.reshape(output, (-1,)) for output in outputs]
        values = backend.to_host(xp.concat(flat_outputs) if len(outputs) > 1 else flat_outputs[0])

        responses = {}
        start = 0
        for batch, output in zip(batches, outputs, strict=True):
            order = output.shape[1] - matrix.values.shape[1]
            for index in batch:
                row = values[start : start + output.shape[1]]
                start += output.shape[1]
                free_count, request_group_count = requests[index].membership.shape
                thresholds = row[order - group_count :][:request_group_count]
                responses[index] = row[:free_count], thresholds, row[order:]
        return [responses[index] for index in range(len(requests))]

    @classmethod
    def _solve_batch(cls, requests: list[Self], group_count: int) -> Array:
        """Return a row for each request: c with its padding, t, and `c @ K[F]`."""
        matrix = requests[0].matrix
        backend, xp = matrix.backend, matrix.backend.xp
        padded_count = max(len(request.row_indices) for request in requests)
        order = padded_count + group_count

        # Pivoting needs rows of similar size, so each system is scaled to a unit diagonal.
        # Padding, and a group with no row, get the equation x = 0.
        # The inputs are packed into two arrays to save copies. `indices` has each variable's column
        # in K, the flat offset of its row, and its row again with -1 for padding.
        indices = np.full((3, len(requests), order), -1, np.int64)
        packed = np.zeros((3 + group_count, len(requests), order))
        scale, diagonal, right_side, border = packed[0], packed[1], packed[2], packed[3:]
        diagonal[...] = 1.0
        for problem, request in enumerate(requests):
            free_count, request_group_count = request.membership.shape
            rows = problem, slice(free_count)
            indices[2][rows] = request.row_indices
            scale[rows] = (np.abs(matrix.diagonal[request.row_indices]) + request.ridge) ** -0.5
            diagonal[rows] = request.ridge * scale[rows] ** 2
            right_side[rows] = request.right_side * scale[rows]
            border[:request_group_count, *rows] = request.membership.T * scale[rows]
        border_norms = border.max(axis=2, keepdims=True)
        border /= np.where(border_norms > 0, border_norms, np.inf)
        diagonal[:, padded_count:] = border_norms[..., 0].T == 0
        scale[:, padded_count:] = 1 / np.where(border_norms > 0, border_norms, 1.0)[..., 0].T
        indices[0] = np.maximum(indices[2], 0)
        indices[1] = indices[0] * matrix.values.shape[1]

        indices, packed = backend.asarray(indices), backend.asarray(packed)
        scale = packed[0, ...]
        border = xp.permute_dims(packed[3:, ...], (1, 0, 2))
        systems = backend.take(matrix.flat_values, indices[1, :, :, None] + indices[0, :, None, :])
        systems *= scale[:, :, None]
        systems *= scale[:, None, :]
        systems[:, padded_count:, :] = border
        systems[:, :, padded_count:] = border.mT
        diagonals = _get_diagonals(backend, systems)
        diagonals += packed[1, ...]
        solutions = _solve_systems(backend, systems, packed[2, ...]) * scale
        images = _combine_kernel_rows(matrix, indices[2, ...], solutions)
        return xp.concat([solutions, images], axis=1)


class FeatureSolve(NamedTuple):
    """With R the rows `row_indices` of Z, each less its group's mean, solves for d in

        (R^T R + ridge I) d = ridge mismatch - R^T gradient_offset.

    The response is d and `Z d`.
    """

    matrix: DeviceMatrix
    row_indices: np.ndarray
    membership: np.ndarray  # (rows, groups): 1 in the column of the row's group
    ridge: float
    mismatch: np.ndarray
    gradient_offset: np.ndarray | None  # by row; None stands for zeros

    @classmethod
    def execute_batch(cls, requests: list[Self]) -> Sequence[tuple[np.ndarray, np.ndarray]]:
        matrix = requests[0].matrix
        feature_count = matrix.values.shape[1]
        sizes = [(len(request.row_indices) + feature_count) * feature_count for request in requests]
        batches = list(_partition_by_size(sizes, lambda size: matrix.max_scratch_values // size))
        parts = [cls._solve_batch([requests[index] for index in batch]) for batch in batches]
        steps = matrix.backend.xp.concat(parts) if len(parts) > 1 else parts[0]
        responses = _download_with_images(matrix, steps)
        return [responses[index] for index in np.argsort(np.concatenate(batches))]

    @classmethod
    def _solve_batch(cls, requests: list[Self]) -> Array:
        matrix = requests[0].matrix
        backend, xp = matrix.backend, matrix.backend.xp
        row_indices = _stack_padded([request.row_indices for request in requests])
        group_count = max(request.membership.shape[1] for request in requests)

        # The inputs are packed to save copies. `by_row` has the padding mask, the gradient offset,
        # the membership and the averaging weights; `by_feature` the ridge and `ridge * mismatch`.
        by_row = np.zeros((len(requests), 2 + 2 * group_count, row_indices.shape[1]))
        by_feature = np.empty((len(requests), 1 + matrix.values.shape[1]))
        for problem, request in enumerate(requests):
            free_count, request_group_count = request.membership.shape
            problem_rows = by_row[problem, :, :free_count]
            problem_rows[0] = 1.0
            if request.gradient_offset is not None:
                problem_rows[1] = request.gradient_offset
            problem_rows[2 : 2 + request_group_count] = request.membership.T
            membership = problem_rows[2 : 2 + group_count]
            group_sizes = membership.sum(axis=1, keepdims=True).clip(1)
            problem_rows[2 + group_count :] = membership / group_sizes
            by_feature[problem, 0] = request.ridge
            by_feature[problem, 1:] = request.ridge * request.mismatch
        by_row, by_feature = backend.asarray(by_row), backend.asarray(by_feature)
        membership = by_row[:, 2 : 2 + group_count, :]
        averaging = by_row[:, 2 + group_count :, :]

        rows = backend.take(matrix.values, backend.asarray(row_indices))
        rows -= membership.mT @ (averaging @ rows)
        if len(requests) > 1:
            rows *= by_row[:, 0, :, None]  # 0 for padding
        right_sides = by_feature[:, 1:]
        if any(request.gradient_offset is not None for request in requests):
            right_sides = right_sides - (by_row[:, 1:2, :] @ rows)[:, 0, :]
        systems = rows.mT @ rows
        diagonals = _get_diagonals(backend, systems)
        diagonals += diagonals * _FEATURE_RIDGE + by_feature[:, :1]
        scale = 1 / xp.sqrt(diagonals)
        systems *= scale[:, :, None]
        systems *= scale[:, None, :]
        return _solve_systems(backend, systems, right_sides * scale) * scale


def _partition_by_size(
    sizes: list[int], get_max_batch_size: Callable[[int], int]
) -> Iterator[list[int]]:
    """Split the indices of `sizes` into batches, each as long as its largest size allows."""
    remaining = sorted(range(len(sizes)), key=lambda index: -sizes[index])
    while remaining:
        batch_size = max(1, get_max_batch_size(sizes[remaining[0]]))
        yield remaining[:batch_size]
        remaining = remaining[batch_size:]


def _stack_padded(vectors: list[np.ndarray]) -> np.ndarray:
    """Stack `vectors` as rows, padded with zeros to at least one column."""
    stacked = np.zeros((len(vectors), max(1, *map(len, vectors))), vectors[0].dtype)
    for row, vector in zip(stacked, vectors, strict=True):
        row[: len(vector)] = vector
    return stacked


def _upload_weighted_rows(
    requests: Sequence[KernelProduct | FeatureProduct],
) -> tuple[Array, Array]:
    backend = requests[0].matrix.backend
    row_indices = _stack_padded([request.row_indices for request in requests])
    weights = _stack_padded([request.weights for request in requests])
    return backend.asarray(row_indices), backend.asarray(weights)


def _combine_kernel_rows(matrix: DeviceMatrix, row_indices: Array, weights: Array) -> Array:
    """Return `weights[p] @ K[row_indices[p]]` for each problem p. The index -1 is skipped."""
    backend = matrix.backend
    column_count = matrix.values.shape[1]
    sums = backend.zeros((weights.shape[0], column_count), backend.xp.float64)
    columns = backend.arange(column_count)[None, :]
    backend.add_rows(sums, Entries(matrix.values, row_indices, columns), weights)
    return sums


def _combine_feature_rows(matrix: DeviceMatrix, row_indices: Array, weights: Array) -> Array:
    """Return `weights[p] @ Z[row_indices[p]]` for each problem p.

    Z may have too few columns for `add_rows` to occupy a GPU.
    """
    backend, xp = matrix.backend, matrix.backend.xp
    problem_count, index_count = weights.shape
    row_count = matrix.values.shape[0]
    if problem_count * index_count < _MAX_GATHER_FRACTION * row_count:
        return (weights[:, None, :] @ backend.take(matrix.values, row_indices))[:, 0, :]
    if problem_count > 1:
        row_indices = row_indices + backend.arange(problem_count)[:, None] * row_count
    dense_weights = backend.sum_by_index(
        xp.reshape(row_indices, (-1,)), xp.reshape(weights, (-1,)), problem_count * row_count
    )
    return xp.reshape(dense_weights, (problem_count, row_count)) @ matrix.values


def _download_with_images(
    matrix: DeviceMatrix, vectors: Array
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return each row v of `vectors` with `Z v`, on the host."""
    backend = matrix.backend
    feature_count = vectors.shape[1]
    joined = backend.to_host(backend.xp.concat([vectors, vectors @ matrix.values.mT], axis=1))
    return [(row[:feature_count], row[feature_count:]) for row in joined]


def _get_diagonals(backend: Backend, systems: Array) -> Array:
    """Return a writable view of the diagonal of each of `systems`."""
    problem_count, order, _ = systems.shape
    return backend.xp.reshape(systems, (problem_count, -1), copy=False)[:, :: order + 1]


def _solve_systems(backend: Backend, systems: Array, right_sides: Array) -> Array:
    """Solve a batch of linear systems. A singular one gives values that are not finite."""
    xp = backend.xp
    try:
        if systems.shape[0] == 1:  # a batched factorisation would use one multiprocessor of a GPU
            return xp.linalg.solve(systems[0, ...], right_sides.mT).mT
        return xp.linalg.solve(systems, right_sides[:, :, None])[:, :, 0]
    except np.linalg.LinAlgError:
        return xp.full_like(right_sides, xp.nan)
