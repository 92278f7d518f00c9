"""Solves thousands of small fits, the folds of cross-validation, without assembling models."""
