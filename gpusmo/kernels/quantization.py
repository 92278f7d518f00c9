"""Detection of quantized data, whose values are integer multiples (*levels*) of one scale.

Pixels, counts, indicators and 8-bit codes are quantized. Both devices multiply such rows exactly,
as integers. A sample only suggests the scale: every row is then checked against it.
"""

from math import frexp

import numpy as np

from gpusmo.kernels.formula import Kernel

# A row's distance from its integer levels may be this fraction of its norm, or of `REFERENCE_NORM`
# in the kernel's units if that is less: a deviation matters as much far from the centre.
_MAX_DEVIATION = 2 * float(np.finfo(np.float32).eps)
REFERENCE_NORM = 4.0
# The error of z, relative to float32's. Products are exact, but levels represent rounded values.
# A radial kernel multiplies a row's deviation by its distance from the other row. Other kernels
# multiply it by that row's full norm, and get the larger error unless they allow no deviation.
_SMALL_RELATIVE_ERROR = 0.1
_LARGE_RELATIVE_ERROR = 1.0
SAMPLE_ROWS = 64  # from which the scale is estimated
_SAMPLE_VALUES = 8192


def get_max_deviation(kernel: Kernel, quantization_scale: float) -> float:
    """Return the relative deviation from its levels that a row may have.

    Multiples of a power of two, such as counts and indicators, are exact as floats and need none.
    """
    is_power_of_two = frexp(quantization_scale)[0] == 0.5
    return 0.0 if is_power_of_two and not kernel.is_radial else _MAX_DEVIATION


def compute_z_errors(
    kernel: Kernel, quantization_scale: float, squared_norms: np.ndarray
) -> np.ndarray:
    """Implement `ProductStrategy.compute_z_errors` for quantized rows."""
    is_small = kernel.is_radial or not get_max_deviation(kernel, quantization_scale)
    return (_SMALL_RELATIVE_ERROR if is_small else _LARGE_RELATIVE_ERROR) * squared_norms / 2


def find_quantization_scale(sample: np.ndarray, kernel: Kernel, level_limit: int) -> float | None:
    """Return the scale at which the centred rows `sample` have levels below `level_limit`."""
    values = sample.ravel()[: 8 * _SAMPLE_VALUES]
    magnitudes = np.unique(np.abs(values[values != 0][:_SAMPLE_VALUES], dtype=np.float64))
    if not len(magnitudes) or not 1e-30 < magnitudes[-1] < 1e30:
        return None
    spacings = np.diff(magnitudes, prepend=0)
    # A smaller spacing separates two roundings of the same level.
    level_spacings = spacings[spacings > magnitudes[-1] / (2 * level_limit)]
    if not len(level_spacings):
        return None
    levels = np.cumsum(np.round(spacings / level_spacings.min()))
    scale = levels @ magnitudes / (levels @ levels)  # least squares
    is_quantized = np.abs(levels * scale - magnitudes).max() <= _MAX_DEVIATION * magnitudes[-1]
    is_in_float32_range = 1e-15 < scale * kernel.scale < 1e15
    if is_quantized and levels[-1] < level_limit and is_in_float32_range:
        return float(scale)
    return None
