"""A `TableEncoder`'s matching of categories as regular expressions, which run without gpusmo."""

import re
from collections import Counter, defaultdict
from decimal import Decimal
from typing import NamedTuple

from gpusmo.io.converters.spelling_patterns import (
    build_number_pattern,
    build_sign_pattern,
    build_text_pattern,
    join_alternatives,
)
from gpusmo.io.readers.categories import fold_case, match_categories
from gpusmo.io.readers.cell_parsing import DEFAULT_MISSING_VALUES
from gpusmo.io.readers.column import list_numeric_codes
from gpusmo.io.readers.number_formats import parse_exact_numbers

NO_CATEGORY = -1
_AMBIGUOUS_NUMBER = re.compile(r"[1-9]\d{0,2},\d{3}")  # the comma may be either separator


class CategoryRule(NamedTuple):
    """A `pattern` for a whole cell, without the white space and the quotes around it."""

    pattern: str
    category_index: int
    needs_quotes: bool = False  # an unquoted cell would lose the category's outer white space


def list_category_rules(
    categories: list[str], missing_values: tuple[str, ...] | None
) -> list[CategoryRule]:
    """Return rules of which the first that matches gives the result of `encode_categories`.

    A cell that matches none of them is unseen.
    """
    codes = DEFAULT_MISSING_VALUES if missing_values is None else ("", *missing_values)
    missing_rule = CategoryRule(f"(?i:{'|'.join(map(re.escape, codes))})", NO_CATEGORY)
    return [
        missing_rule,
        *_list_text_rules(categories),
        *_list_number_rules(categories, list_numeric_codes(codes)),
    ]


def _list_text_rules(categories: list[str]) -> list[CategoryRule]:
    """Return a rule for each category, under the loosest comparison that leaves it unique."""
    keys = list(map(fold_case, categories))
    stems = [key.removesuffix(".") for key in keys]
    key_counts, stem_counts = Counter(keys), Counter(stems)
    rules = []
    for index, (category, key, stem) in enumerate(zip(categories, keys, stems, strict=True)):
        # A cell such as "a." loses its own period, so it does not match the stem of "a..".
        matches_stem = stem_counts[stem] == 1 and not stem.endswith(".")
        if matches_stem and stem == stem.rstrip():
            pattern = build_text_pattern(f"{stem}.", ignores_case=True, is_last_optional=True)
        else:
            pattern = build_text_pattern(category, ignores_case=key_counts[key] == 1)
        rules.append(CategoryRule(pattern, index, category != category.strip()))
        if matches_stem and stem != stem.rstrip():
            stem_pattern = build_text_pattern(stem, ignores_case=True)
            rules.append(CategoryRule(stem_pattern, index, needs_quotes=True))
    return rules


def _list_number_rules(categories: list[str], missing_codes: list[float]) -> list[CategoryRule]:
    """Return a rule for each number that exactly one category denotes."""
    indices_by_value = defaultdict[Decimal, list[int]](list)
    for index, values in enumerate(parse_exact_numbers(categories)):
        for value in sorted(values):
            indices_by_value[value].append(index)
    rules = []
    ambiguous_patterns = []
    for value, indices in indices_by_value.items():
        if len(indices) > 1 or float(value) in missing_codes:
            continue
        rules.append(CategoryRule(build_number_pattern(value), indices[0]))
        # A text such as 1,234 is unseen if its other value belongs to another category.
        for text in _list_ambiguous_spellings(value):
            if match_categories([f"-{text}" if value < 0 else text], categories) == [-1]:
                ambiguous_patterns.append(build_sign_pattern(value) + text)
    if ambiguous_patterns:
        rules.insert(0, CategoryRule(join_alternatives(ambiguous_patterns), NO_CATEGORY))
    return rules


def _list_ambiguous_spellings(value: Decimal) -> list[str]:
    texts = f"{abs(value):,.0f}", f"{abs(value):.3f}".replace(".", ",")
    return list(filter(_AMBIGUOUS_NUMBER.fullmatch, texts))
