"""Saving and loading models. docs/model-files.md specifies the format.

`save` and `load` take and return scikit-learn objects. `save_record` and `load_record` add the
training metadata that the command line needs. Both pairs convert through `ModelSteps`.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from sklearn.utils.validation import check_is_fitted

from gpusmo import __version__
from gpusmo.io.atomic_write import FilePath, atomic_write
from gpusmo.io.converters.libsvm_import import ColumnOptions, is_libsvm_model, read_libsvm_model
from gpusmo.io.model_file.container import (
    FORMAT_VERSION,
    ModelFormatError,
    make_corruption_error,
    read_container,
    write_container,
)
from gpusmo.io.model_file.encoder_fields import (
    count_encoded_columns,
    deserialize_encoder,
    serialize_encoder,
)
from gpusmo.io.model_file.estimator_fields import deserialize_estimator, serialize_estimator
from gpusmo.io.model_file.fields import INVALID_FIELD_ERRORS, Fields, require_field
from gpusmo.io.model_file.record import ModelRecord, ModelSteps
from gpusmo.io.model_file.scaler_fields import deserialize_scaler, serialize_scaler
from gpusmo.io.model_file.training_metadata import build_record, serialize_metadata


def save(model: Any, path: FilePath, conventions: dict[str, Any] | None = None) -> None:
    """Write a fitted model to a file that holds no code and opens in every later release.

    Parameters
    ----------
    model : estimator, search or Pipeline
        One of the five estimators; a refitted search, whose `best_estimator_` is saved; or a
        Pipeline of a scaler and either. The scaler is scikit-learn's `StandardScaler`,
        `MinMaxScaler` or `MaxAbsScaler`, or comes from `gpusmo.io.scaling.make_scaler`. A
        `TableEncoder` may come first, as in what `load` returns for a table.
    path : str or path-like
        An existing file is replaced only by a complete new one.
    conventions : dict, optional
        Anything that JSON can hold. The command line keeps the training file's schema here.

    Raises
    ------
    ValueError
        If the model is not fitted, or holds code: a callable kernel, a subclass or another step.
    OSError
        If the file cannot be written.

    See Also
    --------
    load : Read the model back.

    Examples
    --------
    >>> import os, tempfile
    >>> from gpusmo import SVC, save
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     save(SVC().fit([[0], [1]], ["no", "yes"]), f"{directory}/model.gsmo")
    ...     os.listdir(directory)
    ['model.gsmo']
    """
    if isinstance(model, str | os.PathLike):
        raise ValueError("The model comes first and the path second: save(model, path).")
    fields = _serialize_steps(ModelSteps.from_model(model), conventions or {})
    # Without an encoder the file is valid as version 1, which older releases can read too.
    version = FORMAT_VERSION if "encoder" in fields.values else 1
    with atomic_write(path) as file:
        write_container(file, fields.values, fields.arrays, version)


def load(
    path: FilePath,
    device: str = "auto",
    *,
    n_features: int | None = None,
    zero_based: bool | None = None,
) -> Any:
    """Read a model that `save`, `gpusmo train -o` or LIBSVM wrote. No code in the file is run.

    Parameters
    ----------
    path : str or path-like
        The model file.
    device : str, default="auto"
        Where the model predicts: "auto", "cpu", "cuda" or "cuda:N".
    n_features : int, optional
        For a LIBSVM model, which does not record it. By default it is the last feature that a
        support vector uses, and rows may have more.
    zero_based : bool, optional
        For a LIBSVM model: whether its training file numbered the features from 0. That is
        detected if a support vector uses index 0. Otherwise it is required for more features
        than the largest index that they use.

    Returns
    -------
    estimator or Pipeline
        Fitted, and ready for raw rows: a Pipeline has the saved encoding and scaling before the
        estimator. With a `TableEncoder`, it takes its columns from a data frame by name.

    Raises
    ------
    ValueError
        If the file is damaged, is no model file, or comes from a later release.
    OSError
        If the file cannot be opened.

    See Also
    --------
    save : Write a model.

    Examples
    --------
    >>> import tempfile
    >>> from gpusmo import SVC, load, save
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     save(SVC().fit([[0], [1]], ["no", "yes"]), f"{directory}/model.gsmo")
    ...     model = load(f"{directory}/model.gsmo", device="cpu")
    >>> model.predict([[0.9]]).tolist()
    ['yes']
    """
    options = ColumnOptions(n_features, zero_based)
    with add_path_to_errors(path):
        return _read_model_file(path, device, options).steps.to_model()


def save_record(record: ModelRecord, path: FilePath) -> None:
    """Write the steps and the training metadata of `record`, as `save` does."""
    save(record.to_model(), path, serialize_metadata(record.schema, record.label_codec))


def load_record(
    path: FilePath, device: str, n_features: int | None = None, zero_based: bool | None = None
) -> ModelRecord:
    """Read a model with its training metadata. The parameters and errors are those of `load`."""
    options = ColumnOptions(n_features, zero_based)
    with add_path_to_errors(path):
        contents = _read_model_file(path, device, options)
        return build_record(contents.steps, contents.conventions, contents.libsvm_index_base)


class _FileContents(NamedTuple):
    steps: ModelSteps
    conventions: Fields  # not yet validated, since `save` accepts any JSON object here
    libsvm_index_base: int | None  # None unless the file is a LIBSVM model


def _read_model_file(path: FilePath, device: str, options: ColumnOptions) -> _FileContents:
    """Read a file in gpusmo's format or in LIBSVM's, which its first bytes tell apart."""
    with open(path, "rb") as file:
        if is_libsvm_model(file.peek()):
            libsvm_model = read_libsvm_model(file.read(), options)
            libsvm_model.estimator.device = device
            steps = ModelSteps(estimator=libsvm_model.estimator)
            return _FileContents(steps, Fields({}, {}), libsvm_model.index_base)
        if options.feature_count or options.zero_based:
            raise ModelFormatError("is no LIBSVM model, so its features cannot be set.")
        fields = Fields(*read_container(file))
    conventions = fields.get_object("conventions")
    return _FileContents(_deserialize_steps(fields, device), conventions, None)


@contextmanager
def add_path_to_errors(path: FilePath) -> Iterator[None]:
    """Turn any error that invalid contents cause into a `ValueError` that starts with `path`."""
    try:
        yield
    except ModelFormatError as error:
        raise ValueError(f"{os.fspath(path)} {error}") from error
    except INVALID_FIELD_ERRORS as error:
        corruption_error = make_corruption_error(str(error).rstrip("."))
        raise ValueError(f"{os.fspath(path)} {corruption_error}") from error


def _serialize_steps(steps: ModelSteps, conventions: dict[str, Any]) -> Fields:
    """Return the header and the arrays of a file, after checking that they can be loaded."""
    header: dict[str, Any] = {"written_by": f"gpusmo {__version__}", "steps": steps.step_names}
    header["estimator"], arrays = serialize_estimator(steps.estimator)
    if steps.encoder is not None:
        check_is_fitted(steps.encoder)
        header["encoder"] = serialize_encoder(steps.encoder)
    if steps.scaler is not None:
        header["scaler"], scaler_arrays = serialize_scaler(steps.scaler)
        arrays |= scaler_arrays
    header["conventions"] = conventions
    try:  # a file that would not load must not replace one that does
        fields = Fields(json.loads(json.dumps(header)), arrays)
        fields.get_object("conventions")
        _deserialize_steps(fields, "auto")
    except INVALID_FIELD_ERRORS as error:
        cause = error.cause if isinstance(error, ModelFormatError) else str(error).rstrip(".")
        raise ValueError(
            f"Cannot save this model: {cause}. Fit it again if it was changed after fitting, and "
            "keep `conventions` to what JSON can hold."
        ) from error
    return fields


def _deserialize_steps(fields: Fields, device: str) -> ModelSteps:
    """Return the steps, after checking that each one's output fits the next one's input."""
    estimator = deserialize_estimator(fields.get_object("estimator"), device)
    scaler = encoder = step_names = None
    if "scaler" in fields.values:
        scaler = deserialize_scaler(fields.get_object("scaler"))
        require_field(scaler.n_features_in_ == estimator.n_features_in_, "n_features")
    if "encoder" in fields.values:
        encoder = deserialize_encoder(fields.get_object("encoder"))
        require_field(count_encoded_columns(encoder) == estimator.n_features_in_, "categories")
    step_count = sum(step is not None for step in (encoder, scaler, estimator))
    if step_count > 1 or fields.values.get("steps") is not None:
        step_names = tuple(fields.get_strings("steps", step_count))
    return ModelSteps(estimator=estimator, scaler=scaler, encoder=encoder, step_names=step_names)
