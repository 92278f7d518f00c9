"""The kernel matrix of a batch of problems, in representations for different memory budgets."""
