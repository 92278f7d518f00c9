"""Run a generator in a fresh process, so that it inherits no warm cache, thread pool or heap."""

import multiprocessing
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

# These override OpenBLAS's own choice of kernels, which can make NumPy much slower.
_DROPPED = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")


def run_isolated[T](generate: Callable[..., Iterator[T]], *args: Any) -> tuple[list[T], int | None]:
    """Return what `generate(*args)` yielded before its process ended, and the exit code."""
    for name in _DROPPED:
        os.environ.pop(name, None)
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_send_values, args=(sender, generate, args))
    process.start()
    sender.close()
    values = []
    try:
        with receiver, suppress(EOFError):
            while True:
                values.append(receiver.recv())
        process.join()
    finally:
        process.kill()  # a solver deep in C code would outlive Ctrl-C
    return values, process.exitcode


def _send_values(sender: Connection, generate: Callable[..., Iterator[Any]], args: tuple) -> None:
    for value in generate(*args):
        sender.send(value)
