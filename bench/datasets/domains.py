"""Seeded data shaped like five application domains. No setting was tuned on them."""

import numpy as np
from scipy import sparse
from scipy.ndimage import gaussian_filter
from sklearn.preprocessing import normalize, scale

from bench.datasets.real import Dataset, narrow_indices


def make_spectra(rows: int, test_rows: int = 2_000) -> Dataset:
    """Absorbances of mixtures of 12 compounds at 700 wavelengths, and one concentration."""
    rng = np.random.default_rng(41)
    row_count = rows + test_rows
    compound_spectra = gaussian_filter(rng.exponential(size=(12, 700)) ** 3, (0, 12))
    concentrations = rng.dirichlet(np.full(12, 2.0), row_count)
    X = concentrations @ compound_spectra * rng.lognormal(0, 0.1, (row_count, 1))
    X += rng.normal(0, 0.05, X.shape)
    return Dataset.split(scale(X), scale(concentrations[:, 0]), rows)


def make_brain_maps(rows: int, test_rows: int = 400) -> Dataset:
    """Smooth noise on 27,000 voxels, with a weak pattern for each of four conditions."""
    rng = np.random.default_rng(42)
    y = rng.integers(4, size=rows + test_rows)
    volumes = gaussian_filter(rng.standard_normal((len(y), 30, 30, 30), np.float32), (0, 1, 1, 1))
    patterns = 0.01 * rng.standard_normal((4, 27_000), np.float32)
    return Dataset.split(volumes.reshape(len(y), -1) + patterns[y], y, rows)


def make_land_cover(rows: int, test_rows: int = 20_000) -> Dataset:
    """Integer reflectances in 13 bands, for nine land covers of which each pixel mixes two."""
    rng = np.random.default_rng(43)
    y, neighbour = rng.integers(9, size=(2, rows + test_rows))
    signatures = rng.uniform(300, 4_000, (9, 13))
    fraction = rng.beta(1, 4, (len(y), 1))
    X = (1 - fraction) * signatures[y] + fraction * signatures[neighbour]
    return Dataset.split(np.round(X + rng.normal(0, 250, X.shape)), y, rows)


def make_baskets(rows: int, test_rows: int = 4_000) -> Dataset:
    """Sparse, normalised purchase counts of 3,000 products, for five customer segments."""
    rng = np.random.default_rng(44)
    y = rng.integers(5, size=rows + test_rows)
    basket = np.repeat(np.arange(len(y)), 5 + rng.poisson(25, len(y)))
    product = rng.zipf(1.2, len(basket)) + 40 * y[basket] * (rng.random(len(basket)) < 0.08)
    counts = sparse.csr_matrix((np.ones(len(basket)), (basket, product % 3_000)), (len(y), 3_000))
    return Dataset.split(narrow_indices(normalize(counts)), y, rows)


def make_questionnaires(rows: int, test_rows: int = 5_000) -> Dataset:
    """Answers from 1 to 5 to 80 questions on six traits, and a noisy binary outcome."""
    rng = np.random.default_rng(45)
    traits = rng.normal(size=(rows + test_rows, 6))
    answers = 3 + traits @ rng.normal(0, 0.4, (6, 80)) + rng.normal(0, 0.7, (len(traits), 80))
    outcome = traits[:, 0] + traits[:, 1] * traits[:, 2] + rng.normal(0, 0.6, len(traits))
    return Dataset.split(np.clip(np.round(answers), 1, 5), (outcome > 0.3).astype(np.int64), rows)
