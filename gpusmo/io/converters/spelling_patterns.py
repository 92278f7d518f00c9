"""Regular expressions for all spellings of a text or a number.

They use only the syntax that Python and RE2, the dialect of ONNX, share, and capture no group.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from decimal import Decimal
from functools import cache
from itertools import groupby, permutations

from gpusmo.io.readers.categories import fold_case

_CODE_POINT_COUNT = 0x30000  # no higher code point has a case or a decomposition
_MAX_EXPANSION_LENGTH = 18  # of one code point under Unicode normalization
_MAX_REORDERED_MARK_COUNT = 4  # of combining marks on one letter
_MAX_PADDING_ZERO_COUNT = 6  # between a mantissa's digits and its decimal mark, as in 1000e-3
_MAX_EXPONENT_DIGIT_COUNT = 3
_SPACES = "".join(filter(str.isspace, map(chr, range(0x3001))))
_SEPARATORS = "".join(space for space in _SPACES if unicodedata.category(space).startswith("Z"))
_GROUP_SPACE = f"[{_SEPARATORS}'\u2019]"
PADDING_PATTERN = f"[{_SPACES}\ufeff]*"

type _Spans = dict[tuple[int, int], list[str]]  # the patterns for text[start:stop]


def join_alternatives(patterns: Iterable[str]) -> str:
    return f"(?:{'|'.join(patterns)})"


def build_text_pattern(text: str, ignores_case: bool, is_last_optional: bool = False) -> str:
    """Return a pattern for the texts that equal the nonempty `text` in Unicode NFC.

    With `ignores_case`, they equal it under `fold_case` instead. With `is_last_optional`, the
    last character of `text` may be absent.
    """
    text = _decompose_text(text, ignores_case)
    spans = _find_spans(text, ignores_case)
    # Combining marks of different classes may come in any order, and compose with their letter.
    for start, stop in _find_mark_sequences(text):
        for marks in sorted(set(permutations(text[start + 1 : stop]))):
            variant = text[start] + "".join(marks)
            if variant != text[start:stop] == unicodedata.normalize("NFD", variant):
                variant_spans = _find_spans(variant, ignores_case)
                spans[start, stop].append(_join_spans(variant_spans, 0, len(variant)))
    if is_last_optional:
        spans[len(text) - 1, len(text)].append("")
    return _join_spans(spans, 0, len(text))


def _decompose_text(text: str, ignores_case: bool) -> str:
    return unicodedata.normalize("NFD", fold_case(text) if ignores_case else text)


@cache
def _group_code_points(ignores_case: bool) -> dict[str, str]:
    """Return, for each decomposed text, the other code points that decompose to it."""
    code_points_by_text = defaultdict[str, str](str)
    for code_point in map(chr, range(_CODE_POINT_COUNT)):
        if (text := _decompose_text(code_point, ignores_case)) != code_point:
            code_points_by_text[text] += code_point
    return dict(code_points_by_text)


def _find_spans(text: str, ignores_case: bool) -> _Spans:
    """Return a character class for each slice of `text` that one code point can spell."""
    code_points_by_text = _group_code_points(ignores_case)
    spans: _Spans = defaultdict(list)
    for start in range(len(text)):
        for stop in range(start + 1, min(start + _MAX_EXPANSION_LENGTH, len(text)) + 1):
            code_points = text[start] if stop == start + 1 else ""
            code_points += code_points_by_text.get(text[start:stop], "")
            if code_points:
                spans[start, stop].append(f"[{re.escape(code_points)}]\ufeff*")
    return spans


def _find_mark_sequences(text: str) -> list[tuple[int, int]]:
    """Return the start and stop of each letter of `text` that has several combining marks."""
    sequences = []
    start = 0
    for is_mark, characters in groupby(text, key=lambda c: unicodedata.combining(c) > 0):
        length = len(list(characters))
        if is_mark and start and 1 < length <= _MAX_REORDERED_MARK_COUNT:
            sequences.append((start - 1, start + length))
        start += length
    return sequences


def _join_spans(spans: _Spans, start: int, stop: int) -> str:
    """Return a pattern for every sequence of `spans` that covers the range from `start` to `stop`.

    Spans can overlap, as "ss" does twice in "sss". Bisection keeps the pattern's size polynomial.
    """
    if stop == start:
        return ""
    if stop == start + 1:
        patterns = spans[start, stop]
        return patterns[0] if len(patterns) == 1 else join_alternatives(patterns)
    spans = {span: value for span, value in spans.items() if start <= span[0] < span[1] <= stop}
    interior_indices = {index for first, last in spans for index in range(first + 1, last)}
    split_indices = set(range(start + 1, stop)) - interior_indices or {(start + stop) // 2}
    middle = min(sorted(split_indices), key=lambda index: abs(2 * index - start - stop))
    alternatives = [_join_spans(spans, start, middle) + _join_spans(spans, middle, stop)]
    for (first, last), patterns in spans.items():
        if first < middle < last:
            prefix, suffix = _join_spans(spans, start, first), _join_spans(spans, last, stop)
            alternatives.append(prefix + join_alternatives(patterns) + suffix)
    return alternatives[0] if len(alternatives) == 1 else join_alternatives(alternatives)


def build_number_pattern(value: Decimal) -> str:
    """Return a pattern for the texts that `parse_exact_numbers` may read as `value`.

    It omits exponent forms with over `_MAX_PADDING_ZERO_COUNT` padding zeros, which are too many.
    """
    if not value:
        sign = build_sign_pattern(0)
        return rf"{sign}(?:0+\.?|0*[.,]0+)(?:[eE]{sign}[0-9]{{1,{_MAX_EXPONENT_DIGIT_COUNT}}})?"
    digits = "".join(map(str, value.as_tuple().digits)).rstrip("0")
    mark_index = value.adjusted() + 1
    forms = [_build_ungrouped_pattern(digits, mark_index)]
    forms += _list_grouped_patterns(*_split_digits(digits, mark_index))
    mantissa_indices = range(-_MAX_PADDING_ZERO_COUNT, len(digits) + _MAX_PADDING_ZERO_COUNT + 1)
    for index in sorted({mark_index, *mantissa_indices}):
        exponent = mark_index - index
        zero_count = _MAX_EXPONENT_DIGIT_COUNT - len(str(abs(exponent)))
        if zero_count >= 0:
            suffix = f"[eE]{build_sign_pattern(exponent)}0{{0,{zero_count}}}{abs(exponent)}"
            forms.append(_build_ungrouped_pattern(digits, index) + suffix)
    return build_sign_pattern(value) + join_alternatives(forms)


def build_sign_pattern(value: Decimal | int) -> str:
    if value == 0:
        return "[-+\N{MINUS SIGN}]?"
    return "[-\N{MINUS SIGN}]" if value < 0 else r"\+?"


def _split_digits(digits: str, mark_index: int) -> tuple[str, str]:
    """Return the integer and the fraction of `digits`, with the decimal mark at `mark_index`."""
    if mark_index <= 0:
        return "", "0" * -mark_index + digits
    return digits[:mark_index].ljust(mark_index, "0"), digits[mark_index:]


def _build_fraction_pattern(fraction: str) -> str:
    return f"[.,]{fraction}0*" if fraction else r"(?:\.|[.,]0+)?"


def _build_ungrouped_pattern(digits: str, mark_index: int) -> str:
    integer, fraction = _split_digits(digits, mark_index)
    return f"0*{integer}{_build_fraction_pattern(fraction)}"


def _list_grouped_patterns(integer: str, fraction: str) -> list[str]:
    """Return the patterns with thousands separators, as in 1,234.5 and 1.234,5 and 1 234,5."""
    groups = _split_groups(integer, 3)
    if len(groups) < 2:
        return []
    indian_groups = [*_split_groups(integer[:-3], 2), integer[-3:]]
    after_commas = rf"\.{fraction}0*" if fraction else r"(?:\.0*)?"
    # A single point without a comma is a decimal mark.
    is_comma_optional = not fraction and len(groups) > 2
    after_points = f"(?:,{fraction or 0}0*)" + ("?" if is_comma_optional else "")
    return [
        ",".join(groups) + after_commas,
        ",".join(indian_groups) + after_commas,
        r"\.".join(groups) + after_points,
        _GROUP_SPACE.join(groups) + _build_fraction_pattern(fraction),
    ]


def _split_groups(digits: str, group_length: int) -> list[str]:
    stops = reversed(range(len(digits), 0, -group_length))
    return [digits[max(0, stop - group_length) : stop] for stop in stops]
