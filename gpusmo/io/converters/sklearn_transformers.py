"""gpusmo's transformers as scikit-learn's, which unpickle and run without gpusmo."""

import re
from copy import deepcopy
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
from sklearn.base import TransformerMixin
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.utils.validation import check_is_fitted

from gpusmo.io.converters.category_rules import NO_CATEGORY, CategoryRule, list_category_rules
from gpusmo.io.converters.spelling_patterns import PADDING_PATTERN
from gpusmo.io.encoding import TableEncoder, encode_categories
from gpusmo.io.model_file.scaler_fields import get_output_container
from gpusmo.io.readers.column import list_numeric_codes
from gpusmo.io.scaling import FeatureScaler

_NULL_TEXTS = np.array(["nan", "None", "<NA>"])  # what `str` gives for a null


def copy_feature_attributes(source: Any, target: Any) -> None:
    for name in {"n_features_in_", "feature_names_in_"} & vars(source).keys():
        setattr(target, name, deepcopy(getattr(source, name)))


def convert_scaler(scaler: FeatureScaler) -> StandardScaler:
    check_is_fitted(scaler)
    result = StandardScaler(with_mean=scaler.method != "unit")  # "unit" keeps sparse rows sparse
    copy_feature_attributes(scaler, result)
    result.mean_ = np.full(scaler.n_features_in_, scaler.center_)
    result.scale_ = np.full(scaler.n_features_in_, scaler.spread_)
    with np.errstate(over="ignore"):
        result.var_ = result.scale_**2
    result.n_samples_seen_ = 0
    return result.set_output(transform=get_output_container(scaler))


def convert_encoder(encoder: TableEncoder) -> SimpleImputer | ColumnTransformer:
    """Return a `SimpleImputer` if NaN is all that `encoder` replaces, or a `ColumnTransformer`."""
    check_is_fitted(encoder)
    codes = list_numeric_codes(tuple(encoder.missing_values or ()))
    if encoder.categorical or codes:
        result = _build_column_transformer(encoder, codes)
    else:
        result = SimpleImputer(strategy="median").fit([encoder.medians_])
    copy_feature_attributes(encoder, result)
    # ColumnTransformer's own method would also change the output of its steps.
    return TransformerMixin.set_output(result, transform=get_output_container(encoder))


def _build_column_transformer(encoder: TableEncoder, codes: list[float]) -> ColumnTransformer:
    numeric = [index for index in range(encoder.n_features_in_) if index not in encoder.categorical]
    transformers = [("numbers", _build_imputers(codes), numeric)] if numeric else []
    for index, categories in zip(encoder.categorical, encoder.categories_, strict=True):
        if categories:
            pipeline = _build_one_hot_pipeline(categories, encoder.missing_values)
            transformers.append((f"categories{index}", pipeline, [index]))
    training_row = np.full((1, encoder.n_features_in_), "", object)
    training_row[0, numeric] = encoder.medians_
    result = ColumnTransformer(transformers, verbose_feature_names_out=False).fit(training_row)
    if numeric:
        imputers = result.named_transformers_["numbers"]
        for imputer in imputers:  # `fit` would miss a median that equals a code
            imputer.statistics_ = np.array(encoder.medians_)
        if hasattr(encoder, "feature_names_in_"):
            imputers[0].feature_names_in_ = encoder.feature_names_in_[numeric]
    return result


def _build_imputers(codes: list[float]) -> Pipeline:
    """Return an imputer for NaN, and one for each of `codes` as float64 and as float32."""
    with np.errstate(over="ignore"):
        all_codes = sorted({*codes, *np.array(codes, np.float32).tolist()})
    imputers = [
        SimpleImputer(missing_values=code, strategy="median", keep_empty_features=True)
        for code in [np.nan, *all_codes]
    ]
    return make_pipeline(*imputers).set_output(transform="default")


def _build_one_hot_pipeline(
    categories: list[str], missing_values: tuple[str, ...] | None
) -> Pipeline:
    """Return the steps from one column to its indicators.

    `OneHotEncoder` compares exactly, so earlier steps replace each cell with its category. Their
    functions are NumPy's and the standard library's, since a pickle refers to them by name.
    """
    rules = list_category_rules(categories, missing_values)
    # Group 0 is the cell, group 1 its quote, and the last group an unseen value.
    category_indices = [NO_CATEGORY] * 2 + [rule.category_index for rule in rules] + [NO_CATEGORY]
    category_by_group = np.array([*categories, ""], object)[category_indices]
    functions: dict[str, Any] = {
        "to_text": partial(np.asarray, dtype=str),
        "match": np.vectorize(_compile_rules(rules).fullmatch),
        "get_group": np.vectorize(attrgetter("lastindex")),
        "get_category": partial(np.take, category_by_group),
    }
    steps = [(name, _wrap_function(function)) for name, function in functions.items()]
    if (encode_categories(_NULL_TEXTS, categories, missing_values) >= 0).any():
        fill_nulls = partial(SimpleImputer, strategy="constant", fill_value="")
        steps[:0] = [
            ("to_object", _wrap_function(partial(np.asarray, dtype=object))),
            ("fill_nan", fill_nulls(missing_values=np.nan)),
            ("fill_none", fill_nulls(missing_values=None)),
        ]
    one_hot = OneHotEncoder(categories=[categories], handle_unknown="ignore", sparse_output=False)
    return Pipeline([*steps, ("one_hot", one_hot)]).set_output(transform="default")


def _wrap_function(function: Any) -> FunctionTransformer:
    return FunctionTransformer(function, feature_names_out="one-to-one")


def _compile_rules(rules: list[CategoryRule]) -> re.Pattern[str]:
    """Return a pattern that matches every cell, with a group for each of `rules`."""
    closing_quote = rf"\1{PADDING_PATTERN}\Z"
    opening_quote = rf"""(?:(["'])(?=.*{closing_quote}))?+"""
    groups = [f"({'(?(1)|(?!))' * rule.needs_quotes}{rule.pattern})" for rule in rules]
    body = "|".join([*groups, "(.*)"])
    return re.compile(rf"(?s){PADDING_PATTERN}+{opening_quote}(?:{body})(?(1)\1){PADDING_PATTERN}")
