"""The internals of `SVCSearch` and `SVRSearch`, which `gpusmo.estimators.searches` defines."""
