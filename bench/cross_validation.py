"""Permutation tests and leave-one-out beside scikit-learn's: `python -m bench.cross_validation`.

Both use all cores, and the default parameters of `SVC`. The exit status is 1 if a target is missed.
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from sklearn import model_selection, svm
from sklearn.datasets import make_classification

import gpusmo
from bench.runner.timing import check_ratio, repeat_call, time_call

MIN_SPEEDUP = 10
# Both solvers stop at `tol`, so a row whose decision value is within that of 0 may go either way.
MAX_MEAN_SCORE_DIFFERENCE = 0.002
WORKLOADS = {
    "permutations": (200, 20),
    "permutations-wide": (200, 5000),
    "leave-one-out": (1000, 20),
}
_WARM_UP_PERMUTATIONS = 2


def _compute_permutation_scores(
    module: Any, estimator: Any, X: np.ndarray, y: np.ndarray, count: int
) -> np.ndarray:
    return module.permutation_test_score(estimator, X, y, n_permutations=count, n_jobs=-1)[1]


def _prepare_call(
    name: str, module: Any, estimator: Any, permutation_count: int
) -> Callable[[], np.ndarray]:
    """Return the call to time, once the workers of `module` have started."""
    X, y = make_classification(*WORKLOADS[name], n_informative=10, random_state=0)
    _compute_permutation_scores(module, estimator, X, y, _WARM_UP_PERMUTATIONS)
    if name != "leave-one-out":
        return partial(_compute_permutation_scores, module, estimator, X, y, permutation_count)
    splitter = model_selection.LeaveOneOut()
    return partial(module.cross_val_score, estimator, X, y, cv=splitter, n_jobs=-1)


def _compare_workload(name: str, device: str, permutation_count: int) -> bool:
    """Print the times and the differences in scores, and return whether the targets are met."""
    call = _prepare_call(name, gpusmo, gpusmo.SVC(device=device), permutation_count)
    scores = call()
    seconds, _ = repeat_call(call)
    peer_call = _prepare_call(name, model_selection, svm.SVC(), permutation_count)
    peer_seconds, peer_scores = time_call(peer_call)
    differences = np.abs(scores - peer_scores)
    print(
        f"{name}: {seconds:.3g} s, scikit-learn {peer_seconds:.3g} s "
        f"({peer_seconds / seconds:.3g}x); {np.count_nonzero(differences)} of {len(scores)} "
        f"scores differ, by at most {differences.max():.3g}"
    )
    is_fast = check_ratio(f"{name}, time", seconds, peer_seconds, 1 / MIN_SPEEDUP)
    return is_fast and bool(differences.mean() <= MAX_MEAN_SCORE_DIFFERENCE)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", action="append", choices=WORKLOADS, help="default: all")
    parser.add_argument("--permutations", type=int, default=1000)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args(arguments)
    targets_met = [
        _compare_workload(name, options.device, options.permutations)
        for name in options.workload or WORKLOADS
    ]
    return int(not all(targets_met))


if __name__ == "__main__":
    sys.exit(main())
