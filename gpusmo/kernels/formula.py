"""The kernels. Each is a function of one number z, which is computed for many pairs at once:

    linear     z = x . y                                     K = z
    poly       z = gamma x . y                               K = (z + coef0) ^ degree
    sigmoid    z = gamma x . y                               K = tanh(z + coef0)
    tanimoto   z = x . y                                     K = z / (x . x + y . y - z)
    rbf        z = -gamma |x - y|^2                          K = exp(z)
    laplacian  z = -gamma sum_k |x_k - y_k|                  K = exp(z)
    chi2       z = -gamma sum_k (x_k - y_k)^2 / (x_k + y_k)  K = exp(z)
    minmax     z = -sum_k |x_k - y_k| / sum_k (x_k + y_k)    K = (1 + z) / (1 - z)

The last three need a loop over differences, and the others a matrix product.

To add a kernel, subclass `Kernel` in this file. Its `name` is then a value of the estimators'
`kernel` parameter, of `--kernel` and of the model file, on every device.

`norms` always holds the squared norms of rows that have been multiplied by `Kernel.scale`. A row's
*error term* p is such that the error of K_ij is about p_i + p_j unit roundoffs; `rounding` builds
its bound on those.
"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from gpusmo.backend import Array, Backend, DifferenceTerm

KERNELS: dict[str, type["Kernel"]] = {}  # by name


@dataclass(frozen=True)
class Kernel:
    """A kernel function with its parameters.

    A subclass defines `name`, `compute_values`, `compute_value_bound` and `compute_error_terms`,
    and overrides the class attributes that differ.
    """

    gamma: float = 1.0
    degree: int = 3
    coef0: float = 0.0

    name: ClassVar[str]
    parameters: ClassVar[tuple[str, ...]] = ("gamma",)  # that the formula uses
    is_radial: ClassVar[bool] = False  # z is -gamma |x - y|^2, and not a dot product
    is_gaussian: ClassVar[bool] = False  # radial with K = exp(z), for which devices fuse the loop
    difference: ClassVar[DifferenceTerm | None] = None  # z is computed from the sum of this term
    uses_norms: ClassVar[bool] = False  # `compute_values_with_norms` replaces `compute_values`
    is_linear: ClassVar[bool] = False  # K b is X (X^T b), so no kernel row is needed
    is_precomputed: ClassVar[bool] = False  # the data is the kernel matrix itself
    is_nonnegative: ClassVar[bool] = False
    has_slope: ClassVar[bool] = False  # `compute_slope` is implemented
    transform_cost: ClassVar[float] = 1.0  # of `compute_values`, relative to `exp`
    # The largest error that rounding row i itself adds to K_ij, as a fraction of p_i + p_j.
    row_rounding_fraction: ClassVar[float] = 1.0
    # The largest `compute_sensitivity` at which float32 is tried. Its square does not overflow.
    float32_limit: ClassVar[float] = 1e12

    def __init_subclass__(cls) -> None:
        KERNELS[cls.name] = cls

    @property
    def scale(self) -> float:
        """The factor on each row that puts gamma into their product."""
        if "gamma" not in self.parameters:
            return 1.0
        return (2 * self.gamma if self.is_radial else self.gamma) ** 0.5

    @property
    def is_positive_definite(self) -> bool:
        """False is always safe: it only disables some optimisations."""
        return False

    def compute_values(self, backend: Backend, z: Array) -> Array:
        """Return K from `z`, which may be overwritten."""
        raise NotImplementedError

    def compute_values_with_norms(
        self, backend: Backend, z: Array, left_norms: Array, right_norms: Array
    ) -> Array:
        """Return K from `z` and the norms of its rows and columns, in shapes that broadcast."""
        raise NotImplementedError

    def compute_value_bound(self, norms: np.ndarray) -> np.ndarray:
        """Return a bound on |K| among rows with at most these `norms`."""
        raise NotImplementedError

    def compute_error_terms(
        self, z_errors: np.ndarray, norms: np.ndarray, exp_error: float
    ) -> np.ndarray:
        """Return each row's p, if the error of z_ij is `z_errors[i] + z_errors[j]` unit roundoffs.

        That is the slope of K times `z_errors`, plus half of the error that `compute_values` adds.
        `exp_error` is the error of the device's `exp`.
        """
        raise NotImplementedError

    def compute_slope(self, backend: Backend, K: Array) -> Array:
        """Return |dK/dz| from `K`, if `has_slope`.

        It tightens the error bound where z is a dot product and most slopes are far below the
        maximum.
        """
        raise NotImplementedError

    def compute_sensitivity(self, norms: np.ndarray) -> np.ndarray:
        """Return the approximate error of K among rows with these `norms`, in machine epsilons."""
        return self.compute_value_bound(norms) * (1 + norms)

    def combine_error_terms(self, row_terms: np.ndarray, other_terms: np.ndarray) -> np.ndarray:
        """Return the error of K_ij in unit roundoffs from p_i and p_j; homogeneous in them."""
        return row_terms + other_terms

    def compute_displacement(self, error_terms: np.ndarray) -> np.ndarray:
        """Return the distance by which rounding moves rows in feature space, in unit roundoffs."""
        return np.full_like(error_terms, np.inf)


class RBF(Kernel):
    name = "rbf"
    is_radial = True
    is_gaussian = True
    is_nonnegative = True
    is_positive_definite = True
    float32_limit = 1e5  # a value then has an error of 1%

    def compute_values(self, backend: Backend, z: Array) -> Array:
        return backend.apply_elementwise("exp", z)

    def compute_value_bound(self, norms: np.ndarray) -> np.ndarray:
        return np.ones_like(norms)

    def compute_error_terms(
        self, z_errors: np.ndarray, norms: np.ndarray, exp_error: float
    ) -> np.ndarray:
        return z_errors + exp_error / 2

    def combine_error_terms(self, row_terms: np.ndarray, other_terms: np.ndarray) -> np.ndarray:
        # The error is proportional to K_ij, which decays faster than p_j grows.
        return np.fmin(row_terms + other_terms, 3 * row_terms)

    def compute_displacement(self, error_terms: np.ndarray) -> np.ndarray:
        return error_terms


class Linear(Kernel):
    name = "linear"
    parameters = ()
    is_linear = True
    is_positive_definite = True

    def compute_values(self, backend: Backend, z: Array) -> Array:
        return z

    def compute_value_bound(self, norms: np.ndarray) -> np.ndarray:
        return norms

    def compute_sensitivity(self, norms: np.ndarray) -> np.ndarray:
        return norms

    def compute_error_terms(
        self, z_errors: np.ndarray, norms: np.ndarray, exp_error: float
    ) -> np.ndarray:
        return z_errors

    def combine_error_terms(self, row_terms: np.ndarray, other_terms: np.ndarray) -> np.ndarray:
        # By Cauchy-Schwarz, the error is at most the geometric mean of those on the diagonal.
        return 2 * np.sqrt(row_terms) * np.sqrt(other_terms)

    def compute_displacement(self, error_terms: np.ndarray) -> np.ndarray:
        return np.sqrt(2 * error_terms)


class Polynomial(Kernel):
    name = "poly"
    parameters = ("degree", "gamma", "coef0")
    has_slope = True
    combine_error_terms = Linear.combine_error_terms

    @property
    def is_positive_definite(self) -> bool:
        return self.coef0 >= 0

    def compute_values(self, backend: Backend, z: Array) -> Array:
        if self.degree == 0:
            return backend.xp.ones_like(z)
        if self.coef0:
            z += self.coef0
        power = z
        for bit in f"{self.degree:b}"[1:]:  # repeated squaring, since `pow` is many times slower
            if power is z:
                power = z * z
            else:
                power *= power
            if bit == "1":
                power *= z
        return power

    def compute_value_bound(self, norms: np.ndarray) -> np.ndarray:
        return (norms + abs(self.coef0)) ** self.degree

    def compute_slope(self, backend: Backend, K: Array) -> Array:
        return self.degree * abs(K) ** (1 - 1 / max(1, self.degree))

    def compute_sensitivity(self, norms: np.ndarray) -> np.ndarray:
        return self.degree * self.compute_value_bound(norms)

    def compute_error_terms(
        self, z_errors: np.ndarray, norms: np.ndarray, exp_error: float
    ) -> np.ndarray:
        base = norms + abs(self.coef0)
        return self.degree * base ** max(self.degree - 1, 0) * (z_errors + base / 2)

    def compute_displacement(self, error_terms: np.ndarray) -> np.ndarray:
        return np.sqrt(2 * error_terms * self.degree)


class Sigmoid(Kernel):
    name = "sigmoid"
    parameters = ("gamma", "coef0")
    has_slope = True
    # The slope of tanh times z is below 1/2, and each error term is at least 1/2.
    row_rounding_fraction = 0.25

    def compute_values(self, backend: Backend, z: Array) -> Array:
        if self.coef0:
            z += self.coef0
        return backend.apply_elementwise("tanh", z)

    def compute_slope(self, backend: Backend, K: Array) -> Array:
        return 1 - K * K + 2.0**-52  # where K has been rounded to 1, the slope is still positive

    def compute_value_bound(self, norms: np.ndarray) -> np.ndarray:
        return np.ones_like(norms)

    def compute_error_terms(
        self, z_errors: np.ndarray, norms: np.ndarray, exp_error: float
    ) -> np.ndarray:
        return z_errors + (1 + abs(self.coef0)) / 2


class Tanimoto(Kernel):
    """Two rows of zeros have the value 1, as any equal rows do."""

    name = "tanimoto"
    parameters = ()
    uses_norms = True
    is_positive_definite = True
    transform_cost = 5.0

    def compute_values_with_norms(
        self, backend: Backend, z: Array, left_norms: Array, right_norms: Array
    ) -> Array:
        # K = 1 - |x - y|^2 / union, in which the smallest normal number turns 0 / 0 into 0.
        union = left_norms + right_norms
        union -= z
        z -= union
        union += float(backend.xp.finfo(z.dtype).smallest_normal)
        z /= union
        z += 1
        return z

    def compute_value_bound(self, norms: np.ndarray) -> np.ndarray:
        return np.ones_like(norms)

    def compute_sensitivity(self, norms: np.ndarray) -> np.ndarray:
        # K does not depend on the scale of the data, but the norms must not overflow.
        return np.maximum(4, norms * 1e-18)

    def compute_error_terms(
        self, z_errors: np.ndarray, norms: np.ndarray, exp_error: float
    ) -> np.ndarray:
        # The denominator is at least half the sum of the norms, so only relative errors matter.
        return 1 + 2 * np.divide(z_errors, norms, out=np.zeros_like(norms), where=norms > 0)

    def compute_displacement(self, error_terms: np.ndarray) -> np.ndarray:
        # A small relative change of a row moves it about that far in feature space.
        return error_terms


class Laplacian(Kernel):
    name = "laplacian"
    difference = DifferenceTerm.ABSOLUTE
    scale = 1.0
    is_nonnegative = True
    is_positive_definite = True
    compute_values = RBF.compute_values
    compute_value_bound = RBF.compute_value_bound
    compute_error_terms = RBF.compute_error_terms
    compute_displacement = RBF.compute_displacement


class ChiSquared(Laplacian):
    """For nonnegative rows. A column in which both rows are zero adds nothing."""

    name = "chi2"
    difference = DifferenceTerm.CHI_SQUARED


class MinMax(Kernel):
    """sum min(x, y) / sum max(x, y), for nonnegative rows. Two rows of zeros have the value 1."""

    name = "minmax"
    parameters = ()
    difference = DifferenceTerm.ABSOLUTE
    is_nonnegative = True
    is_positive_definite = True
    transform_cost = Tanimoto.transform_cost
    compute_value_bound = Tanimoto.compute_value_bound
    compute_displacement = Tanimoto.compute_displacement

    def compute_values(self, backend: Backend, z: Array) -> Array:
        denominator = 1 - z
        z += 1
        z /= denominator
        return z

    def compute_sensitivity(self, norms: np.ndarray) -> np.ndarray:
        # K does not depend on the scale of the data, but the row sums must not overflow float64.
        return np.maximum(4, norms * 1e-150)

    def compute_error_terms(
        self, z_errors: np.ndarray, norms: np.ndarray, exp_error: float
    ) -> np.ndarray:
        return 1 + 2 * z_errors


class Precomputed(Kernel):
    """The user or a callable supplies the values, so only their sums have rounding errors."""

    name = "precomputed"
    parameters = ()
    is_precomputed = True
    is_positive_definite = True
    compute_displacement = Linear.compute_displacement
