"""The header field `conventions`: the schema and the label codec of the training file."""

from dataclasses import replace
from types import NoneType
from typing import Any

import numpy as np

from gpusmo.io.model_file.container import ModelFormatError
from gpusmo.io.model_file.encoder_fields import deserialize_encoder, is_number_format
from gpusmo.io.model_file.fields import Fields, require_field
from gpusmo.io.model_file.record import ModelRecord, ModelSteps
from gpusmo.io.readers.column import format_values
from gpusmo.io.readers.dataset import Schema
from gpusmo.io.readers.label_codec import LabelCodec
from gpusmo.io.readers.multi_label import MULTI_LABEL, MultiLabelCodec
from gpusmo.io.readers.number_formats import NumberFormat

TASK_BY_SVM_TYPE = {
    "c-svc": "classification",
    "nu-svc": "classification",
    "svr": "regression",
    "nu-svr": "regression",
    "one-class": "one-class",
    "one-vs-rest": "classification",
}


def serialize_metadata(schema: Schema, label_codec: LabelCodec) -> dict[str, Any]:
    # These keys are part of the model file: add new ones with defaults, and rename none.
    return {
        "layout": {
            "n_features": schema.n_features,
            "feature_names": schema.feature_names,
            "label_name": schema.label_name,
            "label_at": schema.label_index,
            "ignored_at": schema.ignored_indices,
            "index_base": schema.index_base,
            "is_libsvm": schema.is_libsvm,
            "label_format": schema.label_format,
            "scales_extra_columns": schema.scales_extra_columns,
        },
        "targets": {
            "task": label_codec.task,
            "spellings": label_codec.spellings,
            "positive": label_codec.positive,
        },
    }


def build_record(
    steps: ModelSteps, conventions: Fields, libsvm_index_base: int | None
) -> ModelRecord:
    """Combine `steps` with the metadata in `conventions`.

    A model that was saved from Python or by LIBSVM has none, so it is inferred from `steps`.
    `libsvm_index_base` is None unless the model is LIBSVM's.
    """
    task = _get_task(steps)
    first_step = next(s for s in (steps.encoder, steps.scaler, steps.estimator) if s is not None)
    classes = getattr(steps.estimator, "classes_", np.empty(0))
    if "layout" in conventions.values:
        schema = _deserialize_schema(conventions.get_object("layout"))
        label_codec = _deserialize_label_codec(conventions.get_object("targets"))
    else:
        schema = _infer_schema(first_step, libsvm_index_base)
        label_codec = LabelCodec(task, list(format_values(classes)))
    require_field(schema.n_features == first_step.n_features_in_, "n_features")
    require_field(label_codec.task == task, "task")
    if task == MULTI_LABEL:
        require_field(len(label_codec.spellings) == len(classes), "spellings")
        label_codec = MultiLabelCodec(task, label_codec.spellings)
    return ModelRecord(
        estimator=steps.estimator,
        scaler=steps.scaler,
        encoder=steps.encoder,
        step_names=steps.step_names,
        schema=schema if steps.encoder is None else replace(schema, encoder=steps.encoder),
        label_codec=label_codec,
        is_libsvm_model=libsvm_index_base is not None,
    )


def _get_task(steps: ModelSteps) -> str:
    if steps.svm_type not in TASK_BY_SVM_TYPE:
        name = type(steps.estimator).__name__
        raise ModelFormatError(f"holds a {name}, which this command cannot use. Open it in Python.")
    if getattr(steps.estimator, "multilabel_", False):
        return MULTI_LABEL
    return TASK_BY_SVM_TYPE[steps.svm_type]


def _infer_schema(first_step: Any, libsvm_index_base: int | None) -> Schema:
    names = getattr(first_step, "feature_names_in_", None)
    return Schema(
        n_features=first_step.n_features_in_,
        feature_names=None if names is None else list(names),
        index_base=1 if libsvm_index_base is None else libsvm_index_base,
        is_libsvm=libsvm_index_base is not None,
    )


def _deserialize_schema(fields: Fields) -> Schema:
    feature_count, names = fields.get_features()
    label_index = fields.get_value("label_at", int, NoneType)
    index_base = fields.get_value("index_base", int)
    require_field(label_index is None or 0 <= label_index <= feature_count, "label_at")
    require_field(index_base in (0, 1), "index_base")
    label_format = fields.get_value("label_format", tuple, NoneType)
    require_field(label_format is None or is_number_format(label_format), "label_format")
    is_libsvm = fields.get_value("is_libsvm", bool, NoneType)
    if is_libsvm is None:  # written before release 0.3
        is_libsvm = names is None and label_index is None
    encoder = None
    if "medians" in fields.values:  # release 0.3 saved these, and no encoder, for a numeric table
        no_categories: dict[str, Any] = {"categorical": [], "categories": []}
        encoder = deserialize_encoder(Fields(fields.values | no_categories, {}))
    return Schema(
        n_features=feature_count,
        feature_names=None if names is None else list(names),
        label_name=fields.get_value("label_name", str, NoneType),
        label_index=label_index,
        ignored_indices=fields.get_list("ignored_at", int),
        index_base=index_base,
        is_libsvm=is_libsvm,
        encoder=encoder,
        label_format=None if label_format is None else NumberFormat(*label_format),
        scales_extra_columns=fields.get_value("scales_extra_columns", bool, NoneType) or False,
    )


def _deserialize_label_codec(fields: Fields) -> LabelCodec:
    return LabelCodec(
        task=fields.get_value("task", str),
        spellings=fields.get_list("spellings", str),
        positive=fields.get_value("positive", str, NoneType),
    )
