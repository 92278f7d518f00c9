"""The prediction for each row, by the model of the fold that holds it out."""

from functools import partial
from typing import Any

import numpy as np

from gpusmo.devices import to_numpy
from gpusmo.estimators.cross_val.chunks import FoldChunk, generate_chunks
from gpusmo.estimators.cross_val.evaluation import compute_fold_values, evaluate_models, fit_fold
from gpusmo.estimators.cross_val.job import CrossValidationJob
from gpusmo.estimators.cross_val.responses import compute_responses, decode_responses
from gpusmo.estimators.cross_val.splits import PermutedFold


def predict_folds(job: CrossValidationJob, folds: list[PermutedFold], method: str) -> np.ndarray:
    """Return the result of `method` for every row. Each row must be in one of the test sets."""
    parts = []
    for chunk in generate_chunks(folds, job.task):
        parts += _predict_chunk(job, chunk, method)
    test_indices = np.concatenate([fold.test_indices for fold in folds])
    return np.concatenate(parts)[test_indices.argsort()]


def _predict_chunk(job: CrossValidationJob, chunk: FoldChunk, method: str) -> list[np.ndarray]:
    parts = {}
    if job.can_respond_from_values(method) and (values := compute_fold_values(job, chunk)):
        responses = compute_responses(job, values.decision_values, method)
        responses = decode_responses(job, responses, method)
        for index in np.flatnonzero(values.is_solved).tolist():
            parts[index] = responses[index, : len(chunk.folds[index].test_indices)]
    remaining = [index for index in range(len(chunk.folds)) if index not in parts]
    call_method = partial(_call_method, method)
    parts |= evaluate_models(job, chunk, remaining, call_method)
    return [
        parts[index] if index in parts else call_method(fold, *fit_fold(job, fold))
        for index, fold in enumerate(chunk.folds)
    ]


def _call_method(method: str, fold: PermutedFold, model: Any, X_test: Any) -> np.ndarray:
    return to_numpy(getattr(model, method)(X_test))
