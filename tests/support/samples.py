"""Small seeded data sets."""

import numpy as np

ESTIMATOR_NAMES = ["SVC", "NuSVC", "SVR", "NuSVR", "OneClassSVM"]


def make_blobs(rows, classes=2, features=4, spread=1.0, seed=0):
    """Return overlapping classes of equal size."""
    rng = np.random.default_rng(seed)
    y = rng.permutation(np.arange(rows) % classes)
    centers = 1.5 * rng.normal(size=(classes, features))
    return centers[y] + spread * rng.normal(size=(rows, features)), y


def make_task(name, rows, classes=2, features=4, seed=0):
    """Return X and a target that suit the estimator class `name`."""
    X, y = make_blobs(rows, classes, features, seed=seed)
    if name.endswith("SVR"):
        noise = np.random.default_rng(seed).normal(size=rows)
        y = np.sin(X[:, 0]) + X[:, -1] / 2 + 0.2 * noise
    return X, y


def compute_raw_values(model, X):
    """Return the one-vs-one decision values of a classifier, or a regressor's predictions."""
    if not hasattr(model, "decision_function"):
        return model.predict(X)
    model.decision_function_shape = "ovo"
    return model.decision_function(X)
