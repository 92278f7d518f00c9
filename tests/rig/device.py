"""The emulated devices' settings and memory. Child processes inherit the settings."""

import ctypes
import os
import sys
from importlib import import_module
from typing import Any

from tests.rig import build

_CARDS = ["h100", "consumer"]  # in the order of `GPUS` in native/runtime.cpp
_MAX_DEVICES = 16
_DEFAULTS = {"MEMORY": "85e9", "DEVICES": "1", "CARD": "h100"}


def configure(
    memory: float | None = None, devices: int | None = None, card: str | None = None
) -> None:
    """Set the bytes of each device, the number of devices or their model, at any time.

    Omitted settings do not change. With no devices, CUDA returns the status 100.
    """
    if card not in (None, *_CARDS):
        raise ValueError(f"card={card!r} is not one of {_CARDS}.")
    if devices not in (None, *range(_MAX_DEVICES + 1)):
        raise ValueError(f"devices={devices!r} is not an integer from 0 to {_MAX_DEVICES}.")
    is_new_card = card not in (None, _get_setting("CARD"))
    for name, value in {"MEMORY": memory, "DEVICES": devices, "CARD": card}.items():
        if value is not None:
            os.environ[f"GPUSMO_RIG_{name}"] = str(value)
    if "cupy" in sys.modules:  # or else its import applies them
        apply_settings()
        if is_new_card:
            sys.modules["cupy"].clear_memo()  # which holds `Device.attributes`


def _get_setting(name: str) -> str:
    return os.environ.get(f"GPUSMO_RIG_{name}", _DEFAULTS[name])


def apply_settings() -> None:
    memory, devices, card = map(_get_setting, _DEFAULTS)
    build.load_device_library().rig_configure(int(devices), int(float(memory)), _CARDS.index(card))


def reset() -> None:
    """Reset the emulator, so that a test does not depend on earlier ones."""
    build.load_device_library().rig_reset_order()
    # CuPy counts the devices only once for its default pool, and for each thread's streams.
    cupy = import_module("cupy")
    devices = int(_get_setting("DEVICES"))
    configure(devices=_MAX_DEVICES)
    cupy.get_default_memory_pool().used_bytes()
    cupy.cuda.get_current_stream().use()
    configure(devices=devices)


def copy_untraced(array: Any) -> Any:
    """Return a NumPy copy of a contiguous CuPy array, without counting a copy or a wait."""
    memory = ctypes.string_at(array.data.ptr, array.nbytes)
    return import_module("numpy").frombuffer(memory, array.dtype).reshape(array.shape)


def get_used_bytes(device: int = 0) -> int:
    """Return the bytes that the driver has allocated, in use or idle in a pool."""
    return build.load_device_library().rig_used_bytes(device)


def pop_peak_bytes(device: int = 0) -> int:
    """Return the maximum of `get_used_bytes` since the last call."""
    return build.load_device_library().rig_pop_peak_bytes(device)


def get_pinned_bytes() -> int:
    """Return the bytes of pinned host memory that are allocated, in use or idle in a pool."""
    return build.load_device_library().rig_pinned_bytes()
