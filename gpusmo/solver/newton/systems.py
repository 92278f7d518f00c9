"""The linear systems of one problem's Newton steps. `requests` has the device's part.

`proximal` iterates on coefficients x and a function w. A system stores their *mismatch* e = x - w,
as a function in the kernel's feature space, and its values K e, the *residual*. With P the
projection on changes of the free variables that preserve each group's sum, a Newton direction d for
w solves

    d + P sigma (K d + g) = e

The *gradient offset* g is a part of the gradient that does not come from the mismatch. The system
is solved in the free variables for any kernel, or in the features of a factor of K.
"""

from typing import NamedTuple, Protocol

import numpy as np

from gpusmo.backend.cost_model import estimate_newton_step_seconds
from gpusmo.solver.newton.lockstep import Coroutine
from gpusmo.solver.newton.requests import (
    DeviceMatrix,
    FeatureProduct,
    FeatureSolve,
    KernelProduct,
    KernelSolve,
)

# The minimum ridge on a diagonal entry, relative to it. Below some tens of epsilon, rounding makes
# the matrix indefinite.
_KERNEL_RIDGE = 1e-13


class NewtonDirection(NamedTuple):
    values: np.ndarray  # K d + g, minus each group's change of threshold
    decrement: float  # <d, e>
    curvature: float  # <d, d>


class NewtonSystem(Protocol):
    residual: np.ndarray  # K e, by variable

    def get_step_sizes(self, sigma: float) -> np.ndarray:
        """Return `sigma` for each variable, or less where the minimum ridge requires it."""

    def estimate_step_seconds(self, free_count: int) -> float: ...

    def reset_mismatch(self) -> None:
        """Set w to x."""

    def compute_direction(
        self,
        free_indices: np.ndarray,
        membership: np.ndarray,
        sigma: np.ndarray,
        gradient_offset: np.ndarray | None,
    ) -> Coroutine[NewtonDirection]:
        """Solve for d. `membership` is the (variables, groups) indicator matrix."""

    def apply_step(self, step_length: float, delta_coef: np.ndarray) -> Coroutine[None]:
        """Move w by `step_length` along the last direction, and x by `delta_coef`."""


class KernelSystem:
    """Solves with the free variables' block of K, bordered by the equality constraints."""

    def __init__(self, matrix: DeviceMatrix, row_indices: np.ndarray) -> None:
        """Take K among some samples as `matrix`, and each variable's row in it."""
        self._matrix = matrix
        self._row_indices = row_indices
        self._min_ridge = _KERNEL_RIDGE * np.abs(matrix.diagonal[row_indices])
        self.reset_mismatch()

    def get_step_sizes(self, sigma: float) -> np.ndarray:
        return 1 / np.maximum(1 / sigma, self._min_ridge)

    def estimate_step_seconds(self, free_count: int) -> float:
        tuning = self._matrix.backend.tuning
        return estimate_newton_step_seconds(tuning, self._matrix.values.shape[0], free_count, None)

    def reset_mismatch(self) -> None:
        self._mismatch, self.residual = np.zeros((2, len(self._row_indices)))

    def compute_direction(
        self,
        free_indices: np.ndarray,
        membership: np.ndarray,
        sigma: np.ndarray,
        gradient_offset: np.ndarray | None,
    ) -> Coroutine[NewtonDirection]:
        self._direction = self._mismatch.copy()  # d
        self._direction_image = self.residual  # K d
        values = self.residual if gradient_offset is None else self.residual + gradient_offset
        free_sigma = sigma[free_indices]
        if len(free_indices):
            correction, thresholds, image = yield KernelSolve(
                self._matrix,
                self._row_indices[free_indices],
                membership[free_indices],
                ridge=1 / free_sigma,
                right_side=values[free_indices],
            )
            image = image[self._row_indices]
            self._direction[free_indices] -= correction
            self._direction_image = self.residual - image
            values = values - image - membership.dot(thresholds)
            values[free_indices] = correction / free_sigma  # equal, but without the cancellation
        curvature = float(self._direction @ self._direction_image)
        decrement = curvature + values[free_indices] ** 2 @ free_sigma
        return NewtonDirection(values, decrement, curvature)

    def apply_step(self, step_length: float, delta_coef: np.ndarray) -> Coroutine[None]:
        (updated,) = (delta_coef != 0).nonzero()
        image = yield KernelProduct(self._matrix, self._row_indices[updated], delta_coef[updated])
        self._mismatch += delta_coef - step_length * self._direction
        delta_residual = image[self._row_indices] - step_length * self._direction_image
        self.residual = self.residual + delta_residual


class FeatureSystem:
    """For K = Z Z^T. Solves with the free rows' covariance, whose order is the feature count."""

    def __init__(self, matrix: DeviceMatrix, row_indices: np.ndarray) -> None:
        """Take Z as `matrix`, and each variable's row in it."""
        self._matrix = matrix
        self._row_indices = row_indices
        self.reset_mismatch()

    def get_step_sizes(self, sigma: float) -> np.ndarray:
        return np.full(len(self._row_indices), sigma)

    def estimate_step_seconds(self, free_count: int) -> float:
        sample_count, feature_count = self._matrix.values.shape
        tuning = self._matrix.backend.tuning
        return estimate_newton_step_seconds(tuning, sample_count, free_count, feature_count)

    def reset_mismatch(self) -> None:
        self._mismatch = np.zeros(self._matrix.values.shape[1])
        self.residual = np.zeros(len(self._row_indices))

    def compute_direction(
        self,
        free_indices: np.ndarray,
        membership: np.ndarray,
        sigma: np.ndarray,
        gradient_offset: np.ndarray | None,
    ) -> Coroutine[NewtonDirection]:
        free_membership = membership[free_indices]
        self._direction = self._mismatch
        values = self.residual
        if len(free_indices):
            self._direction, image = yield FeatureSolve(
                self._matrix,
                self._row_indices[free_indices],
                free_membership,
                ridge=1 / float(sigma[0]),
                mismatch=self._mismatch,
                gradient_offset=None if gradient_offset is None else gradient_offset[free_indices],
            )
            values = image[self._row_indices]
        if gradient_offset is not None:
            values = values + gradient_offset
        group_means = values[free_indices] @ free_membership / free_membership.sum(axis=0).clip(1)
        return NewtonDirection(
            values - membership.dot(group_means),
            decrement=float(self._direction @ self._mismatch),
            curvature=float(self._direction @ self._direction),
        )

    def apply_step(self, step_length: float, delta_coef: np.ndarray) -> Coroutine[None]:
        (updated,) = (delta_coef != 0).nonzero()
        self._mismatch, image = yield FeatureProduct(
            self._matrix,
            self._row_indices[updated],
            delta_coef[updated],
            offset=self._mismatch - step_length * self._direction,
        )
        self.residual = image[self._row_indices]
