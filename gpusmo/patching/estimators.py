"""The classes that `patch_sklearn` puts into `sklearn.svm`.

Pickles name this module, so they cannot move. Their behaviour belongs to the class and not to the
state of the patch, so it is the same in a worker process and after `unpatch_sklearn`.
"""

from abc import ABCMeta
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from sklearn.utils import check_random_state

from gpusmo.estimators import classifiers, one_class, regressors
from gpusmo.estimators.base import Estimator
from gpusmo.estimators.task import TrainingTask
from gpusmo.io.converters.scikit_learn import SKLEARN_CLASSES, from_sklearn
from gpusmo.training.resources import Resources


class _PatchedMeta(ABCMeta):
    def __instancecheck__(cls, instance: Any) -> bool:
        """Accept the class that `cls` replaces too, as in a model from scikit-learn's pickle.

        `ABCMeta.register` would also make that a subclass of gpusmo's own estimators.
        """
        public_class = vars(cls).get("_public_class")
        if public_class is None:  # a user's subclass
            return super().__instancecheck__(instance)
        return isinstance(instance, (public_class, SKLEARN_CLASSES[public_class]))


class _PatchedEstimator(Estimator, metaclass=_PatchedMeta):
    """Adapts an estimator to code that was written for scikit-learn's."""

    _public_class: ClassVar[type[Estimator]]  # see `get_public_estimator`

    def create_training_task(self, X: Any, y: Any, sample_weight: Any) -> TrainingTask:
        """Draw one seed from a shared generator, as every fit of scikit-learn's SVMs does.

        A script that seeds NumPy then gets the same random numbers after the fit.
        """
        task = super().create_training_task(X, y, sample_weight)
        random_state = getattr(self, "random_state", None)
        if random_state is not None and not isinstance(random_state, np.random.RandomState):
            return task
        seed = check_random_state(random_state).randint(np.iinfo(np.int32).max)
        return replace(task, random_state=seed)

    def _get_resources(self) -> Resources:
        """Ignore `cache_size`, which here would limit all of the solver's memory."""
        return replace(super()._get_resources(), cache_size=None)

    @property
    def _gamma(self) -> float:
        """The fitted gamma. Scripts read it, since scikit-learn has no public attribute for it."""
        return float(self._model.kernel.gamma)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Also read the state of a subclass that was pickled with scikit-learn's base class."""
        if "pickle_version" in state:
            super().__setstate__(state)
            return
        source = SKLEARN_CLASSES[self._public_class]()
        # Each of scikit-learn's SVMs also stores placeholders for the parameters of the others.
        placeholder_names = vars(source).keys() - source.get_params().keys()
        vars(source).update(state)
        converted = from_sklearn(source) if "support_" in state else self._public_class()
        self.__dict__.update(vars(converted))
        for name in state.keys() - placeholder_names:
            if not hasattr(type(self), name):  # the fitted attributes are properties here
                setattr(self, name, state[name])


class SVC(_PatchedEstimator, classifiers.SVC):
    """`gpusmo.SVC`, in place of `sklearn.svm.SVC`."""

    _public_class = classifiers.SVC


class NuSVC(_PatchedEstimator, classifiers.NuSVC):
    """`gpusmo.NuSVC`, in place of `sklearn.svm.NuSVC`."""

    _public_class = classifiers.NuSVC


class SVR(_PatchedEstimator, regressors.SVR):
    """`gpusmo.SVR`, in place of `sklearn.svm.SVR`."""

    _public_class = regressors.SVR


class NuSVR(_PatchedEstimator, regressors.NuSVR):
    """`gpusmo.NuSVR`, in place of `sklearn.svm.NuSVR`."""

    _public_class = regressors.NuSVR


class OneClassSVM(_PatchedEstimator, one_class.OneClassSVM):
    """`gpusmo.OneClassSVM`, in place of `sklearn.svm.OneClassSVM`."""

    _public_class = one_class.OneClassSVM
