"""The in-memory contents of a model file."""

from dataclasses import dataclass
from typing import Any

from sklearn.pipeline import Pipeline

from gpusmo.estimators.pipelines import get_prediction_steps
from gpusmo.io.encoding import TableEncoder
from gpusmo.io.model_file.estimator_fields import get_svm_type
from gpusmo.io.readers.dataset import Schema
from gpusmo.io.readers.label_codec import LabelCodec
from gpusmo.kernels.formula import Kernel

_DEFAULT_STEP_NAMES = ("encode", "scale", "svm")


@dataclass(frozen=True, kw_only=True)
class ModelSteps:
    """A fitted estimator and its preprocessing: first the `encoder`, and then the `scaler`."""

    estimator: Any  # one of the classes that `get_svm_type` accepts
    scaler: Any = None  # a `FeatureScaler`, or one of scikit-learn's scalers
    encoder: TableEncoder | None = None
    step_names: tuple[str, ...] | None = None  # if the steps came from a Pipeline

    @staticmethod
    def from_model(model: Any) -> "ModelSteps":
        """Split an estimator, a refitted search or a Pipeline into its steps."""
        named_steps = get_prediction_steps(model)
        names = tuple(name for name, _ in named_steps)
        steps = [step for _, step in named_steps]
        encoder = steps.pop(0) if len(steps) > 1 and type(steps[0]) is TableEncoder else None
        if len(steps) not in (1, 2):
            raise ValueError(
                f"Cannot save a Pipeline of {len(names)} steps. A model file holds one scaler and "
                "one estimator; use pickle for more."
            )
        return ModelSteps(
            estimator=steps[-1],
            scaler=steps[0] if len(steps) == 2 else None,
            encoder=encoder,
            step_names=None if names == ("",) else names,
        )

    def to_model(self, with_encoder: bool = True) -> Any:
        """Return a Pipeline of the steps, or the estimator if it is the only one and unnamed."""
        steps = self.encoder, self.scaler, self.estimator
        named_steps = [
            (name, step)
            for name, step in zip(_DEFAULT_STEP_NAMES, steps, strict=True)
            if step is not None
        ]
        if self.step_names is not None:
            named_steps = list(zip(self.step_names, (step for _, step in named_steps), strict=True))
        if self.encoder is not None and not with_encoder:
            del named_steps[0]
        if len(named_steps) == 1 and self.step_names is None:
            return self.estimator
        return Pipeline(named_steps)

    @property
    def svm_type(self) -> str:
        return get_svm_type(self.estimator)

    @property
    def kernel(self) -> Kernel:
        """The fitted kernel, in which gamma is a number."""
        return self.estimator.get_fitted_state().model.kernel


@dataclass(frozen=True, kw_only=True)
class ModelRecord(ModelSteps):
    """The steps of a model, with the metadata that the command line needs to read later files.

    Those are parsed with `schema.encoder`. It is the same as `encoder`, except for a numeric table
    that release 0.3 trained on, which has an encoder only in its schema.
    """

    schema: Schema
    label_codec: LabelCodec
    is_libsvm_model: bool = False  # read from LIBSVM's text format, which lacks C and the KKT gap
