"""The numpydoc entries that several plots share."""

from gpusmo.docstrings import create_docstring_filler

_ENTRIES = {
    "ax": """
        ax : matplotlib.axes.Axes, default=None
            Where to draw. None makes a new figure, which a notebook shows.""",
    "axes": """
        matplotlib.axes.Axes
            The axes that were drawn on.""",
    "path": """
        path : str or path-like
            The file. Its suffix selects the format: png, svg, pdf, jpg, jpeg or webp.""",
    "X": """
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The rows, before any scaling.""",
    "y": """
        y : array-like of shape (n_samples,)
            The true value for each row.""",
    "predicted": """
        predicted : array-like of shape (n_samples,)
            What the model predicted for each row.""",
    "feature_names": """
        feature_names : sequence of str, default=None
            The labels of a boundary's two axes. None takes any column names of X.""",
    "rows": """
        rows : str, default=None
            Which rows these are, for the title: "training", "test" or another word.""",
    "model": """
        model : estimator, search or Pipeline
            The fitted model.""",
    "truth": """
        y : array-like of shape (n_samples,), default=None
            The true value for each row. Only a one-class model needs none.""",
    "history": """
        history : list, default=None
            What ``record_gaps`` collected, for a panel of the KKT gap.""",
    "search": """
        search : estimator
            A fitted search with ``cv_results_``, such as ``SVCSearch`` or ``GridSearchCV``.""",
}

documented = create_docstring_filler(_ENTRIES)
