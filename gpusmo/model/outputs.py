"""What a prediction returns. Each class turns decision values, (rows, functions), into results."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from gpusmo.backend import Array, Backend
from gpusmo.model.coupling import PairwiseCoupling
from gpusmo.model.model import Model
from gpusmo.model.votes import OneVsOneVotes

type Converter = Callable[[Array], Array]


class Output:
    """The decision values themselves."""

    @property
    def needs_only_signs(self) -> bool:
        """Whether a value whose sign is certain may be inaccurate."""
        return False

    def create_converter(self, backend: Backend, model: Model) -> Converter:
        """Return the function that converts one chunk of rows, with its arrays on the device."""
        return lambda values: values


@dataclass(frozen=True)
class SingleValue(Output):
    """The value of a model's only function, times `factor` and plus `shift`."""

    factor: float = 1.0
    shift: float = 0.0

    def create_converter(self, backend: Backend, model: Model) -> Converter:
        return lambda values: values[:, 0] * self.factor + self.shift


class SignLabels(Output):
    """+1 where a model's only function is positive, and -1 elsewhere."""

    needs_only_signs = True

    def create_converter(self, backend: Backend, model: Model) -> Converter:
        return lambda values: 2 * backend.xp.astype(values[:, 0] > 0, backend.xp.int64) - 1


class ClassScores(Output):
    """A score for each class, as scikit-learn's `decision_function_shape="ovr"` defines it."""

    def create_converter(self, backend: Backend, model: Model) -> Converter:
        return OneVsOneVotes(backend, len(model.counts)).compute_scores


@dataclass(frozen=True)
class VotedClass(Output):
    """The index of the class with most votes, or its entry in the numeric `labels`."""

    break_ties: bool
    labels: np.ndarray | None = None

    @property
    def needs_only_signs(self) -> bool:
        return not self.break_ties

    def create_converter(self, backend: Backend, model: Model) -> Converter:
        votes = OneVsOneVotes(backend, len(model.counts))
        tie_ranks = None if model.tie_ranks is None else backend.asarray(model.tie_ranks)
        break_ties = self.break_ties and len(model.counts) > 2
        select_classes = partial(votes.select_classes, break_ties=break_ties, tie_ranks=tie_ranks)
        if self.labels is None:
            return select_classes
        labels = backend.asarray(self.labels)
        return lambda values: backend.take(labels, select_classes(values))


@dataclass(frozen=True)
class Probabilities(Output):
    """The class probabilities of a one-vs-one model that has Platt's sigmoids."""

    log: bool = False

    def create_converter(self, backend: Backend, model: Model) -> Converter:
        assert model.sigmoids is not None
        coupling = PairwiseCoupling(backend, model, model.sigmoids)
        return (lambda values: backend.xp.log(coupling(values))) if self.log else coupling


class Indicators(Output):
    """For each model of a stack, 1 where its function is positive and 0 elsewhere."""

    needs_only_signs = True

    def create_converter(self, backend: Backend, model: Model) -> Converter:
        return lambda values: backend.xp.astype(values > 0, backend.xp.int64)


@dataclass(frozen=True)
class ArgMaxClass(Output):
    """The index of the class whose function, in a stack, is largest; or its entry in `labels`.

    A single function stands for the second of two classes.
    """

    labels: np.ndarray | None = None

    def create_converter(self, backend: Backend, model: Model) -> Converter:
        xp = backend.xp
        labels = None if self.labels is None else backend.asarray(self.labels)

        def select_classes(values: Array) -> Array:
            if values.shape[1] == 1:
                class_indices = xp.astype(values[:, 0] > 0, xp.int64)
            else:
                class_indices = xp.argmax(values, axis=1)
            return class_indices if labels is None else backend.take(labels, class_indices)

        return select_classes


@dataclass(frozen=True)
class StackProbabilities(Output):
    """The probability from each stacked model's sigmoid, normalised if classes are `exclusive`."""

    exclusive: bool

    def create_converter(self, backend: Backend, model: Model) -> Converter:
        xp = backend.xp
        sigmoids = backend.asarray(model.sigmoids)

        def compute_probabilities(values: Array) -> Array:
            z = values * sigmoids[0, :] + sigmoids[1, :]
            z = xp.concat([-z, z], axis=1) if self.exclusive and z.shape[1] == 1 else z
            log_probabilities = -xp.logaddexp(xp.zeros_like(z), z)
            if not self.exclusive:
                return xp.exp(log_probabilities)
            weights = xp.exp(log_probabilities - xp.max(log_probabilities, axis=1, keepdims=True))
            return weights / xp.sum(weights, axis=1, keepdims=True)

        return compute_probabilities
