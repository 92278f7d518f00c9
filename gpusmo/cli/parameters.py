"""Converts command-line options to estimator parameters."""

from typing import Any, NamedTuple

import numpy as np

from gpusmo.cli.console import is_progress_enabled, print_note
from gpusmo.cli.datasets import LoadedDatasets
from gpusmo.cli.options import ModelOptions, Scaling, Solver, SvmType
from gpusmo.estimators.base import Estimator
from gpusmo.estimators.parameters import check_parameters
from gpusmo.io.model_file.estimator_fields import ESTIMATOR_BY_SVM_TYPE
from gpusmo.io.readers.categories import match_categories
from gpusmo.io.readers.cell_parsing import format_list
from gpusmo.io.readers.label_codec import LabelCodec


def create_estimator(options: ModelOptions, **extra_params: Any) -> Estimator:
    """Return an estimator with validated parameters, so that errors precede reading any data.

    Class weights refer to labels, so `set_class_weights` sets them later.
    """
    svm_type = options.svm_type or SvmType.C_SVC
    estimator = ESTIMATOR_BY_SVM_TYPE[svm_type]()
    params = extra_params | {
        "kernel": options.kernel,
        "nu": options.nu,
        "degree": options.degree,
        "coef0": options.coef0,
        "tol": options.tol,
        "solver": None if options.solver == Solver.BATCHED else options.solver.value,
        "probability": options.probability or None,
        "class_weight": "balanced" if options.class_weight else None,
        "device": options.device,
        "cache_size": options.cache_size,
        "max_time": options.max_time,
        "verbose": is_progress_enabled(),
        "n_jobs": options.threads,
    }
    params = {name: value for name, value in params.items() if value is not None}
    supported_params = estimator.get_params()
    if unsupported := [name for name in params if name not in supported_params]:
        flag = "-C" if unsupported[0] == "C" else "--" + unsupported[0].replace("_", "-")
        raise ValueError(f"{flag} does not apply to {svm_type}. Drop it, or choose another --type.")
    if "random_state" in supported_params:
        params["random_state"] = options.seed
    check_parameters(estimator.set_params(**params))
    return estimator


class TargetUnits(NamedTuple):
    """The factors by which a regression target's standard deviation enters C, epsilon and tol."""

    default_factor: float = 1.0  # from the estimator's defaults to the options' defaults
    solver_factor: float = 1.0  # from the options' values to the estimator's

    def scale_parameters(self, estimator: Estimator, options: ModelOptions) -> dict[str, float]:
        """Return the scaled C, epsilon and tol of `estimator`, which was created from `options`."""
        if self == TargetUnits():
            return {}
        factors = dict.fromkeys(["C", "epsilon", "tol"], self.default_factor * self.solver_factor)
        if options.tol is not None:
            factors["tol"] = self.solver_factor
        params = estimator.get_params()
        return {name: params[name] * factor for name, factor in factors.items() if name in params}


def select_target_units(
    datasets: LoadedDatasets, requested_scaling: Scaling, scaling: Scaling, uses_defaults: bool
) -> TargetUnits:
    """Return the units of the target of `datasets`, whose features get `scaling`.

    Multiplying C, epsilon and tol by the standard deviation gives the model of the standardised
    target, in the target's units. For a standardised table that always applies. Otherwise the
    options are raw values, and only the defaults are multiplied, if `uses_defaults` for both C and
    epsilon.
    """
    y = datasets.y_train
    if y is None or datasets.task != "regression":
        return TargetUnits()
    max_magnitude = np.abs(y).max() or 1  # dividing by it keeps the squares from overflowing
    deviation = float(np.std(y / max_magnitude) * max_magnitude) or 1.0
    if scaling == Scaling.STANDARD and datasets.train.schema.encoder is not None:
        print_note(
            f"C, epsilon and tol refer to the standardised target; its deviation is {deviation:.6g}"
        )
        return TargetUnits(solver_factor=deviation)
    if requested_scaling == Scaling.NONE or not uses_defaults:
        return TargetUnits()
    print_note(
        f"Default C, epsilon and tol are multiplied by the target's deviation, {deviation:.6g}"
    )
    return TargetUnits(default_factor=deviation)


def set_class_weights(estimator: Estimator, options: ModelOptions, codec: LabelCodec) -> None:
    """Pass `--class-weight LABEL=W,...` to `estimator`, with the classes of `codec` as keys."""
    if options.class_weight and options.class_weight != "balanced":
        estimator.set_params(class_weight=_parse_class_weights(options.class_weight, codec))


def _parse_class_weights(text: str, codec: LabelCodec) -> dict[Any, float]:
    # With --positive the classes are 1 and -1, and the positive label is an alias of 1.
    class_codec = codec if codec.positive is None else LabelCodec(codec.task, ["-1", "1"])
    weights: dict[Any, float] = {}
    for item in text.split(","):
        label, _, weight_text = (part.strip() for part in item.rpartition("="))
        label = "1" if label == codec.positive else label
        weight = _parse_weight(weight_text)
        if weight is None or match_categories([label], class_codec.spellings) == [-1]:
            raise ValueError(
                f"--class-weight: {item!r} is not LABEL=WEIGHT with a weight of at least 0 and one "
                f"of the labels {format_list(class_codec.spellings)}. Correct it, or give balanced."
            )
        (class_value,) = class_codec.get_classes([label])
        if class_value in weights:
            raise ValueError(f"--class-weight weights the class {class_value} twice. Give it once.")
        weights[class_value] = weight
    return weights


def _parse_weight(text: str) -> float | None:
    """Return `text` as a number of at least 0, or None if it is not one."""
    try:
        weight = float(text)
    except ValueError:
        return None
    return weight if weight >= 0 else None
