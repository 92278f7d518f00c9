"""Problem sets, and their assignment to batches and tasks."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpusmo import SVR
from gpusmo.backend.memory_model import estimate_state_bytes
from gpusmo.devices import CpuBackend
from gpusmo.devices.cuda.tuning import H100
from gpusmo.kernels.formula import KERNELS
from gpusmo.qp.formulations import Formulation
from gpusmo.training.assembly import assemble_stack
from gpusmo.training.executor import open_executor
from gpusmo.training.planner import count_variables, partition_problems, plan_batches
from gpusmo.training.problem_set import ProblemSet, Variants
from gpusmo.training.progress import ProgressReporter
from gpusmo.training.resources import Resources
from tests.support.samples import make_task

CPU = CpuBackend.tuning
FEATURE_COUNT = 784
CLASS_SIZES = st.lists(st.sampled_from([1, 5, 40, 700, 6000]), min_size=2, max_size=12)


def make_problem_set(class_sizes, fold_count=1, costs=(1.0,)):
    class_count = len(class_sizes)
    labels = np.repeat(np.arange(class_count), class_sizes)
    weights = 1.0 + np.arange(fold_count * len(labels)).reshape(fold_count, -1)
    variants = Variants.from_grid(fold_count, list(costs), [0.0])
    formulation = Formulation("c-svc", 1e-3)
    return ProblemSet.from_single_target(formulation, labels, class_count, weights, variants)


def plan_all_problems(problem_set, tuning, memory_bytes):
    problem_indices = np.arange(len(problem_set))
    value_seconds = tuning.estimate_value_seconds(FEATURE_COUNT)
    return plan_batches(problem_set, problem_indices, tuning, value_seconds, memory_bytes)


@settings(max_examples=60)
@given(CLASS_SIZES, st.integers(1, 3), st.sampled_from([CPU, H100]), st.integers(20, 36))
def test_every_problem_is_in_one_batch_whose_state_fits(class_sizes, fold_count, tuning, exponent):
    problem_set = make_problem_set(class_sizes, fold_count, [1, 10])
    batches = plan_all_problems(problem_set, tuning, 2**exponent)
    assert sorted(np.concatenate(batches)) == list(range(len(problem_set)))
    for batch in batches:
        state_bytes = estimate_state_bytes(len(batch), count_variables(problem_set, batch))
        assert len(batch) == 1 or state_bytes <= 2**exponent


@pytest.mark.parametrize(("tuning", "expected"), [(CPU, [1] * 45), (H100, [45])])
def test_ten_large_classes_are_a_batch_for_each_pair_on_a_cpu_and_one_on_a_gpu(tuning, expected):
    batches = plan_all_problems(make_problem_set([6000] * 10), tuning, 48 << 30)
    assert list(map(len, batches)) == expected


def test_the_folds_and_costs_of_a_pair_are_in_one_batch():
    problem_set = make_problem_set([6000] * 3, fold_count=2, costs=[1, 10])
    batches = plan_all_problems(problem_set, CPU, 8 << 30)
    actual = [problem_set.specs.function_index[batch].tolist() for batch in batches]
    assert sorted(actual) == [[0] * 4, [1] * 4, [2] * 4]


@settings(max_examples=40)
@given(CLASS_SIZES, st.integers(1, 3), st.integers(1, 20))
def test_a_partition_has_every_problem_once(class_sizes, fold_count, max_part_count):
    problem_set = make_problem_set(class_sizes, fold_count)
    parts = partition_problems(problem_set, max_part_count)
    assert 0 < len(parts) <= max_part_count
    assert sorted(np.concatenate(parts)) == list(range(len(problem_set)))


@settings(max_examples=40)
@given(st.lists(st.integers(1, 6), min_size=2, max_size=6), st.randoms(use_true_random=False))
def test_the_inputs_of_a_problem_have_its_classes_and_weights(class_sizes, random):
    problem_set = make_problem_set(class_sizes, fold_count=2, costs=[1, 10])
    problem_indices = np.array(random.sample(range(len(problem_set)), 3))
    inputs, spans = problem_set.build_inputs(CpuBackend(), problem_indices)
    batch_samples = np.concatenate([np.arange(*span) for span in spans])
    labels = np.repeat(range(len(class_sizes)), class_sizes)
    for row, problem_index in enumerate(problem_indices):
        spec = problem_set.specs._make(column[problem_index] for column in problem_set.specs)
        is_sample = inputs.samples[row] >= 0
        samples = batch_samples[inputs.samples[row, is_sample]]
        expected_samples = np.flatnonzero(np.isin(labels, [spec.first_class, spec.second_class]))
        assert samples.tolist() == expected_samples.tolist()
        expected_target = np.where(labels[samples] == spec.first_class, 1, -1)
        assert inputs.target[row, is_sample].tolist() == expected_target.tolist()
        padding = [0] * np.count_nonzero(~is_sample)
        assert inputs.weight[row].tolist() == [
            *problem_set.weights[spec.weight_index, samples],
            *padding,
        ]
        assert inputs.cost[row] == spec.cost


def test_a_problem_uses_the_target_that_its_index_selects():
    X, y = make_task("SVR", 80)
    expected = SVR(gamma=0.5).fit(X, y)
    variants = Variants.from_grid(1, [1.0], [0.1])
    problem_set = ProblemSet.from_single_target(
        Formulation("svr", 1e-3), 0 * y, 1, np.ones((1, 80)), variants
    )
    specs = problem_set.specs._replace(target_index=np.array([1]))
    problem_set = replace(problem_set, specs=specs, targets=np.stack([0 * y, y]))
    kernel = KERNELS["rbf"](0.5, 3, 0.0)
    with open_executor(X, Resources("cpu")) as executor:
        (result,) = executor.solve([(kernel, problem_set)], ProgressReporter())
    actual = assemble_stack(kernel, problem_set, result, range(1))
    np.testing.assert_array_equal(actual.dual_coef[0], expected.dual_coef_)
