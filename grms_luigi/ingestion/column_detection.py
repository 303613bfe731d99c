"""Find the candidates for a role that no column name fills, from the sampled values and the words in the names."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain

import polars as pl

from grms_luigi.errors import InputError
from grms_luigi.ingestion.cells import get_minimum
from grms_luigi.ingestion.parsing.timestamps import DateOrder, detect_date_orders, parse_timestamps
from grms_luigi.ingestion.schema.column_matching import RankedColumns
from grms_luigi.ingestion.schema.column_names import find_name_tokens, normalize_column_name
from grms_luigi.ingestion.schema.roles import ORDER_TOKENS
from grms_luigi.ingestion.schema.table_schema import Row
from grms_luigi.ingestion.schema.value_mapping import (
    are_event_values,
    are_status_values,
    has_purchase_word,
    has_reversed_status,
    is_code,
    is_flag,
)

# Placeholders for a missing date, times of day, and other text that cannot be a date.
NO_DATE_PATTERN = r"^(0000|0001|1900|1970-01-01|9999|\d\d?:\d\d|\d{1,4}$|\D*$|[\[{])"
_TEXT_DATE = re.compile(
    r"\d{1,4}[-/.年] ?\d\d?[-/.月]|(19|20)\d{6}$"
    r"|(?i:(\w+,? )?(\d\d?[- ])?(jan|feb|ma[ry]|apr|ju[nl]|aug|sep|oct|nov|dec))"
)
_EPOCH = re.compile(r"\d{8,}([.,]\d+)?$")
_TIME_TOKENS = {"stamp", "date", "time"}
_MIN_PURCHASE_TIME = 788_918_400  # 1995; a column of earlier dates with an unknown name is taken for birth dates
_MAX_CATEGORICAL_VALUES = 20
_MIN_REPEATED_KEYS = 5
_UNRELATED_DATE_WORDS = re.compile(
    r"\b(dob|born|due|end|first|last|next|upd|sent|join|load|etl|valid|plan)|birth|ship|deliver|dispatch|modif|expir"
    r"|regist|sign ?up|since|releas|launch|publish|cancel|refund|return|export|import|ingest|sync|schedul|estimat"
    r"|expect|geburt|liefer|versand|naissance|livraison|expedi|na[sc]+imi?ento|nascita|entrega|envio|consegna|geboorte"
    r"|рожд|достав|生日|出生|发货|收货|注册|更新"
)
_UNRELATED_STATUS_WORDS = re.compile(
    "refund|return|cancel|mail|sync|ship|deliver|fulfil|source|channel|from|method|address|marital|loyal|employ|tax|"
    "stock|subscri|review|verif|card|coupon"
)
_ENTITY_TOKENS = {"user", "visitor", "product", "ware"}  # their dates and statuses are not the order's
_PURCHASE_FLAG_NAME = re.compile("(is|was|has)?(purchased?|bought|buy|converted)(flag)?")


@dataclass(frozen=True)
class ColumnDetector:
    header: Row
    sample_rows: list[Row]
    candidates: Mapping[str, RankedColumns]  # by name
    unused_cells: Mapping[int, list[str]]  # the non-empty sampled cells of each column that is no role's candidate
    label: str

    def rank_date_columns(self) -> RankedColumns:
        """Return the columns of dates that could be the purchase times. Words of the order in a name rank it higher."""
        groups = defaultdict(list)
        for index, cells in self.unused_cells.items():
            tokens = find_name_tokens(self.header[index])
            is_of_order = not set(tokens).isdisjoint(ORDER_TOKENS)
            is_of_other_entity = not is_of_order and not _ENTITY_TOKENS.isdisjoint(tokens)
            if is_of_other_entity or _UNRELATED_DATE_WORDS.search(" ".join(tokens)):
                continue
            times = _parse_dates(cells, accepts_epochs=not _TIME_TOKENS.isdisjoint(tokens))
            if times is None:
                continue
            if is_of_order or (
                get_minimum(times) >= _MIN_PURCHASE_TIME and not self._is_attribute(index, _MIN_REPEATED_KEYS)
            ):
                groups[not is_of_order, {"purchase", "created"}.isdisjoint(tokens)].append(index)
        return [groups[rank] for rank in sorted(groups)]

    def find_event_columns(self) -> list[int]:
        """Return the columns of events. Raise InputError for one that could hold events or something else."""
        has_order_lines = bool(self.candidates["order"] or self.candidates["count"])
        indices = []
        ambiguous_index = None
        for index, cells in self._find_categorical_columns().items():
            tokens = set(find_name_tokens(self.header[index]))
            is_event_name = not tokens.isdisjoint(("event", "feedback"))
            is_type_name = (is_event_name and "type" in tokens) or (tokens == {"type"} and not has_order_lines)
            is_flag_name = _PURCHASE_FLAG_NAME.fullmatch(normalize_column_name(self.header[index]))
            is_coded = (is_type_name and all(map(is_code, cells))) or (is_flag_name and all(map(is_flag, cells)))
            if are_event_values(cells) or (is_event_name and has_purchase_word(cells)):
                indices.append(index)
            elif len(set(cells)) > 1 and (is_coded or has_purchase_word(cells)):
                ambiguous_index = index
        if ambiguous_index is not None and not indices:
            name = self.header[ambiguous_index]
            values = ", ".join(sorted(set(self.unused_cells[ambiguous_index])))
            raise InputError(
                f"In {self.label}, the column {name!r} may say which rows are purchases: it holds {values}. If so, set "
                f"event-column={name!r}, and events to VALUE=purchase. Otherwise, set event-column=none."
            )
        return indices

    def find_status_columns(self) -> list[int]:
        """Return the columns of order statuses. Validation later stops at codes that have no known meaning."""
        indices = []
        for index, cells in self._find_categorical_columns().items():
            tokens = find_name_tokens(self.header[index])
            if not _ENTITY_TOKENS.isdisjoint(tokens):
                continue
            is_status_name = ("status" in tokens or tokens == ("state",)) and _TIME_TOKENS.isdisjoint(tokens)
            is_of_order = not set(tokens).isdisjoint(ORDER_TOKENS)
            is_coded = all(map(is_code, cells)) and not self._is_attribute(index)
            has_status_words = are_status_values(cells) or has_reversed_status(cells)
            if (has_status_words and not are_event_values(cells)) or (is_status_name and (is_of_order or is_coded)):
                indices.append(index)
        return indices

    def find_cancelled_columns(self) -> list[int]:
        """Return the flags with a bare name such as `returned`, which could also hold an amount."""
        return [
            index
            for index, cells in self.unused_cells.items()
            if find_name_tokens(self.header[index]) in (("returned",), ("refunded",))
            and cells
            and all(is_flag(cell) and "." not in cell for cell in cells)
        ]

    def _find_categorical_columns(self) -> dict[int, list[str]]:
        return {
            index: cells
            for index, cells in self.unused_cells.items()
            if 0 < len(set(cells)) <= _MAX_CATEGORICAL_VALUES
            and not _UNRELATED_STATUS_WORDS.search(" ".join(find_name_tokens(self.header[index])))
        }

    def _is_attribute(self, index: int, min_value_count: int = 2) -> bool:
        """Return whether a column describes the user or the item: it varies, but never across the orders of one."""
        best = {role: next(chain(*self.candidates[role]), None) for role in ("user", "item", "order")}
        for key, occasion in ((best["user"], best["order"]), (best["item"], best["user"])):
            if key is None or occasion is None:
                continue
            key_count = len({row[key] for row in self.sample_rows})
            repeat_count = len({(row[key], row[occasion]) for row in self.sample_rows}) - key_count
            is_determined = len({(row[key], row[index]) for row in self.sample_rows}) == key_count
            if (
                is_determined
                and repeat_count >= _MIN_REPEATED_KEYS
                and len(set(self.unused_cells[index])) >= min_value_count
            ):
                return True
        return False


def _parse_dates(cells: list[str], *, accepts_epochs: bool) -> pl.Series | None:
    """Return `cells` in seconds if nearly all are dates, ignoring placeholders."""
    cells = [cell for cell in cells if not (re.match(NO_DATE_PATTERN, cell) and cell.startswith(("0", "1970")))]
    date_count = sum(bool(_TEXT_DATE.match(cell) or (accepts_epochs and _EPOCH.match(cell))) for cell in cells)
    if not cells or date_count < 0.9 * len(cells):  # parsing other text is slow
        return None
    dates = pl.Series(cells)
    times = parse_timestamps(dates, next(iter(detect_date_orders(dates)), DateOrder.DAY_FIRST)).values
    return times if times.count() >= 0.9 * len(cells) else None
