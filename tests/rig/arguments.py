"""Checks of a raw kernel's arguments. CuPy makes none, and a GPU would compute on garbage."""

from time import process_time
from types import ModuleType
from typing import Any

import numpy as np

from tests.rig import build


def check_raw_modules(cupy: ModuleType) -> None:
    """Make the kernels of every later `cupy.RawModule` check their arguments at each launch."""

    class RawModule(cupy.RawModule):
        def get_function(self, name: str) -> "_CheckedKernel":
            return _CheckedKernel(super().get_function(name), name, cupy)

    cupy.RawModule = RawModule


class _CheckedKernel:
    def __init__(self, kernel: Any, name: str, cupy: ModuleType) -> None:
        self._kernel, self._name, self._cupy = kernel, name, cupy

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernel, name)

    def __call__(self, grid: tuple, block: tuple, args: tuple, **options: Any) -> None:
        address = self._kernel.kernel.ptr
        start = process_time()
        type_codes = build.load_device_library().rig_signature(address).decode().split()
        if len(args) != len(type_codes):
            raise TypeError(f"{self._name} takes {len(type_codes)} arguments, not {len(args)}.")
        for index, (value, expected_type) in enumerate(zip(args, type_codes, strict=True)):
            if error := self._find_error(value, expected_type):
                raise TypeError(f"Argument {index} of {self._name} {error}.")
        build.load_device_library().rig_record(b"check arguments", 0, process_time() - start)
        self._kernel(grid, block, args, **options)

    def _find_error(self, value: Any, expected_type: str) -> str | None:
        """Return why `value` does not match `expected_type`, or None if it does.

        The type is NumPy's code for a number, or V and a size for a struct. A pointer has a `*`.
        """
        if value is None:
            return "is None, which not every release of CuPy passes as a null pointer"
        is_null = type(value) is np.uintp and value == 0 and expected_type.startswith("*")
        if is_null or isinstance(value, self._cupy.cuda.MemoryPointer):
            return None if expected_type.startswith("*") else f"is a pointer, not {expected_type}"
        if not isinstance(value, self._cupy.ndarray):
            actual_type = np.asarray(value).dtype.str[1:]
        elif not value.flags.c_contiguous:
            return "is not contiguous"
        elif value.size and value.data.device_id != self._cupy.cuda.runtime.getDevice():
            return "is on another device"
        else:
            actual_type = (
                expected_type if expected_type.startswith("*V") else "*" + value.dtype.str[1:]
            )
        return (
            None if actual_type == expected_type else f"has type {actual_type}, not {expected_type}"
        )
