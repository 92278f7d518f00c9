"""The pickled state of estimators, searches and scalers, which every later release must read.

Version 1 is a dict that names no class of this package:

    pickle_version  1
    attributes      the parameters, and any other attributes, by name
    fitted          only in a fitted estimator: `_serialize_state` of its `FittedState`

Version 2 has the same layout. Only `TableEncoder` writes it, since release 0.3 would ignore its
missing-value codes, number formats and column names.

A change that an older release would misread needs a new version. A parameter that is added later
is missing from `attributes`, and must be given its default here.

Release 0.2 wrote no version. Its state is the instance's `__dict__`, which holds a
`gpusmo.model.model.Model` and a `gpusmo.kernels.formula.Kernel`, so those names must stay. Any
pickle also names the module in which its own class is defined, so the public classes cannot move.
"""

from pickle import UnpicklingError
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator

from gpusmo.estimators.fitted_state import FittedState
from gpusmo.kernels.formula import KERNELS
from gpusmo.model.model import Model

VERSION = 2  # the latest that this release reads


class VersionedEstimator(BaseEstimator):
    """The base of every public class. No attribute but `_state` may hold an internal class."""

    _state: FittedState | None = None  # searches and scalers have none
    _pickle_version: ClassVar[int] = 1  # the earliest whose readers predict correctly

    def __getstate__(self) -> dict[str, Any]:
        attributes = dict(super().__getstate__())
        fitted = attributes.pop("_state", None)
        state = {"pickle_version": self._pickle_version, "attributes": attributes}
        return state if fitted is None else state | {"fitted": _serialize_state(fitted)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "pickle_version" not in state:
            state = _upgrade_unversioned_state(state)
        if (version := state["pickle_version"]) > VERSION:
            raise UnpicklingError(
                f"This {type(self).__name__} was pickled in version {version} of gpusmo's format, "
                f"and this release reads up to version {VERSION}. Upgrade gpusmo."
            )
        self.__dict__.update(state["attributes"])
        if "fitted" in state:
            self._state = _deserialize_state(state["fitted"])

    def __copy__(self) -> Self:
        """Share the model, and so the copies of it that earlier predictions left on devices."""
        shallow_copy = object.__new__(type(self))
        shallow_copy.__dict__.update(self.__dict__)
        return shallow_copy


# The keys below are part of the format. They stay as they are when an attribute is renamed.


def _serialize_state(fitted: FittedState) -> dict[str, Any]:
    return {
        "shape": fitted.shape,
        "device": fitted.device,
        "converged": fitted.converged,
        "kkt_gap": fitted.kkt_gap,
        "dual_objective": fitted.dual_objective,
        "iterations": fitted.iterations,
        "classes": fitted.classes,
        "class_weights": fitted.class_weights,
        "training_rows": fitted.training_rows,
        "model": _serialize_model(fitted.model),
    }


def _serialize_model(model: Model) -> dict[str, Any]:
    fields = {
        "support": model.support,
        "vectors": model.vectors,
        "counts": model.counts,
        "dual_coef": model.dual_coef,
        "intercept": model.intercept,
        "accuracy": model.accuracy,
        "sigmoids": model.sigmoids,
        "norm": model.norm,
    }
    if model.tie_ranks is not None:
        fields["tie_ranks"] = model.tie_ranks
    kernel = model.kernel
    parameters = {"gamma": kernel.gamma, "degree": kernel.degree, "coef0": kernel.coef0}
    return fields | {"kernel": kernel.name, "kernel_parameters": parameters}


def _deserialize_state(fields: dict[str, Any]) -> FittedState:
    return FittedState(
        model=_deserialize_model(fields["model"]),
        shape=fields["shape"],
        device=fields["device"],
        converged=fields["converged"],
        kkt_gap=fields["kkt_gap"],
        dual_objective=fields["dual_objective"],
        iterations=fields["iterations"],
        classes=fields["classes"],
        class_weights=fields["class_weights"],
        training_rows=fields["training_rows"],
    )


def _deserialize_model(fields: dict[str, Any]) -> Model:
    if fields["kernel"] not in KERNELS:
        raise UnpicklingError(
            f"This model has the kernel {fields['kernel']!r}, which this release lacks. "
            "Upgrade gpusmo."
        )
    parameters = fields["kernel_parameters"]
    kernel_class = KERNELS[fields["kernel"]]
    return Model(
        kernel=kernel_class(parameters["gamma"], parameters["degree"], parameters["coef0"]),
        support=fields["support"],
        vectors=fields["vectors"],
        counts=fields["counts"],
        dual_coef=fields["dual_coef"],
        intercept=fields["intercept"],
        accuracy=fields["accuracy"],
        sigmoids=fields["sigmoids"],
        norm=fields["norm"],
        tie_ranks=fields.get("tie_ranks"),
    )


def _upgrade_unversioned_state(state: dict[str, Any]) -> dict[str, Any]:
    """Convert the state of release 0.2 to version 1."""
    attributes = dict(state)
    attributes.pop("scorer_", None)  # a search now creates it from `scoring`
    attributes.pop("_known", None)  # decision values, in a model that a search gave to a scorer
    if "_model" not in attributes:
        return {"pickle_version": 1, "attributes": attributes}
    fitted = {
        "model": _serialize_model(attributes.pop("_model")),
        "shape": attributes.pop("shape_fit_"),
        "device": attributes.pop("device_"),
        "converged": not attributes.pop("fit_status_"),
        "kkt_gap": attributes.pop("kkt_gap_"),
        "dual_objective": attributes.pop("dual_objective_"),
        "iterations": np.atleast_1d(attributes.pop("n_iter_")),
        "classes": attributes.pop("classes_", None),
        "class_weights": attributes.pop("class_weight_", None),
        "training_rows": attributes.pop("_reference", None),
    }
    return {"pickle_version": 1, "attributes": attributes, "fitted": fitted}
