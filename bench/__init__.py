"""gpusmo beside its peers: `python -m bench --help`.

To profile a workload by hand::

    from bench.workloads import WORKLOADS
    workload = WORKLOADS["mnist-10k"]
    data = workload.load()
    workload.create_estimator().fit(data.X, data.y)
"""
