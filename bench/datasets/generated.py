"""Seeded data with the awkward traits of real data: overlap, skew, correlation, wrong labels."""

import numpy as np
import scipy.sparse
from scipy.signal import lfilter
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.preprocessing import OneHotEncoder, minmax_scale, normalize, scale

from bench.datasets.real import Dataset, narrow_indices


def make_low_dimensional(rows: int, test_rows: int = 10_000) -> Dataset:
    """Two interleaved classes in 8 dimensions, with 1% of the labels redrawn."""
    rng = np.random.default_rng(1)
    X, cluster = _sample_mixture(rng, rows + test_rows, features=8, clusters=40, spread=0.6)
    return Dataset.split(X, _add_label_noise(rng, cluster % 2, 0.01), rows)


def make_letters(rows: int, test_rows: int = 4_000) -> Dataset:
    """26 classes of several styles each, in 16 features of 16 levels, like UCI's letters."""
    rng = np.random.default_rng(2)
    X, cluster = _sample_mixture(rng, rows + test_rows, features=16, clusters=26 * 6, spread=0.7)
    levels = np.clip(np.round(7.5 + 2.5 * X), 0, 15)
    return Dataset.split(levels / 15, _add_label_noise(rng, cluster % 26, 0.005), rows)


def make_novelty(rows: int, test_rows: int = 10_000) -> Dataset:
    """Clusters in 20 dimensions, and 5% of outliers scattered over the same region."""
    rng = np.random.default_rng(3)
    X, _ = _sample_mixture(rng, rows + test_rows, features=20, clusters=12, spread=0.6)
    outlier = rng.random(len(X)) < 0.05
    X[outlier] = rng.normal(scale=1.2, size=(outlier.sum(), X.shape[1]))
    return Dataset.split(X, np.where(outlier, -1, 1), rows)


def make_regression(rows: int, test_rows: int = 10_000) -> Dataset:
    """A target with interactions, a kink and uneven heavy-tailed noise; 5 of 12 features idle."""
    rng = np.random.default_rng(4)
    X, _ = _sample_mixture(rng, rows + test_rows, features=12, clusters=8, spread=1.0)
    a, b, c, d, e, f, g = X.T[:7]
    signal = np.sin(a * b) + 0.3 * c**2 + np.abs(d) + 0.8 * e + 0.5 * np.tanh(2 * f) * g
    noise = (0.1 + 0.1 * np.abs(e)) * rng.standard_t(4, len(X))
    return Dataset.split(X, scale(signal + noise), rows)


def make_text(rows: int, terms: int = 50_000, test_rows: int = 5_000) -> Dataset:
    """Tf-idf rows of documents on 20 topics in two classes, with terms that follow Zipf's law."""
    rng = np.random.default_rng(5)
    documents, topics = rows + test_rows, 20
    topic = rng.integers(topics, size=documents)
    lengths = 10 + rng.lognormal(4.5, 0.7, documents).astype(int)
    document = np.repeat(np.arange(documents), lengths)

    zipf = 1 / (np.arange(terms) + 2.7)
    term = rng.choice(terms, len(document), p=zipf / zipf.sum())
    # Most words are common stock. The rest follow a topic's own ranking of the vocabulary,
    # and some of those stray to a second topic, so that the classes overlap.
    topical = rng.random(len(document)) < rng.beta(2, 8, documents)[document]
    strays = rng.random(len(document)) < 0.3
    word_topic = np.where(strays, rng.integers(topics, size=documents)[document], topic[document])
    rankings = np.stack([rng.permutation(terms) for _ in range(topics)])
    term = np.where(topical, rankings[word_topic, term], term)

    ones = np.ones(len(term), np.float32)
    counts = scipy.sparse.csr_matrix((ones, (document, term)), shape=(documents, terms))
    X = TfidfTransformer(sublinear_tf=True).fit_transform(counts).astype(np.float32)
    return Dataset.split(narrow_indices(X), _add_label_noise(rng, topic % 2, 0.02), rows)


def make_ratings(rows: int, terms: int = 50_000, test_rows: int = 2_000) -> Dataset:
    """The documents of `text`, with a noisy rating that their class and their words decide."""
    rng = np.random.default_rng(7)
    documents = make_text(rows + test_rows, terms, test_rows=0)
    signal = scale(documents.X @ rng.normal(size=terms)) + 2 * documents.y
    return Dataset.split(documents.X, scale(signal + rng.normal(0, 0.3, len(signal))), rows)


def make_embeddings(rows: int, test_rows: int = 5_000) -> Dataset:
    """Unit vectors in 384 dimensions with a decaying spectrum; 20 classes, sized by Zipf's law."""
    rng = np.random.default_rng(8)
    total, features, classes, styles = rows + test_rows, 384, 20, 4
    fraction = 1 / np.arange(1, classes + 1)
    y = rng.choice(classes, total, p=fraction / fraction.sum())
    centres = 0.3 * rng.normal(size=(classes, 1, features))
    centres = centres + 0.3 * rng.normal(size=(classes, styles, features))
    X = centres[y, rng.integers(styles, size=total)] + rng.normal(size=(total, features))
    rotation, _ = np.linalg.qr(rng.normal(size=(features, features)))
    X = (X / np.sqrt(np.arange(3, features + 3))) @ rotation + 0.05
    return Dataset.split(normalize(X).astype(np.float32), _add_label_noise(rng, y, 0.01), rows)


def make_wide(rows: int, features: int = 10_000, test_rows: int = 1_000) -> Dataset:
    """Two classes in 30 hidden factors, seen through many noisy features, like gene expression."""
    rng = np.random.default_rng(9)
    factors, cluster = _sample_mixture(rng, rows + test_rows, features=30, clusters=16, spread=1.5)
    X = factors @ (0.15 * rng.standard_normal((30, features), np.float32))
    X += rng.standard_normal(X.shape, np.float32)
    return Dataset.split(X, _add_label_noise(rng, cluster % 2, 0.02), rows)


def make_genotypes(rows: int, markers: int = 2_000, test_rows: int = 3_000) -> Dataset:
    """Allele counts of 0, 1 or 2 in five populations, and a trait that 50 markers help decide."""
    rng = np.random.default_rng(11)
    total, common = rows + test_rows, rng.beta(1, 2, markers)
    frequency = np.clip(common + 0.05 * rng.normal(size=(5, markers)), 0.01, 0.99)
    X = rng.binomial(2, frequency[rng.integers(5, size=total)]).astype(np.float32)
    trait = scale(X[:, :50] @ rng.normal(size=50)) + rng.normal(0, 0.3, total)
    return Dataset.split(X, (trait > 0.5).astype(np.int64), rows)


def make_histograms(rows: int, bins: int = 64, test_rows: int = 2_000) -> Dataset:
    """Each row counts 300 draws from its own mixture of colours, and sums to 1; two classes."""
    rng = np.random.default_rng(12)
    X, cluster = _sample_mixture(rng, rows + test_rows, features=bins, clusters=60, spread=2.5)
    counts = rng.multinomial(300, normalize(np.exp(X.astype(float)), "l1"))
    return Dataset.split(counts / 300, _add_label_noise(rng, cluster % 2, 0.02), rows)


def make_fingerprints(rows: int, bits: int = 2048, test_rows: int = 2_000) -> Dataset:
    """Variants of 400 scaffolds with about 50 bits set, and an activity that the bits decide."""
    rng = np.random.default_rng(13)
    total, fraction = rows + test_rows, 6 / (np.arange(bits) + 10)
    scaffolds = rng.random((400, bits)) < fraction
    X = scaffolds[rng.integers(400, size=total)] | (rng.random((total, bits)) < fraction / 2)
    activity = scale(X @ rng.normal(size=bits)) + rng.normal(0, 0.3, total)
    return Dataset.split(X.astype(np.float32), (activity > 0.5).astype(np.int64), rows)


def make_count_fingerprints(rows: int, columns: int = 2048, test_rows: int = 2_000) -> Dataset:
    """Like `make_fingerprints`, with counts that are higher for the common substructures."""
    rng = np.random.default_rng(36)
    total, fraction = rows + test_rows, 6 / (np.arange(columns) + 10)
    scaffolds = rng.random((400, columns)) < fraction
    is_present = scaffolds[rng.integers(400, size=total)]
    is_present |= rng.random((total, columns)) < fraction / 2
    X = np.zeros((total, columns), np.float32)
    X[is_present] = rng.geometric(0.85 - fraction[np.nonzero(is_present)[1]])
    activity = scale(np.sqrt(X) @ rng.normal(size=columns)) + rng.normal(0, 0.3, total)
    return Dataset.split(X, (activity > 0.5).astype(np.int64), rows)


def make_clicks(rows: int, test_rows: int = 5_000) -> Dataset:
    """Sparse indicators of 20 fields, whose values follow Zipf's law; a fifth are positive."""
    rng, total = np.random.default_rng(35), rows + test_rows
    X = OneHotEncoder(dtype=np.float32).fit_transform(rng.zipf(1.4, (total, 20)) % 1000)
    score = scale(X @ rng.normal(size=X.shape[1])) + rng.normal(0, 0.6, total)
    return Dataset.split(narrow_indices(X), (score > 1).astype(np.int64), rows)


def make_collisions(rows: int, test_rows: int = 10_000) -> Dataset:
    """28 skewed measurements and two classes that overlap so much that half of the rows are
    support vectors, like the data sets of particle physics."""
    rng = np.random.default_rng(14)
    X, _ = _sample_mixture(rng, rows + test_rows, features=28, clusters=6, spread=1.5)
    signal = np.tanh(X @ rng.normal(scale=0.3, size=(28, 12))) @ rng.normal(size=12)
    signal = scale(signal + X[:, 0] * X[:, 1]) + rng.normal(0, 0.75, len(X))
    return Dataset.split(X, (signal > 0).astype(np.int64), rows)


def make_rare_events(rows: int, test_rows: int = 5_000) -> Dataset:
    """40 measurements, and a class that only one row in a hundred has."""
    rng = np.random.default_rng(21)
    X, _ = _sample_mixture(rng, rows + test_rows, features=40, clusters=10, spread=1.2)
    risk = scale(np.tanh(X @ rng.normal(scale=0.25, size=(40, 8))) @ rng.normal(size=8))
    risk += rng.normal(0, 0.4, len(X))
    return Dataset.split(X, (risk > np.quantile(risk, 0.99)).astype(np.int64), rows)


def make_series(rows: int, lags: int = 96, test_rows: int = 5_000) -> Dataset:
    """Each hour's value from those before it, with daily and weekly cycles and drifting noise."""
    rng, hours = np.random.default_rng(22), np.arange(rows + test_rows + lags)
    cycles = np.sin(2 * np.pi * hours / 24) * (1 + 0.5 * np.sin(2 * np.pi * hours / 168))
    values = scale(cycles + lfilter([1], [1, -0.9], rng.normal(0, 0.2, len(hours))))
    windows = np.lib.stride_tricks.sliding_window_view(values, lags + 1)
    return Dataset.split(windows[:, :-1].astype(np.float32), windows[:, -1].copy(), rows)


def make_overlapping(rows: int, features: int, test_rows: int = 5_000) -> Dataset:
    """Two classes of wide clusters, on which most support vectors are free."""
    rng = np.random.default_rng(23)
    X, cluster = _sample_mixture(rng, rows + test_rows, features, clusters=30, spread=2.5)
    return Dataset.split(X, _add_label_noise(rng, cluster % 2, 0.05), rows)


def make_separated(rows: int, classes: int, test_rows: int = 4_000) -> Dataset:
    """Round classes that lie far apart in 20 dimensions, so that few rows are support vectors."""
    rng = np.random.default_rng(15)
    y = rng.integers(classes, size=rows + test_rows)
    return Dataset.split(
        rng.uniform(-10, 10, (classes, 20))[y] + rng.normal(size=(len(y), 20)), y, rows
    )


def make_hashed(rows: int, width: int, test_rows: int = 500) -> Dataset:
    """The documents of `text`, with their terms scattered over so many columns."""
    data = make_text(rows + test_rows, 20_000, test_rows=0)
    column_indices = np.sort(np.random.default_rng(16).choice(width, 20_000, replace=False))
    parts = data.X.data, column_indices[data.X.indices], data.X.indptr
    return Dataset.split(scipy.sparse.csr_matrix(parts, (len(data.y), width)), data.y, rows)


def make_few_features(rows: int, test_rows: int = 1_000) -> Dataset:
    """Two classes in 4 features scaled to [-1, 1], like svmguide1 of LIBSVM's guide."""
    rng = np.random.default_rng(17)
    X, cluster = _sample_mixture(rng, rows + test_rows, features=4, clusters=6, spread=0.5)
    return Dataset.split(minmax_scale(X, (-1, 1)), _add_label_noise(rng, cluster % 2, 0.02), rows)


def make_many_classes(rows: int, classes: int = 200, test_rows: int = 1_000) -> Dataset:
    """Overlapping classes of unequal size, in 32 dimensions."""
    rng = np.random.default_rng(10)
    X, y = _sample_mixture(rng, rows + test_rows, features=32, clusters=classes, spread=1.0)
    return Dataset.split(X, y, rows)


def _sample_mixture(
    rng: np.random.Generator, rows: int, features: int, clusters: int, spread: float
) -> tuple[np.ndarray, np.ndarray]:
    """Standardised float32 rows from stretched clusters of unequal size, and each row's cluster."""
    cluster = rng.choice(clusters, rows, p=rng.dirichlet(np.full(clusters, 4.0)))
    centres = rng.normal(size=(clusters, features))
    shapes = rng.normal(scale=spread / np.sqrt(features), size=(clusters, features, features))
    X = rng.standard_t(8, (rows, features))
    for index in range(clusters):
        is_member = cluster == index
        X[is_member] = centres[index] + X[is_member] @ shapes[index]
    return scale(X).astype(np.float32), cluster


def _add_label_noise(rng: np.random.Generator, y: np.ndarray, fraction: float) -> np.ndarray:
    return np.where(rng.random(len(y)) < fraction, rng.permutation(y), y)
