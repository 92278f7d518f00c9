"""The quick group: gpusmo's answers against scikit-learn's, in this process and untimed."""

import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

from bench.datasets.real import Dataset
from bench.report.comparison import compute_max_split_difference
from bench.runner.adapters import EstimatorAdapter, create_adapter
from bench.runner.solvers import GPUSMO, SCIKIT_LEARN
from bench.scorer import optimality
from bench.scorer.problems import extract_problems
from bench.workloads import Workload

_MAX_KKT_GAP = 1.5e-3  # the default tol, and a margin for float32 kernel values
_MAX_INFEASIBILITY = 1e-6
_MAX_SCORE_DIFFERENCE = 0.01
_MAX_SPLIT_DIFFERENCE = 2


@dataclass(frozen=True)
class AccuracyResult:
    workload: str
    kkt_gap: float
    infeasibility: float
    score: float
    peer_score: float
    max_split_difference: int | None = None

    @property
    def violations(self) -> list[str]:
        """A message for each measure that is NaN or above its limit."""
        measures = {
            "gap": (self.kkt_gap, _MAX_KKT_GAP),
            "infeasibility": (self.infeasibility, _MAX_INFEASIBILITY),
            "score difference": (abs(self.score - self.peer_score), _MAX_SCORE_DIFFERENCE),
            "split difference": (self.max_split_difference or 0, _MAX_SPLIT_DIFFERENCE),
        }
        return [
            f"{name} {value:.2g} is over {limit:g}"
            for name, (value, limit) in measures.items()
            if not value <= limit
        ]

    def __str__(self) -> str:
        return (
            f"{self.workload:20}gap {self.kkt_gap:.1e}  score {self.score:.4f}  "
            f"scikit-learn {self.peer_score:.4f}  {'; '.join(self.violations) or 'ok'}"
        )


def check_accuracy(workload: Workload, device: str) -> AccuracyResult:
    data = workload.load()
    with tempfile.TemporaryDirectory() as directory, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*edge of the grid")
        gpusmo_adapter, peer_adapter = (
            create_adapter(workload, solver, data, Path(directory), device)
            for solver in (GPUSMO, SCIKIT_LEARN)
        )
        scores = _fit_and_score(gpusmo_adapter, data), _fit_and_score(peer_adapter, data)
        model, params = gpusmo_adapter.get_fitted_svm()
    problems = extract_problems(model, workload.formulation, data.y)
    if problems is None:
        raise RuntimeError(f"{workload.name}: support_ and dual_coef_ are not in LIBSVM's layout.")
    result = optimality.compute_optimality(problems, data.X, workload.formulation, params)
    split_difference = compute_max_split_difference(
        gpusmo_adapter.count_correct_by_split(), peer_adapter.count_correct_by_split()
    )
    return AccuracyResult(
        workload.name, result.kkt_gap, result.infeasibility, *scores, split_difference
    )


def _fit_and_score(adapter: EstimatorAdapter, data: Dataset) -> float:
    adapter.fit()
    return optimality.score_predictions(
        adapter.workload.formulation, data.y_test, adapter.predict()
    )
