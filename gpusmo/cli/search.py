"""gpusmo search"""

import math
import shlex
import time
import warnings
from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np
from rich.table import Column
from typer import Option

from gpusmo import SVCSearch, SVRSearch
from gpusmo.cli.auto_scaling import describe_scaling, select_scaling
from gpusmo.cli.console import format_table, print_note
from gpusmo.cli.cross_validation import (
    CrossValidationResult,
    clone_for_folds,
    compute_fold_score,
    create_fold_preprocessor,
    predict_fold,
    select_scored_folds,
)
from gpusmo.cli.datasets import LoadedDatasets, load_datasets
from gpusmo.cli.fit_summary import print_fit_summary
from gpusmo.cli.fitting import fit_estimator, save_model, use_scheduler
from gpusmo.cli.options import (
    DataOptions,
    FileOptions,
    ModelOptions,
    OutputOptions,
    Scaling,
    SvmType,
    format_options,
    parse_gamma,
)
from gpusmo.cli.output_paths import check_training_outputs
from gpusmo.cli.parameters import (
    TargetUnits,
    create_estimator,
    select_target_units,
    set_class_weights,
)
from gpusmo.cli.signatures import expand_option_groups
from gpusmo.devices import background_compiler
from gpusmo.estimators.base import Estimator
from gpusmo.estimators.parameters import check_parameter, takes_kernel_matrix
from gpusmo.estimators.search.candidates import PREPROCESSOR, ParameterGrid, split_params
from gpusmo.estimators.search.folds import Split
from gpusmo.estimators.search.grid_edge import GridEdgeWarning, warn_if_on_grid_edge
from gpusmo.estimators.search.scoring import build_cv_results
from gpusmo.kernels.formula import KERNELS

_FLAGS = {"C": "-C", "gamma": "--gamma", "epsilon": "--epsilon", "nu": "--nu"}
_DEFAULT_NUS = 0.05, 0.1, 0.2, 0.5
_MIN_COLUMN_WIDTH = 10

type _Search = SVCSearch | SVRSearch


@dataclass(frozen=True)
class _KernelSetup:
    """The scaling that `train` would give a kernel, and the resulting units of C and epsilon."""

    scaling: Scaling
    units: TargetUnits
    kernels: list[str] | None  # those with this setup; None if the command has only one kernel
    # For C and epsilon, the value of the option for each value that the estimator gets.
    option_values: dict[str, dict[float, float]]


@expand_option_groups
def search_grid(
    data_options: DataOptions,
    *,
    cost: Annotated[
        str | None, Option("-C", metavar="LIST", help="[default: 0.1,1,10,100]")
    ] = None,
    gamma: Annotated[
        str | None, Option(metavar="LIST", help="[default: 1/9 to 9 times scale]")
    ] = None,
    sigma: Annotated[
        str | None, Option(metavar="LIST", help="Sets gamma = 1 / (2 sigma^2).")
    ] = None,
    epsilon: Annotated[str | None, Option(metavar="LIST", help="For svr.  [default: 0.1]")] = None,
    nu: Annotated[
        str | None,
        Option(metavar="LIST", help="For nu-svc and nu-svr.  [default: 0.05,0.1,0.2,0.5]"),
    ] = None,
    fold_count: Annotated[
        int, Option("--folds", min=2, metavar="N", help="Shuffled; stratified for classes.")
    ] = 5,
    model_options: ModelOptions,
    file_options: FileOptions,
    output_options: OutputOptions,
) -> None:
    """Cross-validate a grid of C or nu, gamma and kernels (--kernel linear,rbf); refit the best."""
    if model_options.svm_type == SvmType.ONE_CLASS:
        raise ValueError("search tunes c-svc, nu-svc, svr and nu-svr, not one-class.")
    gammas = _parse_gammas(gamma, sigma)
    costs = _parse_numbers(cost, "-C")
    epsilons = _parse_numbers(epsilon, "--epsilon")
    nus = _parse_numbers(nu, "--nu")
    kernels = list(dict.fromkeys(_split_items(model_options.kernel)))
    model_options = replace(model_options, kernel=kernels[0])
    estimator = create_estimator(
        replace(model_options, nu=nus[0] if nus else None),
        C=costs[0] if costs else None,
        epsilon=epsilons[0] if epsilons else None,
    )
    if "nu" in estimator.get_params():
        nus = nus or list(_DEFAULT_NUS)
    _check_grid({"kernel": kernels, "C": costs, "epsilon": epsilons, "gamma": gammas, "nu": nus})
    check_training_outputs(data_options, output_options)
    search = SVRSearch() if model_options.svm_type in (SvmType.SVR, SvmType.NU_SVR) else SVCSearch()
    value_lists = {"Cs": costs, "gammas": gammas, "epsilons": epsilons, "nus": nus}
    search.set_params(**{name: values for name, values in value_lists.items() if values})

    with (
        use_scheduler(model_options.scheduler),
        background_compiler.allow_process(model_options.threads),
    ):
        datasets = load_datasets(data_options, file_options, model_options)
        set_class_weights(estimator, model_options, datasets.codec)
        if datasets.train.is_multi_label:
            raise ValueError("search needs one label for each row. Compare with train --folds.")
        uses_defaults = not costs and not epsilons
        setups = _create_setups(
            search, estimator, datasets, data_options.scale, kernels, uses_defaults
        )
        start_time = time.perf_counter()
        grids = [_create_grid(setup, estimator, datasets, model_options) for setup in setups]
        folds = datasets.generate_folds(fold_count, model_options.seed)
        _fit_search(search, estimator, datasets, grids, folds)
        results = _convert_results(search.cv_results_, setups, datasets.metric)
        best_index = search.best_index_
        warn_if_on_grid_edge(results["params"], results["mean_test_score"], best_index)
        estimator.set_params(**split_params(search.best_params_)[1])
        best_setup = _find_setup(setups, estimator.kernel)
        fit = fit_estimator(estimator, datasets, best_setup.scaling)
        fit = replace(fit, seconds=time.perf_counter() - start_time)
    save_model(fit.record, output_options.output)  # first, so that no later error loses the model

    as_json = output_options.as_json
    if not as_json:
        _print_scores(results, best_index, datasets.metric)
    best_params = results["params"][best_index]
    best_score = results["mean_test_score"][best_index]
    best_options = replace(model_options, kernel=best_params.get("kernel", kernels[0]))
    if best_setup.units.default_factor != 1:  # `train` with -C would not scale the default tol
        best_options = replace(best_options, tol=estimator.tol)
    search_summary = {
        "best_params": _format_best_params(best_params, as_json),
        "best_score": best_score,
        "train_command": _format_train_command(
            data_options, best_options, file_options, best_params, fold_count
        ),
    }
    cv_result = CrossValidationResult(best_score, None) if as_json else None
    print_fit_summary(fit, datasets, cv_result, as_json, search_summary)
    if output_options.plot is not None:
        search.cv_results_ = results  # so that the axes are in the options' units
        from gpusmo.plot import save_search_report

        save_search_report(output_options.plot, search)
        print_note(f"Saved the picture to {output_options.plot}")


def _split_items(text: str | None) -> list[str]:
    return [] if text is None else [item.strip() for item in text.split(",")]


def _parse_numbers(text: str | None, option: str) -> list[float]:
    try:
        return [float(item) for item in _split_items(text)]
    except ValueError:
        raise ValueError(f"{option} must be numbers separated by commas; got {text!r}.") from None


def _parse_gammas(gamma: str | None, sigma: str | None) -> list[Any]:
    if sigma is None:
        return [parse_gamma(item, None) for item in _split_items(gamma)]
    return [parse_gamma(gamma, value) for value in _parse_numbers(sigma, "--sigma")]


def _check_grid(grid: ParameterGrid) -> None:
    """Validate the values to try, before any data is read."""
    kernels = grid["kernel"]
    if len(kernels) > 1 and any(map(takes_kernel_matrix, kernels)):
        raise ValueError("--kernel precomputed cannot be listed with others. Give it alone.")
    for name, values in grid.items():
        for value in values:
            check_parameter("search", name, value)
    if grid["gamma"] and not any("gamma" in KERNELS[kernel].parameters for kernel in kernels):
        raise ValueError(
            f"The {' or '.join(kernels)} kernel has no gamma. Drop it, or choose another --kernel."
        )


def _create_setups(
    search: _Search,
    estimator: Estimator,
    datasets: LoadedDatasets,
    requested_scaling: Scaling,
    kernels: list[str],
    uses_defaults: bool,
) -> list[_KernelSetup]:
    """Group `kernels` by their scaling, and convert the values of `search` to its units."""
    choices = {name: select_scaling(datasets.train, requested_scaling, name) for name in kernels}
    params = search.get_params()
    value_lists = {
        name: params[list_name]
        for name, list_name in (("C", "Cs"), ("epsilon", "epsilons"))
        if name in estimator.get_params()
    }
    setups = []
    for choice in dict.fromkeys(choices.values()):
        describe_scaling(datasets.train, choice)
        units = select_target_units(datasets, requested_scaling, choice.scaling, uses_defaults)
        option_values = {}
        for name, values in value_lists.items():
            scaled_values = [units.default_factor * value for value in values]
            option_values[name] = {units.solver_factor * value: value for value in scaled_values}
        setup_kernels = None
        if len(kernels) > 1:
            setup_kernels = [name for name in kernels if choices[name] == choice]
        setups.append(_KernelSetup(choice.scaling, units, setup_kernels, option_values))
    return setups


def _find_setup(setups: list[_KernelSetup], kernel: Any) -> _KernelSetup:
    return next(setup for setup in setups if setup.kernels is None or kernel in setup.kernels)


def _create_grid(
    setup: _KernelSetup, estimator: Estimator, datasets: LoadedDatasets, options: ModelOptions
) -> ParameterGrid:
    """Return the element of the search's `params` for the kernels of `setup`."""
    grid: ParameterGrid = {name: list(values) for name, values in setup.option_values.items()}
    grid[PREPROCESSOR] = [create_fold_preprocessor(datasets, setup.scaling)]
    grid["tol"] = [setup.units.scale_parameters(estimator, options).get("tol", estimator.tol)]
    if setup.kernels is not None:
        grid["kernel"] = setup.kernels
    return grid


def _fit_search(
    search: _Search,
    estimator: Estimator,
    datasets: LoadedDatasets,
    grids: list[ParameterGrid],
    folds: list[Split],
) -> None:
    """Fit `search` on `grids`, with the other parameters of `estimator`, and with no refit."""

    def score_fold(model: Any, X_test: Any, y_true: np.ndarray, sample_weight: Any = None) -> float:
        # `--weights` applies only to the fit, so `sample_weight` is ignored.
        predictions = predict_fold(model, X_test, datasets.task)
        return compute_fold_score(datasets.metric, predictions, y_true)

    params = clone_for_folds(estimator, datasets.metric).get_params()
    fixed_params = {name: value for name, value in params.items() if name not in _FLAGS}
    search.set_params(**fixed_params, params=grids, cv=folds, scoring=score_fold, refit=False)
    # The caller repeats this warning in the options' units.
    with warnings.catch_warnings(action="ignore", category=GridEdgeWarning):
        search.fit(datasets.train.X, datasets.y_train, datasets.train.weights)


def _convert_results(
    results: dict[str, Any], setups: list[_KernelSetup], metric: str
) -> dict[str, Any]:
    """Return the `cv_results_` `results` in the options' units, without unscored folds."""
    converted_params = []
    for params in results["params"]:
        option_values = _find_setup(setups, params.get("kernel")).option_values
        converted_params.append(
            {
                name: option_values[name][value] if name in option_values else value
                for name, value in params.items()
                if name not in (PREPROCESSOR, "tol")
            }
        )
    scores = select_scored_folds(results, metric)
    if np.isnan(scores).any(axis=1).all():
        raise ValueError(
            f"No candidate has a {metric} in every fold. Give fewer --folds, or another --scoring."
        )
    return build_cv_results(converted_params, {"score": scores}, {})


def _format_value(value: float | str) -> str:
    return value if isinstance(value, str) else f"{value:.4g}"


def _format_best_params(params: dict[str, Any], as_json: bool) -> dict[str, Any] | str:
    if as_json:  # which has no infinity
        return {name: "inf" if value == math.inf else value for name, value in params.items()}
    return ", ".join(f"{name}={_format_value(value)}" for name, value in params.items())


def _format_train_command(
    data_options: DataOptions,
    model_options: ModelOptions,
    file_options: FileOptions,
    params: dict[str, Any],
    fold_count: int,
) -> str:
    """Return the command whose `cv_score` is the search's score for `params`."""
    arguments = ["gpusmo", "train", *format_options(data_options), *format_options(model_options)]
    for name, flag in _FLAGS.items():
        if name in params:
            arguments += [flag, str(params[name])]
    return shlex.join([*arguments, "--folds", str(fold_count), *format_options(file_options)])


def _print_scores(results: dict[str, Any], best_index: int, metric: str) -> None:
    """Print a row for each candidate in `results`, sorted by kernel."""
    candidates = results["params"]
    names = sorted({name for params in candidates for name in params})
    rows = []
    for index in sorted(range(len(candidates)), key=lambda k: candidates[k].get("kernel", "")):
        values = [_format_value(candidates[index].get(name, "-")) for name in names]
        score = f"{results['mean_test_score'][index]:.4f} +- {results['std_test_score'][index]:.4f}"
        rows.append([*values, score, "best" if index == best_index else ""])
    columns = [Column(name, justify="right", min_width=_MIN_COLUMN_WIDTH) for name in names]
    print(*format_table([*columns, Column(metric), Column()], rows), "", sep="\n")
