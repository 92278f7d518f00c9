"""The final fit of `train` and `search`, on all training rows."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

from gpusmo.cli.console import print_note
from gpusmo.cli.datasets import LoadedDatasets
from gpusmo.cli.notes import describe_categories
from gpusmo.cli.options import Scaling
from gpusmo.cli.preprocessing import Preprocessor, copy_number_formats
from gpusmo.io.model_file.record import ModelRecord
from gpusmo.io.model_file.serializer import save_record
from gpusmo.training.distributed.workers import connect_to_scheduler
from gpusmo.training.progress import GapHistory, record_gaps


@dataclass(frozen=True)
class TimedFit:
    record: ModelRecord
    seconds: float
    history: GapHistory | None  # for --plot


@contextmanager
def use_scheduler(address: str | None) -> Iterator[None]:
    """Run the fits in this context on the Dask scheduler at `address`, unless it is None."""
    with ExitStack() as stack:
        if address is not None:
            try:
                stack.enter_context(connect_to_scheduler(address))
            except ValueError as error:  # Dask's, for an address that it cannot parse
                raise ValueError(f"--scheduler {address}: {error}") from error
        yield


def fit_estimator(
    estimator: Any, datasets: LoadedDatasets, scaling: Scaling, *, with_history: bool = False
) -> TimedFit:
    """Fit the encoder, the scaler and `estimator` on the training data of `datasets`."""
    train = datasets.train
    preprocessor = Preprocessor(train.schema.encoder, scaling, datasets.task)
    encoder = preprocessor.fit(train.X, datasets.y_train).encoder_
    if encoder is not None:
        copy_number_formats(train, encoder)
    describe_categories(train, encoder)
    X = preprocessor.transform(train.X)
    with record_gaps() if with_history else nullcontext() as history:
        start_time = time.perf_counter()
        estimator.fit(X, datasets.y_train, sample_weight=train.weights)
        seconds = time.perf_counter() - start_time
    record = ModelRecord(
        estimator=estimator,
        scaler=preprocessor.scaler_,
        encoder=encoder,
        schema=replace(train.schema, encoder=encoder),
        label_codec=datasets.codec,
    )
    return TimedFit(record, seconds, history)


def save_model(record: ModelRecord, path: str | None) -> None:
    """Write `record` to `path`, unless it is None."""
    if path is None:
        return
    estimator = copy(record.estimator).set_params(n_jobs=None)  # --threads is for this run only
    save_record(replace(record, estimator=estimator), path)
    print_note(f"Saved the model to {path}")
