"""The data of the workloads: real sets, and seeded generators."""
