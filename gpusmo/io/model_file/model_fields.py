"""A `Model` as the named fields of a model file, and back. Reading validates every field."""

from typing import Any

import numpy as np
from scipy import sparse

from gpusmo.io.model_file.container import Arrays
from gpusmo.io.model_file.fields import Fields, require_field, to_json
from gpusmo.kernels.formula import KERNELS, Kernel
from gpusmo.model.model import Model


def serialize_model(model: Model) -> tuple[dict[str, Any], Arrays]:
    kernel = model.kernel
    fields = {
        "kernel": {
            "name": kernel.name,
            "gamma": kernel.gamma,
            "degree": kernel.degree,
            "coef0": kernel.coef0,
        },
        "rounding": to_json(model.accuracy),
    }
    if np.isfinite(model.norm):
        fields["norm"] = model.norm
    arrays = {
        "support": model.support,
        "n_support": model.counts,
        "coefficients": model.dual_coef[:, 0] if model.dual_coef.ndim == 3 else model.dual_coef,
        "intercepts": model.intercept.ravel(),
    }
    vectors = model.vectors
    if sparse.issparse(vectors):
        arrays["vector_values"] = vectors.data
        arrays["vector_columns"] = vectors.indices
        arrays["vector_starts"] = vectors.indptr
    elif not kernel.is_precomputed:
        arrays["vectors"] = vectors
    if model.sigmoids is not None:
        arrays["sigmoids"] = model.sigmoids
    if model.tie_ranks is not None:
        arrays["tie_ranks"] = model.tie_ranks
    return fields, arrays


def deserialize_model(
    fields: Fields, sample_count: int, feature_count: int, is_stacked: bool
) -> Model:
    """Return the model, whose training data had the shape (`sample_count`, `feature_count`).

    If `is_stacked`, it has one decision function for each target.
    """
    kernel = _deserialize_kernel(fields.get_object("kernel"))
    support = fields.get_array("support", "i", None)
    class_sizes = fields.get_array("n_support", "i", None)
    vector_count = len(support)
    class_count = len(class_sizes)
    require_field(((support >= 0) & (support < sample_count)).all(), "support")
    require_field(class_count and class_sizes.min() >= 0, "n_support")
    require_field(sum(class_sizes.tolist()) == vector_count, "n_support")  # Python cannot overflow
    if is_stacked:
        intercepts = fields.get_array("intercepts", "f", None)[:, None]
        coefficients = fields.get_array("coefficients", "f", len(intercepts), vector_count)[:, None]
    else:
        pair_count = class_count * (class_count - 1) // 2
        intercepts = fields.get_array("intercepts", "f", max(1, pair_count))
        coefficients = fields.get_array("coefficients", "f", max(1, class_count - 1), vector_count)
    require_field(intercepts.size, "intercepts")

    sigmoids = None
    if "sigmoids" in fields.arrays:
        sigmoids = fields.get_array("sigmoids", "f", 2, intercepts.size)
    accuracy = fields.get_value("rounding", float)
    require_field(accuracy >= 0, "rounding")
    norm = fields.get_value("norm", float) if "norm" in fields.values else np.nan
    require_field(not norm < 0, "norm")
    tie_ranks = None
    if "tie_ranks" in fields.arrays:
        tie_ranks = fields.get_array("tie_ranks", "i", class_count)
        require_field(sorted(tie_ranks.tolist()) == list(range(class_count)), "tie_ranks")

    if kernel.is_precomputed:
        require_field(sample_count == feature_count, "n_samples")
        vectors = np.empty((0, 0))
    elif "vectors" in fields.arrays:
        vectors = fields.get_array("vectors", "biuf", vector_count, feature_count)
    else:
        vectors = _deserialize_sparse_vectors(fields, vector_count, feature_count)
    return Model(
        kernel=kernel,
        support=support,
        vectors=vectors,
        counts=class_sizes,
        dual_coef=coefficients,
        intercept=intercepts,
        accuracy=accuracy,
        sigmoids=sigmoids,
        norm=norm,
        tie_ranks=tie_ranks,
    )


def _deserialize_kernel(fields: Fields) -> Kernel:
    name = fields.get_value("name", str)
    degree = fields.get_value("degree", int)
    gamma = float(fields.get_value("gamma", float, int))
    coef0 = float(fields.get_value("coef0", float, int))
    require_field(name in KERNELS and degree >= 0 and 0 <= gamma < np.inf, "kernel")
    require_field(np.isfinite(coef0), "kernel")
    return KERNELS[name](gamma, degree, coef0)


def _deserialize_sparse_vectors(
    fields: Fields, vector_count: int, feature_count: int
) -> sparse.csr_matrix:
    """Validate every index, since the compiled loops check no bounds."""
    data = fields.get_array("vector_values", "biuf", None)
    indices = fields.get_array("vector_columns", "i", len(data))
    indptr = fields.get_array("vector_starts", "i", vector_count + 1)
    is_sorted = (indptr[:-1] <= indptr[1:]).all()
    require_field(indptr[0] == 0 and indptr[-1] == len(data) and is_sorted, "vector_starts")
    require_field(((indices >= 0) & (indices < feature_count)).all(), "vector_columns")
    vectors = sparse.csr_matrix((data, indices, indptr), (vector_count, feature_count))
    require_field(vectors.has_canonical_format, "vector_columns")
    return vectors
