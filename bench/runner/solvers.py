"""The solvers under comparison, each set up to do its best."""

import importlib
import importlib.util
import subprocess
import sys
from dataclasses import dataclass, field
from functools import cache
from typing import Any


@dataclass(frozen=True)
class Solver:
    name: str
    module: str
    settings: dict[str, Any] = field(default_factory=dict)

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]

    @property
    def is_installed(self) -> bool:
        """Whether it can run here, for which cuML also needs a GPU."""
        is_importable = importlib.util.find_spec(self.package) is not None
        return is_importable and (self != CUML or _cuml_has_gpu())

    def get_estimator_class(self, estimator: str) -> type | None:
        """Return the class, or None where this solver lacks the formulation."""
        return getattr(importlib.import_module(self.module), estimator, None)


GPUSMO = Solver("gpusmo", "gpusmo")
INTELEX = Solver("intelex", "sklearnex.svm", {"cache_size": 8000})
SCIKIT_LEARN = Solver("scikit-learn", "sklearn.svm", {"cache_size": 8000})
CUML = Solver("cuml", "cuml.svm", {"cache_size": 8000, "output_type": "numpy"})
SOLVERS = {solver.name: solver for solver in (GPUSMO, INTELEX, SCIKIT_LEARN, CUML)}


@cache
def _cuml_has_gpu() -> bool:
    # In another process: CuPy would raise the peak that children start from.
    probe = "import cupy; cupy.cuda.runtime.getDeviceCount()"
    process = subprocess.run([sys.executable, "-c", probe], capture_output=True, text=True)
    if process.returncode:
        cause = process.stderr.strip().rpartition("\n")[2]
        print(f"cuML is left out, as it has no usable GPU: {cause}", file=sys.stderr)
    return not process.returncode


def has_fallen_back(solver: Solver, model: Any) -> bool:
    """Whether scikit-learn-intelex silently left this fit to stock scikit-learn."""
    model = model.estimators_[0] if solver == INTELEX and hasattr(model, "estimators_") else model
    return solver == INTELEX and not hasattr(model, "_onedal_estimator")


def get_device(solver: Solver, model: Any) -> str:
    if solver == GPUSMO:
        return str(model.device_)
    return "cuda" if solver == CUML else "cpu"
