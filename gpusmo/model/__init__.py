"""A fitted model as plain data, and prediction."""
