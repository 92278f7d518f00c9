"""`to_onnx`: validation, preprocessing, and the graph's input and outputs."""

import json
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.base import is_classifier, is_regressor
from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, StandardScaler
from sklearn.utils.validation import check_is_fitted

from gpusmo import imports
from gpusmo.estimators.many_targets import OneVsRestSVC, StackedEstimator
from gpusmo.estimators.pipelines import get_prediction_steps
from gpusmo.io.converters import onnx_inputs, onnx_kernels, onnx_nodes
from gpusmo.io.converters.libsvm_export import get_center_and_spread
from gpusmo.io.converters.onnx_precision import select_input_dtype, was_scaled_in_float32
from gpusmo.io.converters.scikit_learn import EXPORTABLE_CLASSES, validate_estimator_class
from gpusmo.io.encoding import TableEncoder
from gpusmo.io.scaling import MAX_DENSE_VALUE_COUNT, FeatureScaler

if TYPE_CHECKING:
    from gpusmo.io.converters.onnx_graph import Graph

_SCALERS = FeatureScaler, StandardScaler, MinMaxScaler, MaxAbsScaler
_MAX_FILE_BYTES = 2_000_000_000  # protobuf's limit is 2 GiB
_TYPE_NAMES = {1: "float32", 8: "string", 11: "float64"}  # by TensorProto.DataType


class _ModelSteps(NamedTuple):
    """The parts of an estimator or a Pipeline that ONNX can hold."""

    encoder: TableEncoder | None
    scaler: Any  # one of `_SCALERS`, or None
    estimator: Any


def to_onnx(model: Any, dtype: Any = None, *, single_input: bool = False) -> Any:
    """Return a fitted model, with its preprocessing, as an ONNX model. It needs the extra ``onnx``.

    The graph computes in float64, with standard operators. A model of a table has an input of
    shape (rows, 1) for each column, under its name: strings for categories, with "" as missing,
    and numbers with NaN as missing. Any other model has the input `X`, a dense matrix of raw rows.
    The outputs have the shapes of the estimator's own results:

    - A classifier gives `label`, `probabilities` if it has them, and `scores`.
    - `OneClassSVM` gives `label` and `scores`.
    - A regressor gives `variable`.

    `scores` is the result of ``decision_function``. An output that has the name of a column gets
    the prefix ``output_``.

    Parameters
    ----------
    model : estimator, search or Pipeline
        An estimator; a refitted search; or a Pipeline of a `TableEncoder`, a scaler and either, as
        `save` takes.
    dtype : {numpy.float32, numpy.float64}, optional
        The type of the numeric inputs. By default it is float32, unless rounding the rows to that
        would change decision values by more than ``tol / 2``, as it can with timestamps. A pipeline
        that was fitted on float32 rows takes float32, and the graph then rounds as its scaler does.
    single_input : bool, default=False
        Whether a table of numbers has the input `X` too, in place of one for each column. A table
        of numbers without column names always does.

    Returns
    -------
    onnx.ModelProto
        Its ``SerializeToString()`` is the content of an ``.onnx`` file.

    Raises
    ------
    ValueError
        If the class, a step, the kernel or the labels cannot be converted; if the model is over
        ONNX's limit of 2 GB; if `dtype` is float32 and that would change its results; or if
        `single_input` is true and the model has categories.
    ImportError
        If onnx is not installed.

    Examples
    --------
    >>> from gpusmo import SVC, to_onnx
    >>> model = to_onnx(SVC().fit([[0], [1]], ["no", "yes"]))
    >>> [output.name for output in model.graph.output]
    ['label', 'scores']
    """
    steps = _split_model(model)
    encoder, scaler, estimator = steps
    column_names = _list_input_columns(steps, single_input)
    output_types = _get_output_types(estimator)
    dtype = select_input_dtype(dtype, estimator, scaler)
    try:
        onnx_graph = imports.load_module("gpusmo.io.converters.onnx_graph")
    except ModuleNotFoundError as error:
        raise ImportError(
            f'Export to ONNX needs {error.name}. Install gpusmo with the extra: ".[onnx]".'
        ) from error

    graph = onnx_graph.Graph(reserved_names=column_names)
    feature_count = estimator.n_features_in_
    if encoder is not None and column_names:
        rows = onnx_inputs.add_column_inputs(graph, encoder, column_names, dtype)
    else:
        rows = onnx_inputs.add_matrix_input(graph, encoder, feature_count, dtype)
    if scaler is not None:
        is_rounded = dtype is np.float32 and was_scaled_in_float32(estimator, scaler)
        rows = _add_scaling(graph, rows, scaler, feature_count, is_rounded)
    outputs = _add_outputs(graph, rows, estimator)
    exported = graph.build_model(output_types, outputs)
    if is_classifier(estimator):
        set_metadata(exported, "classes", _convert_labels(estimator).tolist())
    if (feature_names := _get_feature_names(steps)) is not None:
        set_metadata(exported, "feature_names", list(feature_names))
    return exported


def set_metadata(exported: Any, key: str, values: list[Any]) -> None:
    """Set the metadata entry `key` of the ONNX model `exported` to `values`, as JSON."""
    entries = [entry for entry in exported.metadata_props if entry.key == key]
    entry = entries[0] if entries else exported.metadata_props.add(key=key)
    entry.value = json.dumps(values)


def get_input_types(exported: Any) -> dict[str, str]:
    """Return "float32", "float64" or "string" for each input of the ONNX model `exported`."""
    inputs = exported.graph.input
    return {tensor.name: _TYPE_NAMES[tensor.type.tensor_type.elem_type] for tensor in inputs}


def _split_model(model: Any) -> _ModelSteps:
    """Return the steps of `model`, or raise `ValueError` if any cannot be converted."""
    *transformers, estimator = [step for _, step in get_prediction_steps(model)] or [model]
    validate_estimator_class(estimator, EXPORTABLE_CLASSES, "to_onnx")
    _validate_kernel_and_size(estimator)
    encoder = scaler = None
    if transformers and type(transformers[0]) is TableEncoder:
        encoder = transformers.pop(0)
        check_is_fitted(encoder)
    if transformers and type(transformers[-1]) in _SCALERS:
        scaler = transformers.pop()
    if transformers:
        scaler_names = ", ".join(scaler_class.__name__ for scaler_class in _SCALERS)
        raise ValueError(
            f"Cannot export a Pipeline with a {type(transformers[0]).__name__} to ONNX. It may "
            f"have one of {scaler_names} before the estimator. Export the steps after it."
        )
    if scaler is not None:
        check_is_fitted(scaler)
    return _ModelSteps(encoder, scaler, estimator)


def _validate_kernel_and_size(estimator: Any) -> None:
    model = estimator.get_fitted_state().model
    kernel_name = "callable" if callable(estimator.kernel) else model.kernel.name
    if kernel_name not in onnx_kernels.KERNELS:
        raise ValueError(
            f"Cannot export a model with a {kernel_name} kernel to ONNX. The kernels that can be "
            f"exported are {', '.join(onnx_kernels.KERNELS)}."
        )
    vector_count, feature_count = model.vectors.shape
    if onnx_nodes.uses_weight_vectors(model):
        vector_count = len(model.intercept)
        vector_bytes = 8 * vector_count * feature_count
    elif sparse.issparse(model.vectors):
        vector_bytes = 12 * model.vectors.nnz  # a float64 value and an int32 index
    else:
        vector_bytes = model.vectors.nbytes
    if (
        vector_count * feature_count > MAX_DENSE_VALUE_COUNT
        or vector_bytes + model.dual_coef.nbytes > _MAX_FILE_BYTES
    ):
        raise ValueError(
            f"This model's {vector_count:,} vectors of {feature_count:,} features are over the "
            "limit of 2 GB for ONNX, where they are dense. Use fewer features, or convert it with "
            "to_sklearn."
        )


def _get_feature_names(steps: _ModelSteps) -> Any:
    """Return the names of the first step's input columns, or None."""
    if steps.encoder is not None and steps.encoder.columns is not None:
        return steps.encoder.columns
    first_step = next(step for step in steps if step is not None)
    return getattr(first_step, "feature_names_in_", None)


def _list_input_columns(steps: _ModelSteps, single_input: bool) -> list[str]:
    """Return the names of the columns that get an input each; none if the only input is `X`."""
    encoder = steps.encoder
    if encoder is None:
        return []
    if single_input and encoder.categorical:
        raise ValueError(
            "A single numeric input cannot hold this model's categories. Export it with an input "
            "for each column, which is the default."
        )
    names = _get_feature_names(steps)
    if names is None:
        column_count = encoder.n_features_in_ if encoder.categorical else 0
        return [f"x{index}" for index in range(column_count)]
    return [] if single_input else list(map(str, names))


def _convert_labels(classifier: Any) -> np.ndarray:
    """Return the classes of `classifier` as booleans, int64, float64 or strings."""
    labels = classifier.classes_.tolist()
    dtypes = {bool: np.bool_, int: np.int64, float: np.float64, str: np.str_}
    label_type = type(labels[0])
    is_time = classifier.classes_.dtype.kind in "Mm"  # `tolist` may turn these into integers
    overflows = label_type is int and max(labels) > np.iinfo(np.int64).max
    if is_time or label_type not in dtypes or overflows:
        raise ValueError(
            f"ONNX cannot hold labels such as {classifier.classes_[-1]!r}. Assign numbers or "
            "strings to classes_ first."
        )
    return np.array(labels, dtypes[label_type])


def _get_output_types(estimator: Any) -> dict[str, tuple[str, tuple[int, ...]]]:
    """Return, by output name, its NumPy dtype kind and its shape without the axis of rows."""
    model = estimator.get_fitted_state().model
    function_count = len(model.intercept)
    is_stack = isinstance(estimator, StackedEstimator)
    if is_regressor(estimator):
        return {"variable": ("f", (function_count,) if is_stack else ())}
    if not is_classifier(estimator):
        return {"label": ("i", ()), "scores": ("f", ())}
    class_count = len(estimator.classes_)
    is_multi_label = getattr(estimator, "multilabel_", False)
    label_shape = (class_count,) if is_multi_label else ()
    output_types: dict[str, Any] = {"label": (_convert_labels(estimator).dtype.kind, label_shape)}
    if model.sigmoids is not None:
        output_types["probabilities"] = "f", (class_count,)
    score_count = class_count if estimator.decision_function_shape == "ovr" else function_count
    output_types["scores"] = "f", (() if function_count == 1 else (score_count,))
    return output_types


def _add_scaling(
    graph: "Graph", rows: str, scaler: Any, feature_count: int, is_rounded: bool
) -> str:
    """Return the scaled `rows`. If `is_rounded`, they round as `scaler.transform` does on float32.

    That rounding matters where the offset of a feature is far larger than its range, as with
    coordinates. It is written as casts, which a runtime cannot fuse into other arithmetic.
    """

    def round_values(values: str) -> str:
        return graph.cast(graph.cast(values, np.float32)) if is_rounded else values

    rows = round_values(rows)  # which may include medians
    if isinstance(scaler, MinMaxScaler):
        products = round_values(graph.Mul(rows, scaler.scale_.astype(np.float64)))
        rows = graph.Add(products, scaler.min_.astype(np.float64))
    else:
        constants = get_center_and_spread(scaler, feature_count)
        if is_rounded and isinstance(scaler, StandardScaler):
            constants = constants.astype(np.float32).astype(np.float64)
        center, spread = constants
        rows = graph.Div(graph.Sub(rows, center), spread)
    rows = round_values(rows)
    if not getattr(scaler, "clip", False):
        return rows
    return graph.Clip(rows, *map(float, getattr(scaler, "feature_range", (-1, 1))))


def _add_outputs(graph: "Graph", rows: str, estimator: Any) -> dict[str, str]:
    """Add the prediction of `estimator` for `rows`, and return each output's tensor."""
    model = estimator.get_fitted_state().model
    class_count = len(model.counts)
    decision_values = onnx_nodes.add_decision_values(graph, rows, model)
    if isinstance(estimator, OneVsRestSVC):
        return _add_one_vs_rest_outputs(graph, decision_values, estimator)
    if isinstance(estimator, StackedEstimator):
        return {"variable": decision_values}
    if class_count <= 2:
        values = graph.Squeeze(decision_values, [1])
        if is_regressor(estimator):
            return {"variable": values}
        is_positive = graph.cast(graph.Greater(values, 0.0), np.int64)
        if class_count == 1:
            return {"label": graph.Gather([-1, 1], is_positive), "scores": values}
        class_indices = graph.Sub(1, is_positive)  # a positive value votes for the first class
        scores = graph.Neg(values)
    else:
        votes, scores = onnx_nodes.add_votes_and_scores(graph, decision_values, class_count)
        if model.tie_ranks is not None:
            votes = graph.Sub(votes, model.tie_ranks / class_count)
        class_indices = graph.ArgMax(scores if estimator.break_ties else votes, axis=1, keepdims=0)
        if estimator.decision_function_shape != "ovr":
            scores = decision_values
    outputs = {"label": graph.Gather(_convert_labels(estimator), class_indices), "scores": scores}
    if model.sigmoids is not None:
        outputs["probabilities"] = onnx_nodes.add_probabilities(graph, decision_values, model)
    return outputs


def _add_one_vs_rest_outputs(
    graph: "Graph", decision_values: str, classifier: OneVsRestSVC
) -> dict[str, str]:
    model = classifier.get_fitted_state().model
    is_binary = len(model.intercept) == 1
    scores = graph.Squeeze(decision_values, [1]) if is_binary else decision_values
    if classifier.multilabel_ or is_binary:
        labels = graph.cast(graph.Greater(scores, 0.0), np.int64)
    else:
        labels = graph.ArgMax(scores, axis=1, keepdims=0)
    if not classifier.multilabel_:
        labels = graph.Gather(_convert_labels(classifier), labels)
    outputs = {"label": labels, "scores": scores}
    if model.sigmoids is not None:
        outputs["probabilities"] = onnx_nodes.add_stack_probabilities(
            graph, decision_values, model, exclusive=not classifier.multilabel_
        )
    return outputs
