"""The registry from which `kernels` gets a device's product strategy for dense rows."""

from functools import singledispatch

from gpusmo.backend import Backend
from gpusmo.kernels.data_profile import DataProfile
from gpusmo.kernels.dense_strategy import DenseStrategy
from gpusmo.kernels.formula import Kernel
from gpusmo.kernels.product_strategy import ProductStrategy


@singledispatch
def create_dense_strategy(
    backend: Backend, kernel: Kernel, profile: DataProfile
) -> ProductStrategy:
    """Return the strategy for dense rows that is registered for the class of `backend`.

    The default is the array-API reference. Each device registers its own beside its back end, so
    that neither `backend` nor `kernels` imports a package above it.
    """
    return DenseStrategy(backend, kernel, profile)
