"""Up to 600,000 digits, made from MNIST's 60,000 by shifts of one pixel."""

from dataclasses import replace
from itertools import product

import numpy as np

from bench.datasets.real import Dataset, load_images

_SIDE = 28
_STEPS = list(product((-1, 0, 1), repeat=2))
_VARIANTS = len(_STEPS) + 1


def make_shifted_digits(
    rows: int, positive: tuple[int, ...] = (), source: str = "mnist"
) -> Dataset:
    """The first `rows` of one shuffle of all variants, so that every size is a like sample."""
    data = load_images(source, positive=positive)
    total = _VARIANTS * len(data.y)
    if rows > total:
        raise ValueError(f"{source} has {total} shifted digits, not {rows}.")
    variant, image = np.divmod(np.random.default_rng(6).permutation(total)[:rows], len(data.y))
    X = np.empty((rows, _SIDE * _SIDE), np.float32)
    for index in range(_VARIANTS):
        is_selected = variant == index
        X[is_selected] = shift_images(data.X[image[is_selected]], index)
    return replace(data, X=X, y=data.y[image])


def shift_images(X: np.ndarray, variant: int) -> np.ndarray:
    """There are nine shifts, counting none. The tenth variant shifts the upper half alone."""
    padded = np.pad(X.reshape(-1, _SIDE, _SIDE), ((0, 0), (1, 1), (1, 1)))
    if variant == len(_STEPS):
        padded[:, : 1 + _SIDE // 2] = np.roll(padded[:, : 1 + _SIDE // 2], 1, axis=2)
    else:
        padded = np.roll(padded, _STEPS[variant], axis=(1, 2))
    return padded[:, 1:-1, 1:-1].reshape(X.shape)
