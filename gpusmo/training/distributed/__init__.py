"""Training beyond one device: Dask tasks, shards on a cluster, and streaming through a GPU."""
