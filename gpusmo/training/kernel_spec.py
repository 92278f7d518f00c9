"""The kernel parameters of a fit, and the resolution of gamma="scale" and gamma="auto"."""

from dataclasses import dataclass
from math import inf

import numpy as np

from gpusmo.kernels.formula import KERNELS, Kernel
from gpusmo.training.executor import Executor


@dataclass(frozen=True)
class KernelSpec:
    """The parameters of a kernel, whose `gamma` may still depend on the data."""

    name: str
    gamma: float | str
    degree: int
    coef0: float

    @property
    def uses_variance(self) -> bool:
        """Whether gamma depends on the values of the training rows."""
        return self.gamma == "scale" and "gamma" in KERNELS[self.name].parameters

    def create_kernel(self, executor: Executor, row_indices: np.ndarray | None = None) -> Kernel:
        """Return the kernel for the data of `executor`.

        gamma="scale" uses the variance of the rows `row_indices`, or by default of all rows.
        """
        variance = executor.compute_variance(row_indices) if self.uses_variance else 1.0
        return self.create_kernel_with_gamma(self.compute_gamma(executor.feature_count, variance))

    def create_kernel_with_gamma(self, gamma: float) -> Kernel:
        return KERNELS[self.name](gamma, int(self.degree), float(self.coef0))

    def compute_gamma(self, feature_count: int, variance: float) -> float:
        """Return the value of gamma for data whose entries have `variance`."""
        if not isinstance(self.gamma, str):
            return float(self.gamma)
        if not self.uses_variance:
            return 1 / feature_count
        # This exponent makes the kernel values independent of the unit of the data.
        exponent = 0.5 if KERNELS[self.name].difference else 1
        gamma = 1 / (feature_count * variance**exponent or 1)
        if not 0 < gamma < inf:
            raise ValueError("The variance of X overflows in gamma='scale'. Scale the features.")
        return gamma
