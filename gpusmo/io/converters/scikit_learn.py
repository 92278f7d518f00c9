"""`to_sklearn` and `from_sklearn`.

Both libraries keep a model in LIBSVM's layout. scikit-learn has no public way to set one, or to
read the gamma that "scale" stood for, so only this module uses its private attributes.
"""

from collections.abc import Callable, Collection
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import clone
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputRegressor
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import LabelBinarizer
from sklearn.svm import _classes as svm  # since `patch_sklearn` replaces the public names
from sklearn.utils.validation import check_is_fitted

from gpusmo.estimators.classifiers import SVC, NuSVC
from gpusmo.estimators.many_targets import MultiOutputSVR, OneVsRestSVC
from gpusmo.estimators.one_class import OneClassSVM
from gpusmo.estimators.pipelines import get_public_estimator
from gpusmo.estimators.regressors import SVR, NuSVR
from gpusmo.io.converters.imported_state import build_imported_state
from gpusmo.io.converters.sklearn_transformers import (
    convert_encoder,
    convert_scaler,
    copy_feature_attributes,
)
from gpusmo.io.encoding import TableEncoder
from gpusmo.io.scaling import FeatureScaler
from gpusmo.kernels.formula import KERNELS
from gpusmo.model.class_order import get_tie_break_order, reorder_classes
from gpusmo.model.linear_export import collapse_if_ill_conditioned
from gpusmo.model.model import Model, list_class_pairs

SKLEARN_CLASSES: dict[type, type] = {
    SVC: svm.SVC,
    NuSVC: svm.NuSVC,
    SVR: svm.SVR,
    NuSVR: svm.NuSVR,
    OneClassSVM: svm.OneClassSVM,
}
EXPORTABLE_CLASSES = (*SKLEARN_CLASSES, OneVsRestSVC, MultiOutputSVR)
_GPUSMO_CLASSES = {value: key for key, value in SKLEARN_CLASSES.items()}
_SKLEARN_KERNELS = ("linear", "poly", "precomputed", "rbf", "sigmoid")
_SATURATED_LOG_ODDS = 50.0  # beyond the value at which LIBSVM clips a pair's probability


def to_sklearn(model: Any) -> Any:
    """Return a fitted model as scikit-learn's estimator of the same name, with no refit.

    Parameters
    ----------
    model : estimator, search or Pipeline
        An estimator; a refitted search, which stands for its `best_estimator_`; or a Pipeline
        that ends in either. It is not changed.

    Returns
    -------
    estimator or Pipeline
        It predicts without gpusmo. `OneVsRestSVC` becomes a `OneVsRestClassifier`, and
        `MultiOutputSVR` a `MultiOutputRegressor`. A Pipeline's earlier steps are copies, and a
        scaler from `gpusmo.io.scaling` becomes a `StandardScaler` with the same center and spread.
        A `TableEncoder` becomes a `ColumnTransformer`, or a `SimpleImputer` if that is enough.

    Raises
    ------
    ValueError
        If the model is not fitted, or scikit-learn has no such class, step or kernel.

    See Also
    --------
    from_sklearn : The reverse.

    Examples
    --------
    >>> from gpusmo import SVC, to_sklearn
    >>> model = to_sklearn(SVC(C=10).fit([[0], [1]], ["no", "yes"]))
    >>> type(model).__module__.startswith("sklearn.svm"), model.predict([[0.9]]).tolist()
    (True, ['yes'])
    """
    return _convert_model(model, _export_estimator, _export_transformer)


def from_sklearn(model: Any, device: str = "auto") -> Any:
    """Return a model that scikit-learn fitted as gpusmo's estimator, with no refit.

    Parameters
    ----------
    model : estimator, search or Pipeline
        An `SVC`, `NuSVC`, `SVR`, `NuSVR` or `OneClassSVM` of `sklearn.svm`; a refitted search,
        which stands for its `best_estimator_`; or a Pipeline that ends in either. It is not
        changed.
    device : str, default="auto"
        Where the model predicts: "auto", "cpu", "cuda" or "cuda:N".

    Returns
    -------
    estimator or Pipeline
        A Pipeline's earlier steps are copies. `kkt_gap_` and `dual_objective_` are NaN.

    Raises
    ------
    ValueError
        If the model is not fitted, or is of another class, a subclass included.

    See Also
    --------
    to_sklearn : The reverse.

    Examples
    --------
    >>> from sklearn import svm
    >>> from gpusmo import from_sklearn
    >>> model = from_sklearn(svm.SVC(C=10).fit([[0], [1]], ["no", "yes"]))
    >>> type(model).__module__.startswith("gpusmo"), model.predict([[0.9]]).tolist()
    (True, ['yes'])
    """
    return _convert_model(model, partial(_import_estimator, device=device), deepcopy)


def validate_estimator_class(
    estimator: Any, supported_classes: Collection[type], function_name: str
) -> None:
    """Raise `ValueError` unless `estimator` is fitted and of one of the `supported_classes`.

    A subclass is rejected too, since conversion would lose its own behaviour.
    """
    estimator_class = type(estimator)
    if estimator_class not in supported_classes:
        library = next(iter(supported_classes)).__module__.partition(".")[0]
        class_names = ", ".join(supported.__name__ for supported in supported_classes)
        raise ValueError(
            f"{function_name} cannot convert a {estimator_class.__module__}."
            f"{estimator_class.__name__}. It takes {library}'s {class_names}, also as the end of "
            "a Pipeline."
        )
    check_is_fitted(estimator)


def _convert_model(
    model: Any, convert_estimator: Callable[[Any], Any], convert_transformer: Callable[[Any], Any]
) -> Any:
    """Convert an estimator, a search's best estimator, or each step of a Pipeline."""
    if hasattr(model, "best_estimator_"):
        return _convert_model(model.best_estimator_, convert_estimator, convert_transformer)
    if type(model) is not Pipeline:
        return convert_estimator(model)
    *transformers, final_step = (step for _, step in model.steps)
    final_step = _convert_model(final_step, convert_estimator, convert_transformer)
    return _replace_steps(model, [*map(convert_transformer, transformers), final_step])


def _replace_steps(pipeline: Pipeline, steps: list[Any]) -> Pipeline:
    """Return a new Pipeline of `steps`, with the parameters and step names of `pipeline`."""
    named_steps = [(name, step) for (name, _), step in zip(pipeline.steps, steps, strict=True)]
    return Pipeline(**pipeline.get_params(deep=False) | {"steps": named_steps})


def _export_transformer(step: Any) -> Any:
    """Return a copy of a Pipeline's transformer that does not need gpusmo."""
    if type(step) is Pipeline:
        return _replace_steps(step, [_export_transformer(inner) for _, inner in step.steps])
    if type(step) is FeatureScaler:
        return convert_scaler(step)
    if type(step) is TableEncoder:
        return convert_encoder(step)
    if type(step).__module__.startswith("gpusmo."):
        raise ValueError(
            f"scikit-learn has no {type(step).__name__}. Keep that step, and convert those after "
            "it, as in to_sklearn(model[1:])."
        )
    return deepcopy(step)


def _clone_as_class(source: Any, target_class: type) -> Any:
    """Return an unfitted `target_class` with the parameters and feature attributes of `source`."""
    target = target_class()
    parameters = source.get_params(deep=False)
    # `cache_size` limits different things in the two libraries, and each has its own value of
    # `probability` for a model without probabilities.
    excluded_names = {"cache_size", "probability", "kernel"}
    names = (parameters.keys() & target.get_params().keys()) - excluded_names
    target.set_params(kernel=source.kernel, **{name: deepcopy(parameters[name]) for name in names})
    if hasattr(source, "predict_proba"):
        target.set_params(probability=True)
    copy_feature_attributes(source, target)
    return target


def _export_estimator(source: Any) -> Any:
    """Return scikit-learn's counterpart of the fitted gpusmo estimator `source`."""
    source = get_public_estimator(source)
    validate_estimator_class(source, EXPORTABLE_CLASSES, "to_sklearn")
    if type(source) not in SKLEARN_CLASSES:
        return _export_stack(source)
    state = source.get_fitted_state()
    model = state.model
    if model.kernel.name not in _SKLEARN_KERNELS:
        raise ValueError(
            f"scikit-learn's SVMs have no {model.kernel.name} kernel. They have "
            f"{', '.join(_SKLEARN_KERNELS)}; fit with one of those."
        )
    target = _clone_as_class(source, SKLEARN_CLASSES[type(source)])
    if state.classes is not None:
        order = get_tie_break_order(model)  # scikit-learn gives a tied vote to the first class
        model = reorder_classes(model, order)
        target.classes_ = state.classes[order]
        target.class_weight_ = state.class_weights[order]
    target._probA, target._probB = _export_sigmoids(model)
    model = collapse_if_ill_conditioned(model, source.tol)
    target._sparse = sparse.issparse(model.vectors)
    target._gamma = float(model.kernel.gamma)
    if callable(source.kernel):
        target._BaseLibSVM__Xfit = state.training_rows
    target.support_ = model.support.astype(np.int32)
    target.support_vectors_ = _export_matrix(model.vectors)
    target._n_support = np.resize(model.counts, max(2, len(model.counts))).astype(np.int32)
    target._dual_coef_ = _export_coefficients(model.dual_coef, target._sparse)
    target._intercept_ = model.intercept.astype(np.float64)
    sign = -1 if len(model.counts) == 2 else 1  # as in a binary SVC's public attributes
    target.dual_coef_ = sign * target._dual_coef_
    target.intercept_ = sign * target._intercept_
    target._effective_probability = model.sigmoids is not None
    target.shape_fit_ = state.shape
    target.fit_status_ = source.fit_status_
    target._num_iter = np.minimum(state.iterations, np.iinfo(np.int32).max).astype(np.int32)
    target.n_iter_ = target._num_iter.item() if state.classes is None else target._num_iter
    if type(source) is OneClassSVM:
        target.offset_ = -target._intercept_
    return target


def _export_stack(source: OneVsRestSVC | MultiOutputSVR) -> Any:
    """Return scikit-learn's meta-estimator, with an estimator for each target of `source`."""
    estimators = list(map(_export_estimator, source.estimators_))
    if isinstance(source, MultiOutputSVR):
        target = MultiOutputRegressor(clone(estimators[0]))
    else:
        target = OneVsRestClassifier(clone(estimators[0]))
        target.classes_ = source.classes_.copy()
        labels = target.classes_
        if source.multilabel_:
            labels = np.ones((1, len(labels)), np.int64)
            labels = sparse.csr_matrix(labels) if source.sparse_output_ else labels
        target.label_binarizer_ = LabelBinarizer(sparse_output=True).fit(labels)
    target.estimators_ = estimators
    copy_feature_attributes(source, target)
    return target


def _export_matrix(matrix: Any) -> Any:
    """Return a float64 copy of the dense or CSR `matrix`, in the layout that LIBSVM reads."""
    if not sparse.issparse(matrix):
        return np.array(matrix, np.float64, order="C")
    if max(matrix.nnz, *matrix.shape) > np.iinfo(np.int32).max:
        raise ValueError(
            f"scikit-learn's SVMs take 32-bit sparse indices, and these support vectors have "
            f"{matrix.nnz:,} values in {matrix.shape[1]:,} columns. Fit on fewer columns."
        )
    indices, indptr = matrix.indices.astype(np.int32), matrix.indptr.astype(np.int32)
    return sparse.csr_matrix((matrix.data.astype(np.float64), indices, indptr), matrix.shape)


def _export_coefficients(dual_coef: np.ndarray, is_sparse: bool) -> Any:
    """Return `dual_coef` as a dense array, or as a CSR matrix that stores its zeros too.

    scikit-learn reads the `data` of that matrix as if it were the dense array.
    """
    if not is_sparse:
        return _export_matrix(dual_coef)
    matrix = sparse.csr_matrix(np.ones(dual_coef.shape))
    matrix.data[:] = dual_coef.ravel()
    return matrix


def _export_sigmoids(model: Model) -> np.ndarray:
    """Return LIBSVM's probA and probB.

    A class that had no weight has probability 0 in gpusmo, so in LIBSVM it must lose every pair.
    """
    if model.sigmoids is None:
        return np.empty((2, 0))
    sigmoids = np.array(model.sigmoids, np.float64, order="C")
    first_is_empty, second_is_empty = model.counts[list_class_pairs(len(model.counts)).T] == 0
    sigmoids[:, first_is_empty & ~second_is_empty] = [[0.0], [_SATURATED_LOG_ODDS]]
    sigmoids[:, second_is_empty & ~first_is_empty] = [[0.0], [-_SATURATED_LOG_ODDS]]
    return sigmoids


def _import_estimator(source: Any, device: str) -> Any:
    """Return gpusmo's counterpart of the fitted scikit-learn estimator `source`."""
    if (public_estimator := get_public_estimator(source)) is not source:  # from `patch_sklearn`
        check_is_fitted(source)
        return deepcopy(public_estimator).set_params(device=device)
    validate_estimator_class(source, _GPUSMO_CLASSES, "from_sklearn")
    target = _clone_as_class(source, _GPUSMO_CLASSES[type(source)]).set_params(device=device)
    classes = getattr(source, "classes_", None)
    counts = source.n_support_.copy()
    if classes is not None and len(classes) != len(counts):
        raise ValueError(
            f"This {type(source).__name__} has {len(classes)} classes and functions for only "
            f"{len(counts)}, as when a class has no weight. Refit it without that class's rows."
        )
    kernel_class = KERNELS["precomputed" if callable(source.kernel) else source.kernel]
    vectors = source.support_vectors_.copy()
    dual_coef = source._dual_coef_
    if source._sparse:
        vectors = sparse.csr_matrix(vectors)
        vectors.sum_duplicates()
        dual_coef = dual_coef.toarray()
    model = Model(
        kernel_class(float(source._gamma), int(source.degree), float(source.coef0)),
        support=source.support_.copy(),
        vectors=np.empty((0, 0)) if kernel_class.is_precomputed else vectors,
        counts=counts,
        dual_coef=dual_coef.copy(),
        intercept=source._intercept_.copy(),
        accuracy=0.0,
        sigmoids=np.stack([source._probA, source._probB]) if source._probA.size else None,
    )
    state = replace(
        build_imported_state(target, model, source.shape_fit_, classes),
        converged=not source.fit_status_,
        iterations=np.array(source.n_iter_, np.int64, ndmin=1),
        training_rows=source._BaseLibSVM__Xfit if callable(source.kernel) else None,
    )
    if classes is not None:
        order = np.argsort(classes, kind="stable")
        state = replace(state, class_weights=source.class_weight_[order])
    target.set_fitted_state(state)
    return target
