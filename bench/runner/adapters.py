"""Adapters that put an estimator, a search, or a pair of commands behind one interface."""

import json
import math
import subprocess
import sys
from pathlib import Path
from typing import Any

import joblib
import numpy as np
from sklearn.calibration import CalibratedClassifierCV
from sklearn.model_selection import GridSearchCV, check_cv
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputRegressor

from bench.datasets.real import Dataset
from bench.runner.solvers import CUML, GPUSMO, SCIKIT_LEARN, Solver, get_device
from bench.scorer.optimality import NON_LIBSVM_KERNELS
from bench.workloads import Workload

_WARM_UP_ROWS = 256
_CUML_DEFAULT_CACHE_MIB = 1024


class EstimatorAdapter:
    """`fit`, `predict` and the other names in `Workload.calls` are its methods."""

    def __init__(
        self, workload: Workload, solver: Solver, data: Dataset, directory: Path, device: str
    ) -> None:
        self.workload, self.solver, self.data, self.directory = workload, solver, data, directory
        self.settings = {"device": device} if solver == GPUSMO else solver.settings
        if solver == CUML:
            self.settings = self.settings | {"cache_size": _choose_cuml_cache_mib(workload, data.y)}
        self.one_row = data.X_test[:1]
        self.file = directory / f"{solver.name}.model"
        self.model = self._build_model()

    def _build_model(self) -> Any:
        return self._create_estimator(self.workload.estimator, self.workload.params)

    def _create_estimator(self, estimator: str, params: dict[str, Any]) -> Any:
        estimator_class: Any = self.solver.get_estimator_class(estimator)
        if self.solver == CUML and params.get("gamma") == "scale":
            # It would take each pair of classes' own variance, and so solve other problems.
            params = params | {"gamma": 1 / (self.data.X.shape[1] * float(self.data.X.var()))}
        return estimator_class(**self.settings | params)

    def warm_up(self) -> bool:
        """Take one-off costs with a small fit and prediction, where that is much the cheaper."""
        if len(self.data.y) <= 10 * _WARM_UP_ROWS:
            return False
        X, y = self.data.X[:_WARM_UP_ROWS], self.data.y[:_WARM_UP_ROWS]
        if self.workload.params.get("kernel") == "precomputed":
            X = X[:, :_WARM_UP_ROWS]
        self.model.fit(X, y).predict(X[:2])
        return True

    def fit(self) -> None:
        self.model.fit(self.data.X, self.data.y)

    def predict(self) -> Any:
        return self.model.predict(self.data.X_test)

    def predict_one(self) -> Any:
        return self.model.predict(self.one_row)

    def predict_proba(self) -> Any:
        return self.model.predict_proba(self.data.X_test)

    def save(self) -> None:
        if self.solver == GPUSMO:
            import gpusmo

            gpusmo.save(self.model, self.file)
        else:
            joblib.dump(self.model, self.file)

    def load(self) -> Any:
        if self.solver == GPUSMO:
            import gpusmo

            return gpusmo.load(self.file, **self.settings)
        return joblib.load(self.file)

    def get_fitted_svm(self) -> tuple[Any, dict[str, Any]]:
        """Return the SVM that `fit` ended with, and its parameters."""
        return self.model, self.workload.params

    def get_device(self) -> str:
        return get_device(self.solver, self.get_fitted_svm()[0])

    def count_correct_by_split(self) -> list[int] | None:
        """Count a search's correct predictions in each split of each candidate."""
        return None


class SearchAdapter(EstimatorAdapter):
    """`SVCSearch`, or `GridSearchCV` over a peer. Both refit the best point."""

    def _build_model(self) -> Any:
        params = self.workload.params
        if self.solver == GPUSMO:
            return super()._build_model()
        grid = {"C": params["Cs"], "gamma": params["gammas"]}
        # The other peers use every core within one fit.
        job_count = -1 if self.solver == SCIKIT_LEARN else None
        return GridSearchCV(
            self._create_estimator("SVC", {}), grid, cv=params["cv"], n_jobs=job_count
        )

    def fit(self) -> None:
        if self.solver != SCIKIT_LEARN:
            return super().fit()
        # LIBSVM releases the GIL, and threads count in the peak and end with a timeout.
        with joblib.parallel_config(backend="threading"):
            return super().fit()

    def get_fitted_svm(self) -> tuple[Any, dict[str, Any]]:
        return self.model.best_estimator_, self.model.best_params_

    def count_correct_by_split(self) -> list[int]:
        X, y, cv_results = self.data.X, self.data.y, self.model.cv_results_
        splits = check_cv(self.workload.params["cv"], y, classifier=True).split(X, y)
        sizes = [len(test) for _, test in splits]
        points = [(point["C"], point["gamma"]) for point in cv_results["params"]]
        return [
            round(cv_results[f"split{split}_test_score"][index] * size)
            for index in sorted(range(len(points)), key=points.__getitem__)
            for split, size in enumerate(sizes)
        ]


class CalibrationAdapter(EstimatorAdapter):
    """For a peer whose SVC has no probabilities: sigmoids from five folds, then one full fit."""

    def _build_model(self) -> Any:
        params = {key: value for key, value in self.workload.params.items() if key != "probability"}
        return CalibratedClassifierCV(self._create_estimator("SVC", params), cv=5, ensemble=False)

    def predict(self) -> Any:
        return self.get_fitted_svm()[0].predict(self.data.X_test)

    def get_fitted_svm(self) -> tuple[Any, dict[str, Any]]:
        return self.model.calibrated_classifiers_[0].estimator, self.workload.params


class MultiTargetAdapter(EstimatorAdapter):
    """scikit-learn's wrapper for many targets, which fits one estimator after another."""

    def _build_model(self) -> Any:
        wrapper = (
            OneVsRestClassifier if self.workload.formulation == "SVC" else MultiOutputRegressor
        )
        # LIBSVM releases the GIL, and the others use every core within one fit.
        job_count = -1 if self.solver == SCIKIT_LEARN else None
        return wrapper(
            self._create_estimator(self.workload.formulation, self.workload.params),
            n_jobs=job_count,
        )

    def fit(self) -> None:
        with joblib.parallel_config(backend="threading"):
            super().fit()

    def get_device(self) -> str:
        return get_device(self.solver, self.model.estimators_[0])


class PrecomputingAdapter(EstimatorAdapter):
    """For a peer that lacks the kernel: every call computes its matrix first."""

    def _build_model(self) -> Any:
        return self._create_estimator(
            self.workload.estimator, self.workload.params | {"kernel": "precomputed"}
        )

    def warm_up(self) -> bool:
        return False

    def fit(self) -> None:
        self.model.fit(self._compute_kernel_matrix(self.data.X), self.data.y)

    def predict(self) -> Any:
        return self.model.predict(self._compute_kernel_matrix(self.data.X_test))

    def _compute_kernel_matrix(self, rows: Any) -> Any:
        return NON_LIBSVM_KERNELS[self.workload.params["kernel"]](
            rows, self.data.X, self.workload.params
        )


class CommandAdapter(EstimatorAdapter):
    """`gpusmo train` and `predict` on CSV files, or `peer_script.py`, from start to exit."""

    timeout: float = 0

    def _build_model(self) -> None:
        data = self.data
        self.train, self.test = self.directory / "train.csv", self.directory / "test.csv"
        self.out = self.directory / f"{self.solver.name}.txt"
        header = ",".join(["label", *(f"x{column}" for column in range(data.X.shape[1]))])
        for path, X, y in (self.train, data.X, data.y), (self.test, data.X_test, data.y_test):
            if not path.exists():
                np.savetxt(path, np.column_stack([y, X]), "%.9g", ",", header=header, comments="")

    def warm_up(self) -> bool:
        return False  # a command pays its one-off costs every time

    def fit(self) -> None:
        params = self.workload.params
        if self.solver == GPUSMO:
            options = "-C", params["C"], "--gamma", params["gamma"], "-o", self.file
            self.summary = self._run_gpusmo("train", self.train, "--scale", "none", *options)
        else:
            settings = json.dumps(self.settings | params)
            self._run_peer_script("train", self.train, self.file, self.solver.module, settings)

    def predict(self) -> np.ndarray:
        if self.solver == GPUSMO:
            self._run_gpusmo("predict", self.file, self.test, "-o", self.out)
        else:
            self._run_peer_script("predict", self.test, self.file, self.out)
        return np.loadtxt(self.out)

    def get_fitted_svm(self) -> tuple[Any, dict[str, Any]]:
        model = self.load()  # gpusmo's is a Pipeline whose encoder leaves these rows as they are
        return model[-1] if self.solver == GPUSMO else model, self.workload.params

    def get_device(self) -> str:
        return self.summary["device"] if self.solver == GPUSMO else super().get_device()

    def _run_gpusmo(self, *arguments: Any) -> dict[str, Any]:
        options = "--device", self.settings["device"], "--json"
        return json.loads(_run_python("-m", "gpusmo", *arguments, *options))

    def _run_peer_script(self, *arguments: Any) -> None:
        # -P keeps this directory's modules from hiding those of the peer.
        script = Path(__file__).with_name("peer_script.py")
        _run_python("-P", script, math.ceil(self.timeout), *arguments)


def create_adapter(
    workload: Workload,
    solver: Solver,
    data: Dataset,
    directory: Path,
    device: str,
    timeout: float = 0,
) -> EstimatorAdapter:
    if workload.commands:
        commands = CommandAdapter(workload, solver, data, directory, device)
        commands.timeout = timeout
        return commands
    if workload.has_many_targets and (workload.wrapped or solver != GPUSMO):
        return MultiTargetAdapter(workload, solver, data, directory, device)
    if workload.params.get("kernel") in NON_LIBSVM_KERNELS and solver != GPUSMO:
        return PrecomputingAdapter(workload, solver, data, directory, device)
    if workload.params.get("probability") and not _has_probabilities(solver):
        return CalibrationAdapter(workload, solver, data, directory, device)
    return (SearchAdapter if workload.is_search else EstimatorAdapter)(
        workload, solver, data, directory, device
    )


def _has_probabilities(solver: Solver) -> bool:
    """cuML's SVC has none, nor has scikit-learn's from version 1.11."""
    estimator_class: Any = solver.get_estimator_class("SVC")
    return solver != CUML and "probability" in estimator_class().get_params()


def _choose_cuml_cache_mib(workload: Workload, y: np.ndarray) -> int:
    """Return no more than a problem can fill, since each binary fit allocates all of it."""
    rows = len(y)
    if workload.formulation == "SVC":
        rows = int(np.sort(np.unique(y, return_counts=True)[1])[-2:].sum())
    # The cache holds whole sets of 32 float32 rows.
    matrix_mib = math.ceil(4 * rows * (rows + 32) / 2**20)
    return min(max(matrix_mib, _CUML_DEFAULT_CACHE_MIB), CUML.settings["cache_size"])


def _run_python(*arguments: Any) -> str:
    process = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(
            f"{process.args} ended with status {process.returncode}:\n{process.stderr}"
        )
    return process.stdout
