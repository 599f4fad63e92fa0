"""Telling text that names categories from numbers or dates that a reader left as text."""

import re
from collections.abc import Mapping

_DIGITS = r"(?!0\d)(\d+([.,' ]\d{2,3})*([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?"  # 007 is a code.
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAYS = (
    r"\d{4}([-/.]\d\d?){2}",
    r"(\d\d?[-/.]){2}\d{4}",
    r"(\d\d?/){2}\d\d",
    rf"(\d\d?[- ]{_MONTH}|{_MONTH} \d\d?),?[- ]\d\d(\d\d)?",
)
_DATE = re.compile(rf"({'|'.join(_DAYS)})([ T]\d\d?:.*)?", re.IGNORECASE)
_NUMBER = re.compile(rf"[-+−$€£]{{0,2}}{_DIGITS}\s*[%€]?")
_SPREADSHEET_ERROR = r"#(div/0|name|num|ref|value)"
_PLACEHOLDER = re.compile(
    rf"\W*(n\W?[ad]|nan|nat|null|none|missing|unknown|{_SPREADSHEET_ERROR})?\W*", re.IGNORECASE
)
_BIN = re.compile(r"\d+\s*(\+|[-–]\s*\d+)")
_FEWEST_BESIDE_WORDS = 5
_STRAY_SHARE = 0.1  # of the rows
_KINDS = (
    (_DATE, "dates", "Convert it to numbers, such as days since a start date"),
    (_NUMBER, "measurements", "Convert it to numbers (see na_values= and decimal= of read_csv)"),
)


def misread(title: str, rows: Mapping[str, int]) -> str:
    """Why these levels, with so many `rows` each, are not categories, if they are not.

    Digits alone are codes, such as postcodes. Words beside numbers are stray if they are few of
    the rows, or few of the levels.
    """
    text = sorted(rows)
    if all(map(str.isdigit, text)) or any(map(_BIN.fullmatch, text)):
        return ""
    for pattern, kind, cure in _KINDS:
        values = list(filter(pattern.fullmatch, text))
        others = [level for level in text if not pattern.fullmatch(level)]
        words = [level for level in others if not _PLACEHOLDER.fullmatch(level)]
        in_few_rows = sum(rows[word] for word in words) <= _STRAY_SHARE * sum(rows.values())
        in_few_levels = len(values) >= max(_FEWEST_BESIDE_WORDS, 4 * len(words))
        if len(values) >= 2 and (in_few_rows or in_few_levels):
            example = next((value for value in values if not value.isdigit()), values[0])
            stray = f", beside {others[0]!r}" if others else ""
            return (
                f"{title} looks like {kind}, but holds them as text, such as {example!r}{stray}. "
                f"{cure}, or give a frame's column a categorical dtype if categories are meant."
            )
    return ""
