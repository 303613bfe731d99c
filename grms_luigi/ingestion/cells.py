"""Operations on columns of raw cells that schema inference and every parser share."""

from typing import NamedTuple, cast

import polars as pl

from grms_luigi.errors import InputError

ERROR_COLUMN = "row_error"  # in a raw table, the reason why a row is malformed
NESTED_CELL = "\0nested"  # stands for a list or an object, in a column that is read only for inference
_SPREADSHEET_ERRORS = ["#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!", "#NULL!"]
NULL_MARKERS = ["", "\\N", "NULL", "null", "NaN", "<NA>", *_SPREADSHEET_ERRORS]
# R and pandas write these for a missing value. They are plausible item ids, but not user or order ids.
AMBIGUOUS_NULL_MARKERS = ["NA", "N/A", "nan", "None"]
_QUOTED_AFTER_SPACE_PATTERN = r'^ +"(.*)"\s*$'  # polars does not unquote the second field of `a, "b"`
_TEXT_FORMULA_PATTERN = r'^ *="([^"]*)"\s*$'  # exports write `="007"` so that a spreadsheet keeps the zeros


class ParsedColumn(NamedTuple):
    values: pl.Series  # null where a cell is empty or malformed
    errors: pl.Series | None = None  # a message for each malformed cell; None if there are none


def cast_to_text(cells: pl.Series) -> pl.Series:
    if cells.dtype == pl.String:
        return cells
    if cells.dtype.is_nested() or cells.dtype == pl.Object:
        raise InputError(f"The {cells.name} column holds {cells.dtype}. GRMS needs one row per item bought.")
    try:
        return cells.cast(pl.String)
    except pl.exceptions.PolarsError:
        raise InputError(f"The {cells.name} column holds {cells.dtype} values that are not text.") from None


def format_sample_rows(rows: pl.DataFrame) -> list[list[str]]:
    """Return typed rows as text, with "" for null."""
    return [["" if cell is None else str(cell) for cell in row] for row in rows.rows()]


def set_null_where(cells: pl.Series, mask: pl.Series) -> pl.Series:
    return cells.set(mask.fill_null(False), None)


def get_minimum(numbers: pl.Series) -> float:
    """Return the smallest number, or 0 if there is none."""
    return cast(float, numbers.min() or 0)


def strip_cells(cells: pl.Series) -> pl.Series:
    """Remove surrounding spaces and leftover quotes, and replace null markers with null."""
    unquoted = cast_to_text(cells).str.replace(f"{_QUOTED_AFTER_SPACE_PATTERN}|{_TEXT_FORMULA_PATTERN}", "${1}${2}")
    stripped = unquoted.str.strip_chars()
    return set_null_where(stripped, stripped.is_in(NULL_MARKERS))


def format_cell_error(role: str, cell: pl.Expr, reason: str | pl.Expr) -> pl.Expr:
    """Return an expression for a message such as `the count 'two' is not a number`."""
    excerpt = cell.str.slice(0, 40).str.replace_many({"\t": "\\t", "\n": "\\n", "\r": "\\r", "\0": "\\0"})
    return pl.format(f"the {role} '{{}}' {{}}", excerpt, pl.lit(reason) if isinstance(reason, str) else reason)


def expand_distinct(cells: pl.Series, distinct: pl.Series, values: pl.Series, errors: pl.Series) -> ParsedColumn:
    """Map `values` and `errors`, which have one element for each of `distinct`, onto all the `cells`."""

    def expand_results(results: pl.Series) -> pl.Series:
        return cells.replace_strict(distinct, results, default=None, return_dtype=results.dtype)

    is_unchanged = values.equals(distinct, check_dtypes=True)
    return ParsedColumn(
        cells if is_unchanged else expand_results(values), expand_results(errors) if errors.count() else None
    )
