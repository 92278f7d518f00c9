"""Matching the different spellings of a category or a label."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from decimal import Decimal

from gpusmo.io.readers.cell_parsing import is_number
from gpusmo.io.readers.number_formats import parse_exact_numbers

# Among short codes, such as the genotypes AA, Aa and aa, case is significant unless the variants
# are rare enough to be typos.
_MAX_CODE_LENGTH = 2
_MAX_TYPO_FRACTION = 0.05


def fold_case(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def normalize_label(text: str) -> Decimal | str:
    """Return a key that is equal for 1 and 1.0, and for "Yes", "yes" and "yes."."""
    if is_number(text):
        return Decimal(text)  # exact, where a float would merge long codes
    return fold_case(text).removesuffix(".")


def merge_spellings(counts: Counter[str], normalize: Callable[[str], Hashable]) -> dict[str, str]:
    """Map each text of `counts` to the most frequent one with the same key under `normalize`."""
    spelling_by_key = {normalize(text): text for text, _ in reversed(counts.most_common())}
    merged = {text: spelling_by_key[normalize(text)] for text in counts}
    changed_count = sum(
        counts[text] for text in counts if merged[text] != text and not is_number(text)
    )
    are_codes = max(map(len, counts), default=0) <= _MAX_CODE_LENGTH
    if are_codes and changed_count > _MAX_TYPO_FRACTION * counts.total():
        return {text: text for text in counts}
    return merged


def match_categories(texts: Iterable[str], categories: Iterable[str]) -> list[int]:
    """Return the index in `categories` of each of `texts`, or -1.

    A text that is no category matches the only one that equals it apart from case; failing that,
    apart from a final period; failing that, as a number.
    """
    texts = list(texts)
    categories = list(categories)
    indices = {category: index for index, category in enumerate(categories)}
    for compute_keys in _compute_case_keys, _compute_keys_without_period, parse_exact_numbers:
        unmatched = list({text for text in texts if text not in indices})
        if not unmatched:
            break
        indices_by_key = defaultdict(set)
        for index, keys in enumerate(compute_keys(categories)):
            for key in keys:
                indices_by_key[key].add(index)
        for text, keys in zip(unmatched, compute_keys(unmatched), strict=True):
            candidates = set().union(*(indices_by_key[key] for key in keys))
            if len(candidates) == 1:
                indices[text] = candidates.pop()
    return [indices.get(text, -1) for text in texts]


def _compute_case_keys(texts: list[str]) -> list[set]:
    return [{fold_case(text)} for text in texts]


def _compute_keys_without_period(texts: list[str]) -> list[set]:
    return [{fold_case(text).removesuffix(".")} for text in texts]
