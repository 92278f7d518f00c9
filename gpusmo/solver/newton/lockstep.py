"""Runs several problems' Newton phases in lock step, to batch launches and synchronisations.

A phase is written for one problem, as a generator. Where it needs the device it yields a `Request`
and is resumed with the response. Requests of one type on one matrix are executed as one batch.
"""

from collections import defaultdict
from collections.abc import Generator, Sequence
from typing import Any, Protocol, Self


class Request(Protocol):
    @property
    def matrix(self) -> object:
        """The device matrix that the request reads."""

    @classmethod
    def execute_batch(cls, requests: list[Self]) -> Sequence[Any]:
        """Return a response for each of `requests`, which have the same `matrix`."""


type Coroutine[Result] = Generator[Request, Any, Result]


def run_in_lockstep[Result](coroutines: Sequence[Coroutine[Result]]) -> list[Result]:
    """Run all `coroutines` to completion, and return their results in order."""
    results: dict[int, Result] = {}
    pending: dict[tuple[type[Request], int], dict[int, Request]] = defaultdict(dict)

    def resume_coroutine(index: int, response: Any) -> None:
        try:
            request = coroutines[index].send(response)
        except StopIteration as stop:
            results[index] = stop.value
        else:
            pending[type(request), id(request.matrix)][index] = request

    for index in range(len(coroutines)):
        resume_coroutine(index, None)
    while pending:
        # The oldest batch goes first. Coroutines that are out of step with each other then merge,
        # since those of this batch join one that is still pending.
        key = next(iter(pending))
        request_type, _ = key
        batch = pending.pop(key)
        responses = request_type.execute_batch(list(batch.values()))
        for index, response in zip(batch, responses, strict=True):
            resume_coroutine(index, response)
    return [results[index] for index in range(len(coroutines))]
