"""The quadratic program that all five SVM types reduce to."""
