"""The cross-validation functions give scikit-learn's results with scikit-learn's estimators."""

import inspect

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import model_selection, svm
from sklearn.datasets import make_classification, make_regression
from sklearn.exceptions import ConvergenceWarning, FitFailedWarning
from sklearn.feature_selection import SelectKBest
from sklearn.linear_model import RidgeClassifier
from sklearn.metrics import fbeta_score, make_scorer
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import (
    GroupKFold,
    KFold,
    LeaveOneOut,
    ShuffleSplit,
    StratifiedKFold,
    TimeSeriesSplit,
)
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler

import gpusmo
from gpusmo.backend import cost_model, memory_model
from gpusmo.estimators.base import Estimator
from gpusmo.estimators.cross_val import evaluation
from gpusmo.estimators.cross_val.preprocessing import standardize_rows
from gpusmo.estimators.cross_val.splits import FoldGenerator, generate_permutations
from gpusmo.estimators.search.cross_validation import cross_validate
from gpusmo.kernels.formula import KERNELS
from gpusmo.patching import estimators as patched_estimators
from gpusmo.qp.formulations import Formulation
from gpusmo.training.folds import fold_solver

TOL = 1e-7
ROW_COUNT = 48


def make_classes(class_count=2, row_count=ROW_COUNT):
    weights = np.arange(3, 3 + class_count) / sum(range(3, 3 + class_count))
    return make_classification(
        row_count, 6, n_informative=4, n_classes=class_count, weights=weights, random_state=0
    )


def make_targets():
    X, y = make_regression(ROW_COUNT, 4, noise=20, random_state=0)
    return X, y / y.std()


def create_pair(name="SVC", *steps, device="cpu", **params):
    """Return the estimator `name` of gpusmo and that of scikit-learn, each after `steps`."""
    params = {"tol": TOL} | params
    pair = getattr(gpusmo, name)(device=device, **params), getattr(svm, name)(**params)
    return [make_pipeline(*steps, estimator) if steps else estimator for estimator in pair]


def assert_same_result(function_name, pair, *arguments, atol=1e-4, **keywords):
    actual = getattr(gpusmo, function_name)(pair[0], *arguments, **keywords)
    expected = getattr(model_selection, function_name)(pair[1], *arguments, **keywords)
    if function_name == "permutation_test_score":
        actual, expected = np.hstack(actual), np.hstack(expected)
    assert actual.dtype == expected.dtype
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, atol=atol, strict=True)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.fixture
def require_batches(monkeypatch):
    """Fail if any fold is fitted in another way than on full kernel matrices."""

    def fail_fit(*arguments, **keywords):
        pytest.fail("A fold was not solved in a batch.")

    monkeypatch.setattr(Estimator, "_fit", fail_fit)
    monkeypatch.setattr(evaluation, "cross_validate", fail_fit)


@pytest.mark.parametrize("name", ["cross_val_score", "cross_val_predict", "permutation_test_score"])
def test_the_signature_is_that_of_scikit_learn(name):
    def list_parameters(module):
        parameters = inspect.signature(getattr(module, name)).parameters.values()
        return [(item.name, item.kind, repr(item.default)) for item in parameters]

    assert list_parameters(gpusmo) == list_parameters(model_selection)


@pytest.mark.parametrize(
    ("name", "class_count", "params"),
    [
        ("SVC", 2, {}),
        ("SVC", 2, {"gamma": 0.3, "class_weight": {0: 3}}),
        ("SVC", 2, {"kernel": "linear"}),
        ("SVC", 2, {"kernel": "poly", "coef0": 1}),
        ("SVC", 3, {"class_weight": "balanced"}),
        ("SVC", 4, {"decision_function_shape": "ovo", "gamma": "auto"}),
        ("NuSVC", 3, {"nu": 0.4}),
        ("SVR", 1, {"C": 3, "epsilon": 0.2}),
        ("NuSVR", 1, {"nu": 0.3}),
    ],
)
def test_held_out_values_equal_scikit_learn(name, class_count, params, require_batches):
    X, y = make_targets() if class_count == 1 else make_classes(class_count)
    method = "predict" if class_count == 1 else "decision_function"
    assert_same_result("cross_val_predict", create_pair(name, **params), X, y, cv=3, method=method)


@pytest.mark.parametrize("class_count", [2, 3])
def test_each_back_end_solves_stacks_and_shared_matrices(device, class_count, require_batches):
    X, y = make_classes(class_count, row_count=18)
    for gamma in "scale", 0.2:
        pair = create_pair(device=device, gamma=gamma, tol=1e-3)
        keywords = {"cv": LeaveOneOut(), "method": "decision_function", "atol": 5e-3}
        assert_same_result("cross_val_predict", pair, X, y, **keywords)


@pytest.mark.parametrize("name", ["SVC", "SVR"])
def test_a_stack_serves_working_sets_and_problems_that_finish_early(
    name, override_tuning, require_batches
):
    override_tuning(small_problem_size=8, entering_count=8, outer_iteration_seconds=1e-7)
    X, y = make_classes() if name == "SVC" else make_targets()
    method = "decision_function" if name == "SVC" else "predict"
    assert_same_result("cross_val_predict", create_pair(name, C=5), X, y, cv=8, method=method)


@pytest.mark.parametrize(("cost", "dtype"), [(1, np.float32), (1e3, np.float64)])
def test_each_fold_meets_tol_with_its_own_float64_kernel(cost, dtype, monkeypatch, require_batches):
    X, y = make_classes()
    X[0] *= 30  # so that gamma is several times larger in the fold without this row
    solutions = []
    compute_functions = Formulation.compute_decision_functions
    build_stack = fold_solver.KernelStack

    def record_solution(self, backend, problems, solution):
        solutions.append((problems, solution))
        return compute_functions(self, backend, problems, solution)

    def check_stack(backend, values):
        assert values.dtype == dtype
        return build_stack(backend, values)

    monkeypatch.setattr(Formulation, "compute_decision_functions", record_solution)
    monkeypatch.setattr(fold_solver, "KernelStack", check_stack)
    gpusmo.cross_val_score(gpusmo.SVC(C=cost, device="cpu"), X, y, cv=4)
    ((problems, solution),) = solutions
    for coef, lower, upper in zip(solution.coef, problems.lower, problems.upper, strict=True):
        is_train = (upper > lower)[:-1]
        K = rbf_kernel(X, gamma=1 / (X.shape[1] * X[is_train].var()))
        gradient = K @ coef[:-1] - (1 - 2 * y)
        assert gradient[(coef > lower)[:-1]].max() - gradient[(coef < upper)[:-1]].min() <= 1e-3


@pytest.mark.parametrize("convert", [sparse.csr_array, pd.DataFrame, np.ndarray.tolist])
def test_containers_string_labels_and_weights(convert, require_batches):
    X, y = make_classes(3)
    X = convert(np.maximum(X, 0))
    labels = pd.Series(np.array(["c", "a", "b"])[y], index=np.arange(len(y))[::-1])
    params = {"sample_weight": np.linspace(0.2, 3, len(y))}
    assert_same_result("cross_val_predict", create_pair(), X, labels, cv=3, params=params)


@pytest.mark.parametrize("kernel", sorted(KERNELS.keys() - {"precomputed"}))
@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.slow
def test_every_kernel_gives_the_values_of_separate_fits(kernel, is_sparse):
    rng = np.random.default_rng(0)
    X = rng.poisson(0.03 if is_sparse else 1, size=(24, 400 if is_sparse else 5))
    X = sparse.csr_array(X) if is_sparse else X
    estimator = gpusmo.SVC(kernel=kernel, tol=TOL, device="cpu")
    y = np.arange(24) % 2
    keywords = {"cv": 2, "method": "decision_function"}
    expected = model_selection.cross_val_predict(estimator, X, y, **keywords)
    np.testing.assert_allclose(
        gpusmo.cross_val_predict(estimator, X, y, **keywords), expected, atol=1e-4
    )


@pytest.mark.parametrize("outlier", [1e4, 1e12])
@pytest.mark.slow
def test_an_outlier_sets_gamma_only_in_its_own_folds(outlier):
    X, y = make_classes()
    X[0, 0] = outlier
    estimator = gpusmo.SVC(tol=TOL, device="cpu")
    keywords = {"cv": 3, "method": "decision_function"}
    assert_same_result("cross_val_predict", [estimator] * 2, X + 1e3, y, **keywords)


def test_predictions_stay_in_the_library_of_the_input(gpu):
    X, y = make_classes(row_count=12)
    actual = gpusmo.cross_val_predict(gpusmo.SVC(), gpu.asarray(X), gpu.asarray(y), cv=2)
    expected = model_selection.cross_val_predict(svm.SVC(), X, y, cv=2)
    np.testing.assert_array_equal(actual.get(), expected)


def test_precomputed_and_callable_kernels(require_batches):
    X, y = make_classes()
    keywords = {"cv": 3, "method": "decision_function"}
    pair = create_pair(kernel="precomputed")
    assert_same_result("cross_val_predict", pair, rbf_kernel(X), y, **keywords)
    assert_same_result("cross_val_predict", create_pair(kernel=rbf_kernel), X, y, **keywords)


@pytest.mark.parametrize(
    "scoring",
    [None, "roc_auc", "f1", "average_precision", make_scorer(fbeta_score, beta=2, pos_label=0)],
)
def test_classification_scorers(scoring, require_batches):
    cv = StratifiedKFold(5, shuffle=True, random_state=0)
    assert_same_result("cross_val_score", create_pair(), *make_classes(), scoring=scoring, cv=cv)


@pytest.mark.parametrize(
    "scoring",
    [
        None,
        "neg_mean_squared_error",
        "neg_root_mean_squared_error",
        "neg_mean_absolute_error",
        "explained_variance",
    ],
)
def test_regression_scorers(scoring, require_batches):
    assert_same_result("cross_val_score", create_pair("SVR"), *make_targets(), scoring=scoring)


def test_special_cases_of_metrics_are_left_to_scikit_learn(require_batches):
    X, y = make_targets()
    y[:12] = 0.1
    assert_same_result("cross_val_score", create_pair("SVR"), X, y, cv=4)
    X, y = make_classes()
    splits = [(np.arange(10, 48), np.flatnonzero(y[:10])), (np.arange(30), np.arange(30, 48))]
    with pytest.warns(UserWarning, match="Only one class"):
        assert_same_result("cross_val_score", create_pair(), X, y, cv=splits, scoring="roc_auc")


@pytest.mark.parametrize("cv", [3, GroupKFold(3)])
@pytest.mark.filterwarnings("ignore:The groups parameter is ignored")
def test_permutations_equal_scikit_learn(cv, require_batches):
    X, y = make_classes(3)
    groups = None if cv == 3 else np.arange(len(y)) % 6
    keywords = {"cv": cv, "groups": groups, "n_permutations": 6, "random_state": 5}
    assert_same_result("permutation_test_score", create_pair(), X, y, atol=0, **keywords)


@pytest.mark.parametrize("shuffle", [False, True])
def test_reused_stratified_splits_equal_the_splitter(shuffle):
    y = np.repeat([5, 1, 3, 2], [7, 7, 4, 9])
    splitter = StratifiedKFold(3, shuffle=shuffle, random_state=0 if shuffle else None)
    permutations = list(generate_permutations(len(y), None, 40, np.random.RandomState(0)))
    folds = FoldGenerator(splitter, y, y, None).generate_folds(permutations)
    expected_splits = (split for order in permutations for split in splitter.split(y, y[order]))
    for fold, (train, test) in zip(folds, expected_splits, strict=True):
        assert (fold.train_indices.tolist(), fold.test_indices.tolist()) == (
            list(train),
            list(test),
        )


def test_chunks_bound_the_folds_in_memory_and_may_split_a_permutation(monkeypatch):
    X, y = make_classes()
    estimator = gpusmo.SVC(tol=TOL, device="cpu")
    expected = gpusmo.permutation_test_score(estimator, X, y, n_permutations=5)[1]
    fold_counts = []

    def count_folds(settings, folds, *arguments):
        fold_counts.append(len(folds.targets))
        fold_solver.solve_folds(settings, folds, *arguments)

    monkeypatch.setattr(memory_model, "compute_max_chunk_folds", lambda *counts: 7)
    monkeypatch.setattr(evaluation, "solve_folds", count_folds)
    actual = gpusmo.permutation_test_score(estimator, X, y, n_permutations=5)[1]
    assert fold_counts == [7, 7, 7, 7, 2]
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("step", [StandardScaler(), MinMaxScaler(), SelectKBest(k=2)])
@pytest.mark.parametrize("cv", [2, TimeSeriesSplit(2)])
@pytest.mark.slow
def test_a_pipeline_is_fitted_within_each_fold(step, cv, require_batches):
    X, y = make_classes()
    X = pd.DataFrame(X * 10.0 ** np.arange(6))
    keywords = {"cv": cv, "n_permutations": 2, "scoring": "roc_auc"}
    params = {"svc__sample_weight": np.linspace(0.5, 2, len(y))}
    pair = create_pair("SVC", step)
    assert_same_result("permutation_test_score", pair, X, pd.Series(y), params=params, **keywords)


def test_standardized_rows_equal_those_of_the_scaler():
    X = np.random.default_rng(0).normal(size=(30, 6)) * [1, 1e-9, 1e9, 1, 0, 0]
    X += [0, 0, 0, 1e6, 0.1, 0]
    X[-1, 4:] = 7  # these columns are constant only within the training rows
    train = np.append(np.arange(23), [0, 0, 5])
    expected = StandardScaler().fit(X[train]).transform(X)
    np.testing.assert_allclose(standardize_rows(X, train), expected, atol=1e-8)


def test_permutations_share_an_unsupervised_step(monkeypatch, require_batches):
    scalers = []
    fit = StandardScaler.fit

    def record_fit(self, *arguments):
        scalers.append(self)
        return fit(self, *arguments)

    monkeypatch.setattr(StandardScaler, "fit", record_fit)
    pipeline = create_pair("SVC", StandardScaler(with_mean=False))[0]
    gpusmo.permutation_test_score(pipeline, *make_classes(), cv=KFold(3), n_permutations=20)
    assert len(scalers) == 3


@pytest.mark.parametrize("steps", [(), (StandardScaler(),), (MinMaxScaler(),)])
def test_repeated_training_rows(steps):
    X, y = make_targets()
    train = np.random.default_rng(0).integers(0, 40, 60)
    pair = create_pair("SVR", *steps)
    assert_same_result("cross_val_score", pair, X, y, cv=[(train, np.arange(35, 48))])


def test_large_data_and_callable_scorers_use_the_search(monkeypatch):
    monkeypatch.setattr(Estimator, "_fit", lambda *arguments: pytest.fail("An ordinary fit ran."))
    X, y = make_classes(3)

    def score_model(model, X_test, y_test):
        return model.score(X_test, y_test) + model.n_support_.sum()

    keywords = {"scoring": score_model, "n_permutations": 1, "cv": 2}
    assert_same_result("permutation_test_score", create_pair(), X, y, **keywords)
    monkeypatch.setattr(cost_model, "prefers_full_fold_matrices", lambda *counts: False)
    pair = create_pair(class_weight="balanced")
    assert_same_result("cross_val_predict", pair, X, y, cv=3, method="decision_function")


def test_probabilities_equal_those_of_separate_fits():
    estimator = gpusmo.SVC(probability=True, random_state=0, tol=TOL, device="cpu")
    keywords = {"cv": 2, "method": "predict_proba"}
    assert_same_result("cross_val_predict", [estimator] * 2, *make_classes(3), **keywords)


def test_folds_that_lack_a_class():
    X, y = make_classes(4)
    order = np.argsort(y != 0, kind="stable")
    X, y = X[order], y[order]
    pair = create_pair(class_weight="balanced")
    assert_same_result("cross_val_score", pair, X, y, cv=KFold(3))
    assert_same_result("cross_val_predict", pair, X, y, cv=KFold(3))
    with pytest.warns(RuntimeWarning, match="Number of classes in training fold"):
        assert_same_result("cross_val_predict", pair, X, y, cv=KFold(3), method="decision_function")


def test_failed_fits_get_the_error_score():
    X, y = make_classes()
    unequal_rows = np.append(np.flatnonzero(y == 0)[:2], np.flatnonzero(y == 1))
    rows = np.arange(len(y))
    splits = [(np.flatnonzero(y), rows), (rows, rows), (unequal_rows, rows)]
    estimator, _ = pair = create_pair("NuSVC")
    with pytest.warns(FitFailedWarning, match="2 fits failed out of a total of 3"):
        assert_same_result("cross_val_score", pair, X, y, cv=splits, error_score=-1)
    with pytest.raises(ValueError, match="nu is infeasible"):
        gpusmo.cross_val_score(estimator, X, y, cv=splits[1:], error_score="raise")
    with pytest.raises(ValueError, match="All the 1 fits failed"):
        gpusmo.cross_val_score(estimator, X, y, cv=splits[:1])


def test_a_failed_scorer_gets_the_error_score():
    with pytest.warns(UserWarning, match="Scoring failed"):
        assert_same_result("cross_val_score", create_pair(), *make_classes(3), scoring="f1", cv=2)


def test_unconverged_folds_warn():
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        gpusmo.cross_val_score(gpusmo.SVC(max_iter=2, device="cpu"), *make_classes(), cv=2)


def test_invalid_input_names_the_cause():
    X, y = make_classes()
    estimator = gpusmo.SVC(device="cpu")
    splits = list(KFold(2).split(X))
    with pytest.raises(ValueError, match="partitions"):
        gpusmo.cross_val_predict(estimator, X, y, cv=ShuffleSplit(random_state=0))
    with pytest.raises(ValueError, match="inconsistent numbers of samples"):
        gpusmo.cross_val_score(estimator, X, y[1:])
    with pytest.warns(UserWarning, match="single value of y"):
        gpusmo.permutation_test_score(estimator, X, y, groups=y, cv=splits, n_permutations=1)
    X[3, 1] = np.nan
    with pytest.raises(ValueError, match="NaN"):
        gpusmo.cross_val_predict(estimator, X, y)


def test_patched_classes_are_batched_and_ignore_cache_size(require_batches):
    pair = patched_estimators.SVC(cache_size=0.01, tol=TOL), svm.SVC(tol=TOL)
    assert_same_result("cross_val_score", pair, *make_classes(), cv=2)


def test_the_search_cross_validates_a_one_class_svm_whose_folds_have_one_gamma():
    X, y = make_classes()
    estimator = gpusmo.OneClassSVM(gamma=0.1, tol=TOL, device="cpu")
    splits = list(KFold(3).split(X))
    values = np.zeros(len(y))

    def record_values(model, X_test, test_indices):
        values[test_indices] = model.decision_function(X_test)
        return {"score": 0.0}

    cross_validate(estimator, [{}], X, y, splits, record_values)
    expected = gpusmo.cross_val_predict(estimator, X, cv=splits, method="decision_function")
    np.testing.assert_allclose(values, expected, atol=1e-4)


def test_other_estimators_go_to_scikit_learn():
    pair = [RidgeClassifier()] * 2
    assert_same_result("cross_val_score", pair, *make_classes(), cv=2)
    assert_same_result("cross_val_predict", pair, *make_classes(), cv=2)
    assert_same_result("permutation_test_score", pair, *make_classes(), cv=2, n_permutations=1)
