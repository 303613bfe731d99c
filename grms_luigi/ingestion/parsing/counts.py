"""Parse quantities, with the thousands separators, decimal marks and signs of any locale."""

import polars as pl

from grms_luigi.ingestion.cells import ParsedColumn, cast_to_text, expand_distinct, format_cell_error, strip_cells


def _has_digit_groups(text: pl.Expr, separator: str, repetitions: str, fraction: str = "") -> pl.Expr:
    return text.str.contains(rf"^[-+]?[1-9]\d{{0,2}}({separator}\d{{3}}){{{repetitions}}}{fraction}$")


def parse_counts(cells: pl.Series, *, prefers_decimal_comma: bool = False) -> ParsedColumn:
    """Parse `cells` as floats. `1,200` is ambiguous, and with `prefers_decimal_comma` so is `1.200`."""
    if cells.dtype.is_integer() or cells.dtype == pl.Boolean:
        return ParsedColumn(cells.cast(pl.Float64))
    if cells.dtype.is_numeric() and (numbers := cells.cast(pl.Float64)).is_finite().all():
        return ParsedColumn(numbers)
    cell = pl.col("count")
    text = cell.str.replace_all(r"(\d)[\s'’](\d{3})", "$1$2")
    text = text.str.replace("−", "-").str.replace(r"^\((.*)\)$|^(.*)-$", "-$1$2")
    number = (
        pl.when(_has_digit_groups(text, ",", "2,") | _has_digit_groups(text, ",", "1,", r"\.\d+"))
        .then(text.str.replace_all(",", ""))
        .when(_has_digit_groups(text, r"\.", "2,") | _has_digit_groups(text, r"\.", "1,", r",\d+"))
        .then(text.str.replace_all(".", "", literal=True).str.replace(",", "."))
        .otherwise(text.str.replace(",", "."))
        .cast(pl.Float64, strict=False)
    )
    reason = (
        pl.when(_has_digit_groups(text, "[.,]" if prefers_decimal_comma else ",", "1"))
        .then(pl.lit("could be thousands or a fraction; export counts without thousands separators"))
        .when(~number.is_finite().fill_null(False))
        .then(pl.lit("is not a number"))
    )
    cells = cast_to_text(cells).alias("count")
    distinct = cells.unique().drop_nulls()
    error = format_cell_error("count", cell, reason)
    values, errors = strip_cells(distinct).to_frame().select(pl.when(reason.is_null()).then(number), error=error)
    return expand_distinct(cells, distinct, values, errors)
