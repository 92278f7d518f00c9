"""gpusmo train"""

from typing import Annotated

from typer import Option

from gpusmo import OneVsRestSVC
from gpusmo.cli.auto_scaling import describe_scaling, select_scaling
from gpusmo.cli.console import print_note
from gpusmo.cli.cross_validation import cross_validate_estimator
from gpusmo.cli.datasets import LoadedDatasets, load_datasets
from gpusmo.cli.fit_summary import print_fit_summary
from gpusmo.cli.fitting import TimedFit, fit_estimator, save_model, use_scheduler
from gpusmo.cli.options import DataOptions, FileOptions, ModelOptions, OutputOptions, parse_gamma
from gpusmo.cli.output_paths import check_training_outputs
from gpusmo.cli.parameters import create_estimator, select_target_units, set_class_weights
from gpusmo.cli.preprocessing import encode_features, get_numeric_features
from gpusmo.cli.signatures import expand_option_groups
from gpusmo.devices import background_compiler
from gpusmo.io.readers.multi_label import MULTI_LABEL


@expand_option_groups
def train_model(
    data_options: DataOptions,
    *,
    cost: Annotated[
        float | None, Option("-C", help="The cost of an error; inf allows none.  [default: 1]")
    ] = None,
    gamma: Annotated[str | None, Option(help="A number, scale or auto.  [default: scale]")] = None,
    sigma: Annotated[float | None, Option(help="Sets gamma = 1 / (2 sigma^2).")] = None,
    epsilon: Annotated[
        float | None, Option(help="The largest error that svr ignores.  [default: 0.1]")
    ] = None,
    fold_count: Annotated[
        int | None,
        Option("--folds", min=2, metavar="N", help="Cross-validate, and then fit all rows."),
    ] = None,
    model_options: ModelOptions,
    file_options: FileOptions,
    output_options: OutputOptions,
) -> None:
    """Train a model, score it, and save it."""
    estimator = create_estimator(
        model_options, C=cost, gamma=parse_gamma(gamma, sigma), epsilon=epsilon
    )
    check_training_outputs(data_options, output_options)
    with (
        use_scheduler(model_options.scheduler),
        background_compiler.allow_process(model_options.threads),
    ):
        datasets = load_datasets(data_options, file_options, model_options)
        set_class_weights(estimator, model_options, datasets.codec)
        choice = select_scaling(datasets.train, data_options.scale, model_options.kernel)
        describe_scaling(datasets.train, choice)
        scaling = choice.scaling
        uses_defaults = cost is None and epsilon is None
        units = select_target_units(datasets, data_options.scale, scaling, uses_defaults)
        estimator.set_params(**units.scale_parameters(estimator, model_options))
        if datasets.task == MULTI_LABEL:
            if output_options.plot:
                raise ValueError("--plot needs one label for each row. Drop it.")
            estimator = OneVsRestSVC(**estimator.get_params())
        cv_result = None
        if fold_count:
            folds = datasets.generate_folds(fold_count, model_options.seed)
            cv_result = cross_validate_estimator(estimator, datasets, scaling, folds)
        fit = fit_estimator(estimator, datasets, scaling, with_history=bool(output_options.plot))
    save_model(fit.record, output_options.output)  # first, so that no later error loses the model
    print_fit_summary(fit, datasets, cv_result, output_options.as_json)
    if output_options.plot is not None:
        _save_plot(output_options.plot, fit, datasets)


def _save_plot(path: str, fit: TimedFit, datasets: LoadedDatasets) -> None:
    """Plot `fit` on the test data if there is any, and otherwise on the training data."""
    from gpusmo.plot import save_report

    if datasets.test is None:
        dataset, y, dataset_name = datasets.train, datasets.y_train, "training"
    else:
        dataset, y, dataset_name = datasets.test, datasets.y_test, "test"
    if datasets.task == "one-class":
        y = None
    schema = fit.record.schema
    X = encode_features(dataset.X, schema.encoder)
    numeric_features = get_numeric_features(datasets.train)
    feature_names = None
    if schema.feature_names and X.shape[1] == len(numeric_features):
        feature_names = list(map(str, numeric_features))
    model = fit.record.to_model(with_encoder=False)
    save_report(path, model, X, y, fit.history, feature_names, rows=dataset_name)
    print_note(f"Saved the picture to {path}")
