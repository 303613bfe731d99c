"""Parse prices and brands. They are optional features, so an unreadable cell is null and never an error."""

import re

import polars as pl

from grms_luigi.errors import InputError
from grms_luigi.ingestion.cells import (
    AMBIGUOUS_NULL_MARKERS,
    NESTED_CELL,
    cast_to_text,
    set_null_where,
    strip_cells,
)
from grms_luigi.ingestion.schema.roles import TOTAL_NAME_PATTERN
from grms_luigi.ingestion.schema.table_schema import TableSchema

# One number between a currency's symbols or words, as in `Rs. 1,299`, `$.99` and `12,- €`.
_AMOUNT_PATTERN = r"^\D*?((?:\B\.)?\d(?:[\d.,\s'’]*\d)?)\D*$"


def cast_to_text_or_null(cells: pl.Series) -> pl.Series:
    try:
        return cast_to_text(cells)
    except InputError:
        return pl.Series(dtype=pl.String).clear(len(cells))


def _parse_amounts(cells: pl.Series, *, prefers_decimal_comma: bool) -> pl.Series:
    """Return signed amounts. `1,299` is thousands, and with `prefers_decimal_comma` so is `1.299`."""
    if cells.dtype.is_numeric():
        return cells.cast(pl.Float64)
    cells = cast_to_text_or_null(cells)
    distinct = cells.unique().drop_nulls()
    amount = pl.first().str.extract(_AMOUNT_PATTERN).str.replace_all(r"[\s'’]", "")
    min_dot_count = 1 if prefers_decimal_comma else 2
    is_integer = amount.str.contains(rf"^[1-9]([\d,]*,\d{{3}}|\d{{0,2}}(\.\d{{3}}){{{min_dot_count},}})$")
    marked = pl.when(is_integer).then(amount).otherwise(amount.str.replace(r"[.,](\d+)$", "_$1"))
    number = marked.str.replace_all("[.,]", "").str.replace("_", ".").cast(pl.Float64, strict=False)
    signed = pl.when(pl.first().str.contains(r"^\D*[(−-]")).then(-number).otherwise(number)
    amounts = distinct.to_frame().select(signed).to_series()
    return cells.replace_strict(distinct, amounts, default=None, return_dtype=pl.Float64).cast(pl.Float64)


def _keep_positive(prices: pl.Series) -> pl.Series:
    return set_null_where(prices, ~(prices.is_finite() & (prices > 0)))


def parse_prices(cells: pl.Series, *, prefers_decimal_comma: bool = False) -> pl.Series:
    return _keep_positive(_parse_amounts(cells, prefers_decimal_comma=prefers_decimal_comma))


def parse_unit_prices(cells: pl.Series, counts: pl.Series, schema: TableSchema) -> pl.Series:
    """Return the price of one unit on each line of the log. A return's amount may have either sign."""
    prices = _parse_amounts(cells, prefers_decimal_comma=schema.prefers_decimal_comma)
    if re.search(TOTAL_NAME_PATTERN, schema.get_column_name("price"), re.I):
        prices /= counts.abs()
    return _keep_positive(prices.abs().zip_with((counts < 0).fill_null(False), prices))


def parse_brands(cells: pl.Series) -> pl.Series:
    brands = strip_cells(cast_to_text_or_null(cells))
    return set_null_where(brands, brands.is_in([NESTED_CELL, *AMBIGUOUS_NULL_MARKERS, "0"]))
