"""The summary of a model file that `gpusmo info MODEL` prints."""

from gpusmo.cli.predictions import get_model_classes
from gpusmo.io.model_file.serializer import load_record
from gpusmo.io.readers.dataset import Schema
from gpusmo.kernels.formula import Kernel

_MAX_LISTED_NAME_COUNT = 20


def describe_model_file(path: str) -> dict[str, object]:
    record = load_record(path, "cpu")
    estimator = record.estimator
    scaler = record.scaler
    codec = record.label_codec
    params = estimator.get_params()
    properties: dict[str, object] = {
        "type": record.svm_type,
        "kernel": _format_kernel(record.kernel),
    }
    # LIBSVM's format stores neither these parameters nor how the fit ended.
    if not record.is_libsvm_model:
        properties |= {name: params.get(name) for name in ("C", "nu", "epsilon", "solver")}
    properties["scaling"] = "none" if scaler is None else getattr(scaler, "method", scaler)
    properties |= _describe_schema(record.schema)
    if codec.positive is not None:
        properties["positive"] = f"{codec.positive} (1) against the rest (-1)"
    if hasattr(estimator, "classes_") and (classes := get_model_classes(record)) is not None:
        properties["classes"] = _format_names(codec.decode_predictions(classes))
        properties["class weight"] = params.get("class_weight")
        properties["probabilities"] = "yes" if hasattr(estimator, "predict_proba") else "no"
    support_count = len(estimator.support_)
    if record.is_libsvm_model:
        return properties | {"support vectors": support_count, "trained by": "LIBSVM"}
    status = "not converged" if estimator.fit_status_ else "converged"
    return properties | {
        "support vectors": f"{support_count} of {estimator.shape_fit_[0]} rows",
        "KKT gap": f"{estimator.kkt_gap_.max():.3g} ({status}, tol={estimator.tol:g})",
        "trained on": estimator.device_,
    }


def _describe_schema(schema: Schema) -> dict[str, object]:
    encoder = schema.encoder
    properties: dict[str, object] = {
        "features": _format_names(schema.feature_names or []) or schema.n_features
    }
    if encoder is not None and encoder.categorical:
        names = schema.feature_names or [str(index + 1) for index in range(schema.n_features)]
        properties["categories"] = _format_names(
            [
                f"{names[index]} ({len(categories)})"
                for index, categories in zip(encoder.categorical, encoder.categories_, strict=True)
            ]
        )
    if encoder is not None and encoder.missing_values is not None:
        properties["missing-value codes"] = _format_names(list(encoder.missing_values)) or "none"
    if schema.index_base == 0:
        properties["first index"] = 0
    properties["label column"] = schema.label_name
    return properties


def _format_kernel(kernel: Kernel) -> str:
    values = (f"{name}={getattr(kernel, name):.6g}" for name in kernel.parameters)
    return ", ".join([kernel.name, *values])


def _format_names(names: list[str]) -> str:
    """Return the number of `names` followed by the first few, or "" if there are none."""
    if not names:
        return ""
    suffix = ", ..." if len(names) > _MAX_LISTED_NAME_COUNT else ""
    return f"{len(names)}: {', '.join(names[:_MAX_LISTED_NAME_COUNT])}{suffix}"
