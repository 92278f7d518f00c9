"""array-api-strict, on a device that is not the host."""

from contextlib import contextmanager

import array_api_strict as xp
import numpy as np

from gpusmo.devices.generic import ArrayApiBackend


class StrictBackend(ArrayApiBackend):
    def __init__(self):
        super().__init__(xp, xp.Device("device1"))

    @contextmanager
    def activate_device(self):
        flags = xp.ArrayAPIStrictFlags(data_dependent_shapes=False, boolean_indexing=False)
        with flags, super().activate_device():
            yield

    def to_host(self, array):
        return np.array(array.to_device(xp.Device("CPU_DEVICE")))
