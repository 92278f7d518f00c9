"""The scikit-learn interface: validation of the input, and fitted attributes and warnings.

Start at `base.Estimator._fit`, which shows the sequence of a fit. A search (`searches`, `search`)
uses the same parts, with many folds and parameter values in each call of the solver.
"""
