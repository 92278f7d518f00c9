"""The local executor's recovery from a GPU that runs out of memory."""

import numpy as np
import pytest

from gpusmo import SVCSearch
from gpusmo.model.predictor import Predictor
from gpusmo.training.executor import open_executor
from gpusmo.training.resources import Resources
from tests.support.samples import make_blobs

X, y = make_blobs(60, spread=2)


def fail_first_call(monkeypatch, gpu, error):
    """Make the next transfer of row indices to the GPU raise `error`."""
    errors = [error]
    asarray = gpu.asarray

    def asarray_or_raise(*arguments, **options):
        if errors:
            raise errors.pop()
        return asarray(*arguments, **options)

    monkeypatch.setattr(gpu, "asarray", asarray_or_raise)


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("CUBLAS_STATUS_ALLOC_FAILED")])
def test_a_method_that_runs_out_of_gpu_memory_is_repeated_on_the_cpu(gpu, monkeypatch, error):
    with open_executor(gpu.asarray(X), Resources()) as executor:
        assert executor.device == "cuda:0"
        fail_first_call(monkeypatch, gpu, error)
        with pytest.warns(RuntimeWarning, match="Using the CPU"):
            actual = executor.compute_variance(np.arange(30))
        assert executor.device == "cpu"
    assert actual == pytest.approx(X[:30].var())


def test_other_runtime_errors_on_a_gpu_propagate(gpu, monkeypatch):
    with open_executor(gpu.asarray(X), Resources()) as executor:
        fail_first_call(monkeypatch, gpu, RuntimeError("illegal address"))
        with pytest.raises(RuntimeError, match="illegal address"):
            executor.compute_variance(np.arange(30))


def test_a_search_continues_on_the_cpu_if_scoring_runs_out_of_gpu_memory(gpu, monkeypatch):
    search = SVCSearch([1], [0.1, 1], cv=2, refit=False, tol=1e-6)
    expected = search.fit(X, y).cv_results_["mean_test_score"]
    evaluate = Predictor.evaluate_chunks

    def evaluate_on_host_only(self, backend, *arguments, **options):
        if not backend.is_host:
            raise MemoryError
        return evaluate(self, backend, *arguments, **options)

    monkeypatch.setattr(Predictor, "evaluate_chunks", evaluate_on_host_only)
    with pytest.warns(RuntimeWarning, match="Using the CPU"):
        actual = search.fit(gpu.asarray(X), y).cv_results_["mean_test_score"]
    np.testing.assert_allclose(actual, expected)
