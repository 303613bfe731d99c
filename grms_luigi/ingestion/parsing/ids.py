"""Parse ids. They stay text, as written, except for artifacts that exporting tools add."""

from typing import NamedTuple

import polars as pl

from grms_luigi.ingestion.cells import (
    AMBIGUOUS_NULL_MARKERS,
    NULL_MARKERS,
    cast_to_text,
    expand_distinct,
    format_cell_error,
    get_minimum,
    set_null_where,
    strip_cells,
)
from grms_luigi.ingestion.statistics import MAX_LOW_USER_ID, IngestionStatistics

MAX_ID_LENGTH = 255
INTEGER_PATTERN = "^[-+]?[0-9]+([.,]0+)?$"
FLOAT_SUFFIX_PATTERN = r"^([-+]?[0-9]+)[.,]0+$"
LOW_NUMBER_PATTERN = "^0*[0-9]{1,2}([.,]0+)?$"
_SCIENTIFIC_PATTERN = r"^-?[0-9]([.,][0-9]+[eE]\+?|[eE]\+)[0-9]+$"
_EMAIL_PATTERN = r"^[^@\s]+@[^@\s]+$"
_UPPER_CASE_EMAIL_PATTERN = "[A-Z].*@|@.*[A-Z]"
_NULL_PATTERN = f"^({'|'.join(map(pl.escape_regex, NULL_MARKERS + AMBIGUOUS_NULL_MARKERS))})$"
# What exporting tools write where there is no id. `NA` is a plausible item id.
_PLACEHOLDER_PATTERN = (
    r"(?i:^(-1([.,]0+)?|-+|\?|0+(-0+){2,}|false"
    r"|[(<\[]?(not[ _](set|available|provided)|none|null|nan|n/a|unknown|undefined|blank\)|empty\))[)>\]]?)$)"
)
_NEEDS_CLEANING_PATTERN = (
    f"[^ -~]|^[ =]| $|{_NULL_PATTERN}|{_PLACEHOLDER_PATTERN}|{_SCIENTIFIC_PATTERN}|{_UPPER_CASE_EMAIL_PATTERN}"
)
_GUEST_PATTERN = (
    rf"{_PLACEHOLDER_PATTERN}|(?i:^(0+-0+|\(anonymous\)|gast|invité|invitado|anonyme?|游客|散客|匿名"
    r"|(guest|anonymous|walk[ _-]?in|cash)([ _-]?(customer|user|checkout))?|(no|unknown)[ _-]?(customer|user))$)"
)
_SPECIAL_PATTERN = f"{_NEEDS_CLEANING_PATTERN}|{LOW_NUMBER_PATTERN}|{_GUEST_PATTERN}"
_ERRORS_BY_PATTERN = {
    r"[\t\r\n\x00]": "holds a tab, a line break or a NUL",
    _SCIENTIFIC_PATTERN: "is a long number that lost its last digits; export the column as text",
    "\ufffd": "has bytes that are not of the file's encoding; set encoding",
}
_PROBE_ROW_COUNT = 100


class ParsedIds(NamedTuple):
    values: pl.Series  # null where a cell is empty or malformed
    errors: pl.Series | None
    distinct: pl.Series  # empty if all the ids are plain integers
    special: pl.Series  # a subset of `distinct` with every possible guest id, so that later tests scan few values
    integers: pl.Series | None = None  # each row's user id as a number, if all are integers and some are low


def parse_ids(cells: pl.Series, role: str) -> ParsedIds:
    cells = cells.alias(role)
    if cells.dtype.is_decimal():
        cells = cells.cast(pl.String).str.replace(r"\.0*$", "")
    elif cells.dtype.is_float():
        cells = _convert_floats(cells.fill_nan(None))
    text = cast_to_text(cells)
    integers = cells if cells.dtype.is_integer() else _parse_integers(text)
    if integers is not None:
        no_ids = pl.Series(dtype=pl.String)
        minimum = get_minimum(integers)
        if role != "user" and minimum < 0:
            text = set_null_where(text, integers == -1)
        has_low_user = role == "user" and minimum <= MAX_LOW_USER_ID
        return ParsedIds(text, None, no_ids, no_ids, integers if has_low_user else None)
    distinct = text.unique().drop_nulls()
    special = distinct.filter(distinct.str.contains(_SPECIAL_PATTERN))
    if special.str.contains(_NEEDS_CLEANING_PATTERN).any() or (distinct.str.len_bytes() > MAX_ID_LENGTH).any():
        return _clean_ids(text, distinct, role)
    return ParsedIds(text, None, distinct, special)


def _clean_ids(cells: pl.Series, distinct: pl.Series, role: str) -> ParsedIds:
    text = pl.col(role)
    reason = pl.coalesce(
        pl.when(text.str.len_chars() > MAX_ID_LENGTH).then(pl.lit(f"is over the limit of {MAX_ID_LENGTH} characters")),
        *(pl.when(text.str.contains(pattern)).then(pl.lit(error)) for pattern, error in _ERRORS_BY_PATTERN.items()),
    )
    is_valid = reason.is_null()
    if role != "item":
        is_valid &= ~text.is_in(AMBIGUOUS_NULL_MARKERS)
    normalized = text
    if role == "user":
        normalized = pl.when(text.str.contains(_EMAIL_PATTERN)).then(text.str.to_lowercase()).otherwise(text)
    else:  # the setting `guests` can keep a user's placeholder
        is_valid &= ~text.str.contains(_PLACEHOLDER_PATTERN)
    stripped = strip_cells(distinct).str.normalize("NFC").to_frame()
    values, errors = stripped.select(pl.when(is_valid).then(normalized), error=format_cell_error(role, text, reason))
    parsed = expand_distinct(cells, distinct, values, errors)
    valid_ids = values.drop_nulls()
    return ParsedIds(parsed.values, parsed.errors, valid_ids, valid_ids)


def _parse_integers(cells: pl.Series) -> pl.Series | None:
    """Return `cells` as integers, or None if any is not one. A probe of the first rows fails fast on text ids."""
    if len(cells) > _PROBE_ROW_COUNT and _parse_integers(cells.head(_PROBE_ROW_COUNT)) is None:
        return None
    integers = cells.cast(pl.Int64, strict=False)
    return integers if integers.null_count() == cells.null_count() else None


def _convert_floats(cells: pl.Series) -> pl.Series:
    """Convert floats to integers or text. Those too large to be exact get scientific notation, which is rejected."""
    exact_limit = 2.0 ** (53 if cells.dtype == pl.Float64 else 24)
    if (cells.abs() < exact_limit).all() and (cells == cells.floor()).all():
        return cells.cast(pl.Int64)
    number = pl.col(cells.name)
    digits = number.cast(pl.Int128, strict=False).cast(pl.String)
    text = (
        pl.when(number.abs() >= exact_limit)
        .then(pl.format("{}E+{}", digits.str.head(1), digits.str.len_bytes() - 1).fill_null("1E+99"))
        .when(number == number.floor())
        .then(digits)
        .otherwise(number.cast(pl.String))
    )
    return cells.to_frame().select(text.alias(cells.name)).to_series()


def mask_guest_ids(users: ParsedIds, guests: str | None) -> pl.Series:
    """Return the user ids with null for each placeholder, given the setting `guests`.

    Whether user 0 is a placeholder depends on the whole source; see `IngestionStatistics.guest_user_ids`.
    """
    guest_ids = []
    if guests is None:
        guest_ids = users.special.filter(users.special.str.contains(_GUEST_PATTERN)).to_list()
        if users.integers is not None and get_minimum(users.integers) < 0:
            guest_ids.append("-1")
    elif guests.lower() != "none":
        guest_ids = [guest.strip().lower() for guest in guests.split(",")]
        normalized = users.distinct.str.replace(FLOAT_SUFFIX_PATTERN, "$1").str.to_lowercase()
        guest_ids += users.distinct.filter(normalized.is_in(guest_ids)).to_list()
    return set_null_where(users.values, users.values.is_in(guest_ids)) if guest_ids else users.values


def mask_item_zero(items: pl.Series) -> pl.Series:
    return set_null_where(items, items.is_in(["0", "0.0", "0,0"]))


def count_id_formats(ids: pl.Series, distinct: pl.Series) -> tuple[int, int]:
    """Return how many `ids` are like `17850.0`, and how many are not integers. `distinct` includes all of them."""

    def count_rows(subset: pl.Series) -> int:
        if subset.is_empty():
            return 0
        return ids.count() if len(subset) == len(distinct) else int(ids.is_in(subset.implode()).sum())

    integers = distinct.filter(distinct.str.contains(INTEGER_PATTERN))
    float_formatted = integers.filter(integers.str.contains("[.,]"))
    return count_rows(float_formatted), ids.count() - count_rows(integers)


def strip_float_suffix(ids: pl.Series) -> pl.Series:
    """Turn `17850.0` into `17850`."""
    if ids.str.ends_with(".0").all():  # a fast path for the usual case
        stripped = ids.str.strip_suffix(".0")
        if _parse_integers(stripped) is not None:
            return stripped
    return ids.str.replace(FLOAT_SUFFIX_PATTERN, "$1")


def normalize_ids(ids: pl.Series, role: str, statistics: IngestionStatistics) -> pl.Series:
    """Return `ids` in the form of the source that has these `statistics`, with null for an invalid id."""
    values = parse_ids(ids, role).values.alias(ids.name)
    return strip_float_suffix(values) if statistics.has_integer_ids[role] else values


def are_ids_normalized(cells: pl.Series, role: str) -> bool:
    """Return whether `cells` are text that ingestion leaves unchanged."""
    if cells.dtype != pl.String:
        return False
    ids = parse_ids(cells, role)
    is_unchanged = ids.distinct.is_empty() or ids.values.equals(cells)
    return is_unchanged and not ids.distinct.str.contains(FLOAT_SUFFIX_PATTERN).any()
