"""The regression scores that LIBSVM's programs print."""

import numpy as np


def format_regression_scores(y_true: np.ndarray, y_pred: np.ndarray) -> list[str]:
    """Return the text of the mean squared error, and of the squared correlation."""
    with np.errstate(all="ignore"):  # the correlation is NaN if either array is constant
        mean_squared_error = np.mean((y_pred - y_true) ** 2)
        covariance = np.mean((y_pred - y_pred.mean()) * (y_true - y_true.mean()))
        squared_correlation = covariance**2 / (y_pred.var() * y_true.var())
    return [
        f"Mean squared error = {mean_squared_error:g}",
        f"Squared correlation coefficient = {squared_correlation:g}",
    ]
