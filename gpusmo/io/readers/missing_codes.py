"""Detection of numbers such as -999 that probably stand for a missing value."""

import re

import numpy as np

from gpusmo.io.readers.column_types import MAX_DISCRETE_VALUE_COUNT

MIN_CHECKED_ROW_COUNT = 20  # of a later file, for a check that uses only its own values
_NINES = re.compile(r"-?99+(\.9+)?")
_MAX_CODE_COUNT = 3  # in one column, as in -997, -998 and -999


def find_missing_codes(numbers: np.ndarray, trained_range: tuple[float, ...] = ()) -> list[float]:
    """Return repeated negative values that lie farther from the others than their range.

    The others include `trained_range`. They must differ, since -1 and 1 is an ordinary column.
    """
    candidates: list[float] = []
    codes: list[float] = []
    others = numbers[~np.isnan(numbers)]
    while len(others) and len(candidates) < _MAX_CODE_COUNT:
        lowest = float(others.min())
        if lowest >= 0 or (is_lowest := others == lowest).sum() < 2:
            break
        candidates.append(lowest)
        others = others[~is_lowest]
        reference_values = np.append(others, trained_range)
        if not len(reference_values):
            break
        low, high = float(reference_values.min()), float(reference_values.max())
        # A few values on each side of a wide interval are more often a scale: -3, -2, 2, 3.
        if low - lowest > high - low > 0 and (
            len(candidates) == len(codes) + 1 or len(np.unique(others)) > MAX_DISCRETE_VALUE_COUNT
        ):
            codes = candidates.copy()
    return codes


def describe_missing_codes(codes_by_column: dict[str, list[float]]) -> str:
    """Return the cause and the remedy, for the nonempty lists of `codes_by_column`."""
    titles = [title for title, codes in codes_by_column.items() if codes]
    codes = sorted({code for codes in codes_by_column.values() for code in codes})
    code_list = ",".join(np.format_float_positional(code, trim="-") for code in codes)
    return (
        f"{code_list} repeats far below the other values of {', '.join(titles[:8])}, and is "
        f"probably a missing-value code. Give --missing={code_list}, or --missing none if it is a "
        "real value"
    )


def find_suspected_code(numbers: np.ndarray) -> float | None:
    """Return a value such as 9999 or -999 that lies farther from the others than their range."""
    for extreme in np.fmin.reduce(numbers), np.fmax.reduce(numbers):
        if _NINES.fullmatch(f"{extreme:.12g}"):
            others = numbers[(numbers != extreme) & ~np.isnan(numbers)].astype(float)
            if len(others) and np.abs(others - extreme).min() > np.ptp(others) > 0:
                return float(extreme)
    return None
