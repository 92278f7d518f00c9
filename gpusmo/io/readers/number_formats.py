"""Numbers as people write them: with a decimal comma, thousands separators, or a unit."""

from decimal import Decimal
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

OTHER_MARK = {".": ",", ",": "."}
_UNIT = r"%|[A-Z]{0,2}\p{Sc}"  # a percent or currency sign, as in R$
_GROUP_SPACE = r"[\pZ'\x{2019}]"
_INDIAN_GROUPS = r"[1-9]\d?(,\d\d)+,\d{3}"  # 12,34,567


class NumberFormat(NamedTuple):
    """The separators and the unit that occur in a column. A field is "" if none occurs.

    Model files and pickles store the fields by position, so their order is fixed.
    """

    decimal: str = ""
    thousands: str = ""
    unit: str = ""

    def get_decimal_mark(self, separator: str) -> str | None:
        """Return the decimal mark that follows from the role of `separator`, if it has one."""
        if separator == self.thousands:
            return OTHER_MARK[separator]
        return separator if separator == self.decimal else None


def are_units_compatible(unit: str, other_unit: str) -> bool:
    """Return whether the units agree, where a currency sign may be omitted.

    A percent sign may not, since 5% could then be 5 or 0.05.
    """
    units = unit, other_unit
    return unit == other_unit or ("" in units and "%" not in units)


def split_units(texts: pa.Array) -> tuple[pa.Array, pa.Array]:
    """Return `texts` without a leading or trailing unit, and the units, with "" for none.

    A typographic minus sign, and the parentheses of a negative amount, become "-".
    """
    texts = pc.replace_substring(texts, "\N{MINUS SIGN}", "-")
    if not pc.any(pc.match_substring_regex(texts, r"[(%\p{Sc}]")).as_py():
        return texts, pa.repeat("", len(texts))
    units = pc.struct_field(pc.extract_regex(texts, f"(?P<unit>{_UNIT})"), "unit").fill_null("")
    affix = rf"^([(+-]?)(?:{_UNIT})\pZ*|\pZ*(?:{_UNIT})(\)?)$"
    texts = pc.replace_substring_regex(texts, affix, r"\1\2")
    return pc.replace_substring_regex(texts, r"^\((.*)\)$", r"-\1"), units


def normalize_numbers(texts: pa.Array, decimal: str) -> pa.Array:
    """Return `texts` as `float` reads them, with null for one that is no number under `decimal`."""
    thousands = OTHER_MARK[decimal]
    grouped = rf"[1-9]\d{{0,2}}((\{thousands}\d{{3}})+|({_GROUP_SPACE}\d{{3}})+)"
    if decimal == ".":
        grouped += f"|{_INDIAN_GROUPS}"
    fraction = r"\.\d*" if decimal == "." else r",\d+"
    ungrouped = rf"(\d+({fraction})?|\{decimal}\d+)([eE][+-]?\d+)?"
    is_number = pc.match_substring_regex(texts, rf"^[+-]?({ungrouped}|({grouped})({fraction})?)$")
    numbers = pc.if_else(is_number, texts, None)
    numbers = pc.replace_substring_regex(numbers, rf"\{thousands}|{_GROUP_SPACE}", "")
    return pc.replace_substring(numbers, decimal, ".")


def parse_exact_numbers(texts: list[str]) -> list[set[Decimal]]:
    """Return the values that each text may denote. A point is decimal wherever it can be."""
    array = pa.array(texts, pa.string())
    array = pc.replace_substring(array, "\N{MINUS SIGN}", "-")
    array = pc.if_else(pc.match_substring_regex(array, r"[eE][+-]?\d{4}"), None, array)
    normalized_by_mark = [normalize_numbers(array, mark).to_pylist() for mark in ".,"]
    return [
        {Decimal(number) for number in (point, comma if "," in text else point or comma) if number}
        for text, point, comma in zip(texts, *normalized_by_mark, strict=True)
    ]
