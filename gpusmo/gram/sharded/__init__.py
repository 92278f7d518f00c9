"""Kernel matrices on data in shards: `evaluator` runs with the solver, `shard` with the data."""
