"""Replaces the kernel estimators of `sklearn.svm` with gpusmo's."""
