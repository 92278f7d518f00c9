"""The internals of the functions that `gpusmo.estimators.model_selection` defines."""
