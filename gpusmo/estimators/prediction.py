"""Prediction: selects the device, runs the `Predictor`, and converts the result."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from gpusmo.backend import Array, Backend
from gpusmo.devices import CpuBackend, convert_like, is_on_gpu
from gpusmo.estimators.validation import check_kernel_matrix
from gpusmo.model.model import Model
from gpusmo.model.outputs import Output
from gpusmo.model.predictor import Predictor
from gpusmo.training.distributed.dask_arrays import is_dask_matrix, map_row_blocks
from gpusmo.training.resources import ResourceEstimate, Resources, retry_with_less_memory

# The host converts up to this many decision values faster than a GPU can launch the conversion.
_MAX_HOST_CONVERSION_SIZE = 1 << 12


def predict_output(
    model: Model, data: Any, resources: Resources, output: Output, original_input: Any
) -> Any:
    """Return `output` for the validated rows `data`, in the array library of `original_input`."""
    if model.kernel.is_precomputed:
        data = check_kernel_matrix(data, data.shape)
    if is_dask_matrix(data):  # Dask already runs a task on each thread
        block_resources = replace(resources, n_jobs=resources.n_jobs or 1)
        return map_row_blocks(partial(_predict_block, block_resources, output), model, data)
    estimate = ResourceEstimate.for_prediction(data, len(model.support))
    predict = partial(_predict_on_backend, model, data, resources, output)
    return convert_like(resources.run_on_backend(estimate, predict), original_input)


def _predict_block(resources: Resources, output: Output, model: Model, rows: np.ndarray) -> Any:
    return predict_output(model, rows, resources, output, rows)


def _predict_on_backend(
    model: Model, data: Any, resources: Resources, output: Output, backend: Backend
) -> Array:
    """Return `output` for `data`. It stays on the GPU if it is large and `data` is there."""
    row_count = data.shape[0]
    is_small = row_count == 1 or row_count * model.intercept.size <= _MAX_HOST_CONVERSION_SIZE
    converts_on_host = is_small and not backend.is_host
    stays_on_gpu = is_on_gpu(data) and not backend.is_host and not converts_on_host
    predictor = Predictor.get_or_create(backend, model)
    convert = output.create_converter(CpuBackend() if converts_on_host else backend, model)

    def convert_chunk(decision_values: Array) -> Array:
        if converts_on_host:
            return convert(backend.to_host(decision_values))
        converted = convert(decision_values)
        return converted if stays_on_gpu else backend.to_host(converted)

    scratch_bytes = resources.get_scratch_budget(backend, row_count * len(model.support))
    evaluate = partial(
        predictor.evaluate_chunks,
        backend,
        data,
        reduce=convert_chunk,
        signs_only=output.needs_only_signs,
    )
    chunks = retry_with_less_memory(backend, scratch_bytes, evaluate)
    if not stays_on_gpu:
        return chunks[0] if len(chunks) == 1 else np.concatenate(chunks)
    with backend.bypass_memory_pool():
        return backend.xp.concat(chunks)
