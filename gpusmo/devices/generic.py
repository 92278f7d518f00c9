"""Back ends that have no compiled loops."""

from typing import Any

from gpusmo.backend import Array, Backend
from gpusmo.devices.array_interop import to_numpy
from gpusmo.devices.cpu.memory import get_free_host_bytes


class ArrayApiBackend(Backend):
    """Runs the reference version of every operation, on any array-API library."""

    name = "array-api"

    def get_free_bytes(self) -> int:
        return get_free_host_bytes()

    def upload_data(self, data: Any) -> Array:
        return self.asarray(to_numpy(data))


class NumPyLikeBackend(ArrayApiBackend):
    """The base for libraries that have NumPy's `add.at` and `out=`."""

    def sum_by_index(self, indices: Array, values: Array, length: int) -> Array:
        sums = self.zeros(length, values.dtype)
        self.xp.add.at(sums, indices, values)
        return sums

    def apply_elementwise(self, function_name: str, array: Array) -> Array:
        return getattr(self.xp, function_name)(array, out=array)
