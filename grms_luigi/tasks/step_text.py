"""Formats a step's entries as the text lines that a per-record job would write."""

import polars as pl

_LIST_SUFFIX = ",..."


def format_entries(entries: pl.DataFrame, line_format: str, key: str | None = None) -> bytes:
    """Return the lines of `entries`, or of those with `key`. See `Step.line_format`."""
    if key is not None:
        entries = entries.filter(pl.col("key") == key)
    if "value" in entries.columns:
        entries = entries.with_columns(value=_format_numbers(entries["value"]))
    if line_format.endswith(_LIST_SUFFIX):
        entry_format = line_format.removesuffix(_LIST_SUFFIX).partition("\t")[2]
        entries_by_key = entries.sort("key", "id").group_by("key", maintain_order=True)
        lines = entries_by_key.agg(entries=_build_format_expression(entry_format).str.join(","))
    else:
        lines = entries.select(_build_format_expression(line_format))
    return lines.write_csv(separator="\t", include_header=False, quote_style="never").encode()


def _build_format_expression(template: str) -> pl.Expr:
    column_names = [name for name in ("key", "id", "value") if f"{{{name}}}" in template]
    return pl.format(template.format(key="{}", id="{}", value="{}"), *column_names)


def _format_numbers(values: pl.Series) -> pl.Series:
    """Format an integer value without a decimal point, and any other with the digits of its float32."""
    if values.dtype.is_integer():
        return values.cast(pl.String)
    integers = values.cast(pl.Int64, strict=False)
    is_integer = (values == integers).fill_null(False)
    return integers.cast(pl.String).zip_with(is_integer, values.cast(pl.Float32).cast(pl.String))
