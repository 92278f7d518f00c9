"""Dask arrays as input. Dask is imported only if one is given."""

from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Any

import numpy as np
from array_api_compat import is_dask_array

from gpusmo.training.distributed.retry import WorkerLostError, retry_on_worker_loss
from gpusmo.training.distributed.workers import (
    await_workers,
    broadcast_value,
    get_active_client,
    reserve_worker,
)


def is_dask_matrix(data: Any) -> bool:
    """Return whether `data` is a 2-D Dask array of real numbers in NumPy blocks."""
    if not is_dask_array(data):
        return False
    return isinstance(data._meta, np.ndarray) and data.ndim == 2 and data.dtype.kind in "biuf"


def ensure_known_shape(data: Any) -> Any:
    """Return `data` with known chunk sizes, which the array of a Dask data frame lacks."""
    return data.copy().compute_chunk_sizes() if np.isnan(data.shape).any() else data


def map_row_blocks(
    function: Callable[[Any, np.ndarray], np.ndarray], shared: Any, data: Any
) -> np.ndarray:
    """Concatenate `function(shared, block)` over the row blocks of `data`, each on its worker."""
    import dask

    data = data.rechunk({1: -1})
    blocks = [
        block
        for block, row_count in zip(data.to_delayed().flat, data.chunks[0], strict=True)
        if row_count
    ]

    def compute_blocks(shared_handle: Any, **options: Any) -> np.ndarray:
        tasks = [dask.delayed(function, pure=False)(shared_handle, block) for block in blocks]
        return np.concatenate(dask.compute(*tasks, **options))

    client = get_active_client()
    if client is None:
        return compute_blocks(dask.delayed(shared, pure=False, traverse=False))

    def compute_on_cluster(is_retry: bool) -> np.ndarray:
        await_workers(client, is_retry)
        try:
            return compute_blocks(broadcast_value(client, shared), scheduler=client)
        except CancelledError as error:  # a worker died with the last copy of `shared`
            raise WorkerLostError from error

    with reserve_worker(client):
        return retry_on_worker_loss(client, compute_on_cluster)
