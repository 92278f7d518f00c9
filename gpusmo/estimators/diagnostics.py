"""Warnings and errors about the result of a fit."""

import inspect
import warnings

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from gpusmo.kernels.formula import Kernel
from gpusmo.qp.problem import Status
from gpusmo.training.results import SolutionInfo

_SCALING_ADVICE = "Scaling the features (StandardScaler, or --scale standard) usually helps"
# The cause and the remedy, for each status with which the solver stops early.
_EARLY_STOP_MESSAGES = {
    Status.MAX_ITER: ("reached max_iter", f"Raise max_iter. {_SCALING_ADVICE} too."),
    Status.MAX_TIME: ("reached max_time", f"Raise max_time. {_SCALING_ADVICE} too."),
    Status.STALLED: ("stalled", f"{_SCALING_ADVICE}; so does a lower C or a larger tol."),
}
# With fewer rows, a kernel matrix near the identity is more likely an example than a mistake.
_IDENTITY_WARNING_MIN_ROWS = 50
_MAX_ISOLATED_FRACTION = 0.9  # of the rows, that may have no effect on any other row


def warn_user(message: str, category: type[Warning] = UserWarning) -> None:
    """Issue a warning that is attributed to the first caller outside this package."""
    frame = inspect.currentframe()
    stack_level = 1
    while frame and frame.f_globals.get("__name__", "").startswith("gpusmo."):
        frame = frame.f_back
        stack_level += 1
    warnings.warn(message, category, stacklevel=stack_level)


def raise_if_unusable(info: SolutionInfo) -> None:
    """Raise `ValueError` if any problem ended with a status that defines no model."""
    statuses = info.status.tolist()
    if Status.INSEPARABLE in statuses:
        raise ValueError(
            "With C=inf every row must be fitted without error, but the rows are not separable "
            "with this kernel. Use a finite C."
        )
    if Status.ZERO_MARGIN in statuses:
        raise ValueError(
            "The margin is zero: with this nu and kernel the classes are indistinguishable. "
            "Raise nu, look for equal rows with opposite labels, or use SVC."
        )


def warn_if_unconverged(info: SolutionInfo, tol: float) -> None:
    statuses = info.status.tolist()
    problem_count = len(statuses)
    if thin_margin_count := statuses.count(Status.THIN_MARGIN):
        warn_user(
            f"In {thin_margin_count} of {problem_count} problem(s) the margin is too thin to "
            "measure, so the model is unreliable: the classes overlap more than nu allows. Raise "
            "nu, or use SVC.",
            ConvergenceWarning,
        )
    for status, (cause, remedy) in _EARLY_STOP_MESSAGES.items():
        if status in statuses:
            has_status = info.status == status
            warn_user(
                f"The solver {cause} in {has_status.sum()} of {problem_count} problem(s), with a "
                f"KKT gap of {info.kkt_gap[has_status].max():.3g} against tol={tol:g}. {remedy}",
                ConvergenceWarning,
            )


def warn_if_identity_kernel(info: SolutionInfo, kernel: Kernel, row_count: int) -> None:
    if (
        (kernel.is_radial or kernel.difference)
        and "gamma" in kernel.parameters
        and row_count >= _IDENTITY_WARNING_MIN_ROWS
        and info.isolated_fraction.sum() > _MAX_ISOLATED_FRACTION * len(info.status)
    ):
        warn_user(
            f"With gamma={kernel.gamma:g} the kernel matrix is nearly the identity, so the model "
            f"only memorises its rows. {_SCALING_ADVICE}; so does a lower gamma, or gamma='scale'.",
        )


def warn_if_constant_model(target: np.ndarray, epsilon: float, tol: float) -> None:
    """Warn if a constant, which is the starting point of SVR, already fits all of `target`."""
    target_range = np.ptp(target)
    if 0 < target_range <= 2 * epsilon + tol:
        warn_user(
            f"The targets span only {target_range:.3g}, so with epsilon={epsilon:g} and "
            f"tol={tol:g} one constant fits them all, and the model predicts that constant. Scale "
            "the target (TransformedTargetRegressor), or set epsilon and tol well below its range.",
        )
