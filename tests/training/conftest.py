import sys

import pytest


@pytest.fixture(autouse=True)
def reset_dask_scheduler():
    """A default client that closes early, or before another one, leaves Dask's setting behind."""
    yield
    if dask := sys.modules.get("dask"):
        dask.config.config.pop("scheduler", None)


@pytest.fixture
def force_cluster_tasks(override_tuning):
    """Send the small fits of these tests to the cluster. They stay too short for sharding."""
    override_tuning(min_cluster_seconds=1e-4)


@pytest.fixture
def force_sharding(override_tuning):
    """Shard every fit that has fewer problems than the cluster has workers."""
    override_tuning(min_cluster_seconds=0)


@pytest.fixture
def run_before_request(monkeypatch):
    """A function that schedules `callback` before request `index` for a product of the shards.

    It returns a list that is empty once `callback` has run.
    """
    from gpusmo.training.distributed.cluster_shards import ClusterRows

    def schedule_callback(index, callback):
        call_shards = ClusterRows.call_shards
        pending = [lambda: None] * index + [callback]

        def call_after_callback(self, method_name, *arguments):
            if method_name == "compute_product" and pending:
                pending.pop(0)()
            return call_shards(self, method_name, *arguments)

        monkeypatch.setattr(ClusterRows, "call_shards", call_after_callback)
        return pending

    return schedule_callback
