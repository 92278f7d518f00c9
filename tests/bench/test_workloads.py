"""Choosing workloads, and their data at tiny sizes."""

import numpy as np
import pytest
import scipy.sparse

from bench.datasets import generated, shifted
from bench.targets import SelfTarget
from bench.workloads import WORKLOADS, select_workloads

DENSE = [
    "low_dimensional",
    "letters",
    "novelty",
    "regression",
    "embeddings",
    "wide",
    "many_classes",
]
SPARSE = ["text", "ratings"]


def select_names(*patterns):
    return [workload.name for workload in select_workloads(patterns)]


def test_selection_by_name_glob_and_group():
    expected = ["a9a", "a9a-sparse", "iris", "heart", "points-400", "mnist-1k", "mnist-5k"]
    assert select_names("iris", "a9a*", "small") == expected
    with pytest.raises(ValueError, match="'cifar'"):
        select_workloads(["cifar"])


@pytest.mark.parametrize("name", ["scale-600k", "scale-600k-zero", "search-60k", "mnist-60k-hard"])
def test_the_longest_workloads_are_opt_in(name):
    assert name not in select_names("*")
    assert select_names(name) == [name]
    assert name in select_names(WORKLOADS[name].group)


def test_targets_refer_to_workloads_that_exist():
    targets = [target for w in WORKLOADS.values() for target in w.targets.values()]
    assert {t.workload for t in targets if isinstance(t, SelfTarget)} < set(WORKLOADS)


@pytest.mark.parametrize("name", DENSE + SPARSE)
def test_generated_data_is_seeded(name):
    first, second = (getattr(generated, f"make_{name}")(300, test_rows=50) for _ in range(2))
    assert (first.X.shape[0], first.X_test.shape[0], first.X.dtype) == (300, 50, np.float32)
    assert scipy.sparse.issparse(first.X) == (name in SPARSE)
    assert (first.X != second.X).sum() == 0
    np.testing.assert_array_equal(first.y, second.y)


def test_the_ten_variants_differ_and_move_ink_by_one_pixel_at_most():
    ink = np.array([[5, 9], [20, 9]])
    image = np.zeros((28, 28))
    image[tuple(ink.T)] = 1
    moved = [
        shifted.shift_images(image.reshape(1, -1), index).reshape(28, 28) for index in range(10)
    ]
    steps = np.array([np.argwhere(one) - ink for one in moved])
    assert (len(np.unique(steps, axis=0)), np.abs(steps).max()) == (10, 1)


def test_shifted_digits_keep_their_labels():
    data = shifted.make_shifted_digits(600, positive=(1,), source="mnist-5k")
    ink = data.X.sum(axis=1)
    assert data.X.shape == (600, 784)
    assert ink[data.y == 1].mean() < 0.7 * ink[data.y == 0].mean()  # a 1 is thin
