"""From validated data to models: problem sets, executors, refinement, assembly and calibration.

`gpusmo.estimators.base.Estimator._fit` calls these parts in order.
"""
