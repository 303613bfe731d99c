"""Select each role's column from its candidates, by their values."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, pairwise
from typing import NamedTuple

import polars as pl

from grms_luigi.config.fields import format_setting_name
from grms_luigi.errors import InputError
from grms_luigi.ingestion.cells import AMBIGUOUS_NULL_MARKERS, NULL_MARKERS, strip_cells
from grms_luigi.ingestion.column_detection import NO_DATE_PATTERN, ColumnDetector
from grms_luigi.ingestion.schema.column_matching import (
    RankedColumns,
    SchemaRequest,
    build_missing_column_error,
    find_candidates,
    format_column_names,
)
from grms_luigi.ingestion.schema.column_names import normalize_column_name, tokenize_column_name
from grms_luigi.ingestion.schema.roles import INTERACTION_ROLES, Disqualifier, TieBreak, filter_role_keys, get_role_name
from grms_luigi.ingestion.schema.table_schema import Row
from grms_luigi.ingestion.schema.value_mapping import are_event_values, classify_event, is_flag
from grms_luigi.ingestion.schema.vendors import find_vendor, find_vendor_columns

_EMPTY_CELLS = {*NULL_MARKERS, *AMBIGUOUS_NULL_MARKERS}
_MIN_CONCLUSIVE_ROWS = 30  # to reject a role's only candidate
_MIN_FILLED_SHARE = 0.95  # of the rows that a rival column fills
_NONZERO_NUMBER = re.compile(r"-?[\d.,]*[1-9][\d.,]*")
_ZERO = re.compile("0([.,]0+)?")
_ID_SUFFIX = re.compile("(id|no|nr|number|code|key|ref|号|码)$")
_ITEM_LIST = re.compile(r"\d+ ?[×x] .+[,;|] ?\d+ ?[×x] .+|\[.+,.+\]|\{.+,.+\}|Product ID: \d+,.*", re.S)
_UPDATE_TIME_NAME = re.compile(
    "(order|post|status)?(last)?(date|time)?(last)?(upd|updated?|modified)(at|on|date|time)?(gmt|utc)?"
)

type ColumnScanner = Callable[[dict[str, int]], Iterable[pl.DataFrame]]  # reads these columns from every row


class _ColumnProfile(NamedTuple):
    filled_count: int
    is_constant: bool


@dataclass
class ColumnSelection:
    candidates: dict[str, RankedColumns]
    columns: dict[str, int] = field(default_factory=dict)
    uncertain_roles: set[str] = field(default_factory=set)  # the sample disqualifies their best candidate
    notes: list[str] = field(default_factory=list)
    has_placeholder_item: bool = False


class ColumnSelector:
    """Selects the columns of one header.

    The sample can confirm a candidate, but rejecting one takes a full scan: a sorted log may start with its guests.
    """

    def __init__(
        self, header: Row, sample_rows: list[Row], request: SchemaRequest, label: str, scan: ColumnScanner | None = None
    ) -> None:
        self._header = header
        self._sample_rows = sample_rows
        self._request = request
        self._label = label
        self._scan = scan
        self._candidates = find_candidates(header, request, label)
        self._selection = ColumnSelection(self._candidates)

    def select_columns(self) -> ColumnSelection:
        if self._request.is_interactions:
            self._add_candidates_by_values()
        for role in self._request.roles:
            self._select_role(role)
        if self._request.is_interactions:
            self._complete_interaction_columns()
        return self._selection

    def _get_cells(self, index: int) -> list[str]:
        return [row[index] for row in self._sample_rows if index < len(row) and row[index] not in _EMPTY_CELLS]

    def _get_filled_cells(self, role: str, index: int) -> list[str]:
        return [cell for cell in self._get_cells(index) if role != "time" or not re.match(NO_DATE_PATTERN, cell)]

    def _compute_filled_share(self, role: str) -> float:
        """Return the share of the sample in which the best candidate for `role` is filled, or 0 if there is none."""
        groups = self._candidates[role]
        return len(self._get_filled_cells(role, groups[0][0])) / max(len(self._sample_rows), 1) if groups else 0

    def _add_candidates_by_values(self) -> None:
        candidates = self._candidates
        open_roles = {role for role in candidates if not self._request.get_configured_column(role)}
        if "count" in open_roles:
            unconfirmed = [index for index in chain(*candidates["count"]) if not self._may_hold_counts(index)]
            candidates["count"] = _exclude_columns(candidates["count"], unconfirmed)
        named_indices = {index for groups in candidates.values() for index in chain(*groups)}
        cells = {index: self._get_cells(index) for index in range(len(self._header)) if index not in named_indices}
        detector = ColumnDetector(self._header, self._sample_rows, candidates, cells, self._label)
        if "time" in open_roles and self._compute_filled_share("time") < _MIN_FILLED_SHARE:
            candidates["time"] += detector.rank_date_columns()
        event_indices = [index for index in chain(*candidates["event"]) if are_event_values(self._get_cells(index))]
        if event_indices:  # of `event_type` and `event_name`, one may hold something else
            candidates["event"] = [event_indices]
        for role, find_columns in (("event", detector.find_event_columns), ("status", detector.find_status_columns)):
            if role in open_roles and not candidates[role] and (indices := find_columns()):
                candidates[role] = [indices]
        if "cancelled" in open_roles and (candidates["status"] or "status" in open_roles):
            for index in chain(*candidates["cancelled"]):
                self._check_flags(index)
            if indices := detector.find_cancelled_columns():
                candidates["cancelled"] = [[*chain(*candidates["cancelled"]), *indices]]

    def _may_hold_counts(self, index: int) -> bool:
        cells = self._get_cells(index)
        has_numbers = 2 * sum(bool(_NONZERO_NUMBER.fullmatch(cell)) for cell in cells) > len(self._sample_rows)
        return has_numbers or INTERACTION_ROLES["count"].rank_name(self._header[index]) is not None

    def _check_flags(self, index: int) -> None:
        """Raise InputError if a cancellation column holds codes or words that are neither flags nor times."""
        if values := [cell for cell in self._get_cells(index) if not (is_flag(cell) or re.search(r"\d.{3,}\d", cell))]:
            raise InputError(
                f"In {self._label}, the column {self._header[index]!r} holds {values[0][:40]!r}, which is neither yes, "
                "no nor a time. Set cancelled-column=none, and select the purchases with where."
            )

    def _select_role(self, name: str) -> None:
        role = self._request.roles[name]
        columns = self._selection.columns
        groups = self._candidates[name]
        if not self._request.get_configured_column(name):
            # One column can be both the item and its name.
            used_indices = [index for key, index in columns.items() if (name, key) != ("name", "item")]
            groups = _exclude_columns(groups, used_indices)
            if groups and role.disqualifiers:
                groups = self._remove_disqualified(name, groups)
        if not groups:
            return
        if role.tie_break is TieBreak.USE_ALL:
            first_index, *other_indices = self._list_equivalent_columns(name, groups)
            columns[name] = first_index
            columns |= {f"{name}:{number}": index for number, index in enumerate(other_indices, 1)}
        elif len(groups[0]) == 1 or role.tie_break is TieBreak.USE_FIRST or self._are_equivalent(name, groups[0]):
            columns[name] = groups[0][0]
        elif role.tie_break is TieBreak.FAIL:
            names = format_column_names(self._header[index] for index in groups[0])
            hint = f"Set {format_setting_name(role.setting_name)} to one" if role.setting_name else "Keep one"
            raise InputError(f"{self._label} has more than one likely {name} column: {names}. {hint}.")

    def _are_equivalent(self, role: str, indices: list[int]) -> bool:
        """Return whether columns have the same date, or the same type of event, in every sampled row."""
        get_key = {"time": lambda cell: cell[:10], "event": lambda cell: classify_event(cell, None)}.get(role)
        return get_key is not None and all(len({get_key(row[i]) for i in indices}) == 1 for row in self._sample_rows)

    def _list_equivalent_columns(self, name: str, groups: RankedColumns) -> list[int]:
        if not self._request.is_interactions:
            return list(chain(*groups))
        # Names that differ from the best only by fillers are read too, but a status code beside a status is not.
        rank_name = self._request.roles[name].rank_name
        best_rank = rank_name(self._header[groups[0][0]])
        if best_rank is None:
            return groups[0]
        filler_rank = best_rank._replace(has_fillers=True)
        return groups[0] + [index for index in chain(*groups[1:]) if rank_name(self._header[index]) == filler_rank]

    def _remove_disqualified(self, role: str, groups: RankedColumns) -> RankedColumns:
        indices = list(chain(*groups))
        if len(indices) == 1 and role in ("user", "time"):
            return groups
        disqualifiers, row_count = self._evaluate_candidates(role, groups)
        valid_groups = _exclude_columns(groups, disqualifiers)
        if valid_groups and role == "item":
            self._check_item_is_id(valid_groups[0][0])
        rejected_index = next((index for index in groups[0] if index in disqualifiers), None)
        if not row_count or rejected_index is None:
            return valid_groups or groups
        disqualifier = disqualifiers[rejected_index]
        finding = f"{self._header[rejected_index]} is {disqualifier}"
        if valid_groups or (role == "order" and not self._request.required_columns.orders):
            self._selection.notes.append(f"The column {finding}, so it is not the {role}.")
            return valid_groups
        is_conclusive = role == "item" and row_count >= _MIN_CONCLUSIVE_ROWS
        if is_conclusive and (disqualifier is not Disqualifier.CONSTANT or self._find_unknown_varying_columns()):
            raise InputError(
                f"In {self._label}, the column {finding}, so it cannot be the item. "
                f"Set item-column; the columns are {format_column_names(self._header)}."
            )
        empty_indices = [index for index in indices if disqualifiers[index] is Disqualifier.EMPTY]
        return _exclude_columns(groups, empty_indices) or groups

    def _evaluate_candidates(self, role: str, groups: RankedColumns) -> tuple[dict[int, Disqualifier], int]:
        """Return the disqualifiers by column index, and the number of rows that were examined."""
        indices = list(chain(*groups))
        sampled_cells = {index: self._get_filled_cells(role, index) for index in indices}
        profiles = {index: _ColumnProfile(len(cells), len(set(cells)) == 1) for index, cells in sampled_cells.items()}
        row_count = len(self._sample_rows)
        disqualifiers = self._find_disqualifiers(role, profiles, row_count)
        if disqualifiers.keys().isdisjoint(groups[0]):
            return disqualifiers, row_count
        self._selection.uncertain_roles.add(role)
        if self._scan and (len(indices) > 1 or role == "order" or row_count >= _MIN_CONCLUSIVE_ROWS):
            for profiles, row_count in _accumulate_profiles(self._scan, role, indices):
                disqualifiers = self._find_disqualifiers(role, profiles, row_count)
                if all(disqualifiers.get(index) in (None, Disqualifier.LINE_NUMBER) for index in groups[0]):
                    break
        return disqualifiers, row_count

    def _find_disqualifiers(
        self, role: str, profiles: dict[int, _ColumnProfile], row_count: int
    ) -> dict[int, Disqualifier]:
        expected_count: float = max(profile.filled_count for profile in profiles.values())
        if role == "order" and not self._candidates["event"]:  # with events, only the purchases have an order
            # An export may write the order's id, like its user and time, on its first line only.
            expected_count = row_count * (max(map(self._compute_filled_share, ("user", "time"))) or 1)
        applicable = INTERACTION_ROLES[role].disqualifiers
        disqualifiers = {}
        for index, profile in profiles.items():
            if Disqualifier.EMPTY in applicable and not profile.filled_count:
                disqualifiers[index] = Disqualifier.EMPTY
            elif Disqualifier.MOSTLY_EMPTY in applicable and 2 * profile.filled_count < expected_count:
                disqualifiers[index] = Disqualifier.MOSTLY_EMPTY
            elif Disqualifier.INCOMPLETE in applicable and any(
                profile.filled_count < _MIN_FILLED_SHARE * rival.filled_count and self._can_replace(role, index, other)
                for other, rival in profiles.items()
            ):
                disqualifiers[index] = Disqualifier.INCOMPLETE
            elif Disqualifier.CONSTANT in applicable and profile.is_constant and row_count > 1:
                disqualifiers[index] = Disqualifier.CONSTANT
            elif Disqualifier.LINE_NUMBER in applicable and self._is_line_number(index, profiles.keys() - {index}):
                disqualifiers[index] = Disqualifier.LINE_NUMBER
        return disqualifiers

    def _can_replace(self, role: str, index: int, rival_index: int) -> bool:
        """Return whether a fuller column can replace `index`. For the item it must hold ids, and not those of lines."""
        if role != "item":
            return True
        pairs = [(row[index], row[rival_index]) for row in self._sample_rows]
        shared_pairs = {pair for pair in pairs if _EMPTY_CELLS.isdisjoint(pair)}
        is_determined = len(shared_pairs) == len(dict(shared_pairs)) and len(set(pairs)) < len(pairs)
        fills_gaps = any(cell in _EMPTY_CELLS and rival not in (*_EMPTY_CELLS, "0") for cell, rival in pairs)
        return (
            is_determined and fills_gaps and bool(_ID_SUFFIX.search(normalize_column_name(self._header[rival_index])))
        )

    def _is_line_number(self, index: int, other_indices: Collection[int]) -> bool:
        """Return whether a column counts 1, 2, 3 within each order, with one number for different products."""
        cells = self._get_cells(index)
        if "item" not in tokenize_column_name(self._header[index]) or not cells or not all(map(str.isdecimal, cells)):
            return False
        rows = [row for row in self._sample_rows if row[index].isdecimal()]
        numbers = list(map(int, cells))
        step = 10 if min(numbers) == 10 else 1
        if order_groups := self._candidates["order"]:
            lines = sorted((row[order_groups[0][0]], int(row[index]) // step) for row in rows)
            in_sequence = [
                number == (previous_number + 1 if order == previous_order else 1)
                for (previous_order, previous_number), (order, number) in pairwise(lines)
            ]
        else:
            in_sequence = [number in (step, previous + step) for previous, number in pairwise(numbers)]
        if sum(in_sequence) < 0.9 * len(in_sequence):
            return False
        if not other_indices:
            return len(rows) >= _MIN_CONCLUSIVE_ROWS
        return any(len({(row[index], row[other]) for row in rows}) > len(set(cells)) for other in other_indices)

    def _find_unknown_varying_columns(self) -> list[int]:
        """Return the columns that have several values and are no role's candidate."""
        known_indices = {index for groups in self._candidates.values() for index in chain(*groups)}
        unknown_indices = [index for index in range(len(self._header)) if index not in known_indices]
        return [index for index in unknown_indices if len(set(self._get_cells(index))) > 1]

    def _check_item_is_id(self, item_index: int) -> None:
        """Raise InputError if item names would serve as ids while an unknown column looks like the real ids."""
        if INTERACTION_ROLES["item"].rank_name(self._header[item_index]):
            return
        for index in self._find_unknown_varying_columns():
            pairs = {(row[index], row[item_index]) for row in self._sample_rows}
            is_one_to_one = len(pairs) == len(set(self._get_cells(index))) == len(set(self._get_cells(item_index)))
            if is_one_to_one and _ID_SUFFIX.search(normalize_column_name(self._header[index])):
                raise build_missing_column_error(["item"], self._header, self._request, self._label)

    def _complete_interaction_columns(self) -> None:
        columns = self._selection.columns
        if "user" not in columns and "order" not in columns:
            raise build_missing_column_error(["user"], self._header, self._request, self._label)
        vendor = find_vendor(self._header)
        if vendor and vendor.user_id_error and not self._request.get_configured_column("user"):
            raise InputError(f"{self._label} has the wrong user ids. {vendor.user_id_error}.")
        check_one_item_per_cell(self._get_cells(columns["item"]), self._header[columns["item"]], self._label)
        self._selection.has_placeholder_item = self._is_item_zero_placeholder()
        columns.pop("part_of", None)  # in most exports, `parent_item_id` is a product's parent and not a line's
        vendor_columns = find_vendor_columns(self._header)
        for key in filter_role_keys(columns, "refunded"):
            if columns[key] in vendor_columns.values():
                del columns[key]
        columns |= vendor_columns
        if "count" in columns and "net" in tokenize_column_name(self._header[columns["count"]]):
            for key in [key for key in columns if get_role_name(key) in ("refunded", "withdrawn")]:
                del columns[key]
        names = map(normalize_column_name, self._header)
        update_indices = [index for index, name in enumerate(names) if _UPDATE_TIME_NAME.fullmatch(name)]
        if update_indices and "order" in columns and "status" in columns:  # it ranks the statuses of an order
            columns["updated"] = update_indices[0]

    def _is_item_zero_placeholder(self) -> bool:
        """Return whether item 0 is in the sample, and has several names or does not start a numbering."""
        columns = self._selection.columns
        item_index = columns["item"]
        if not any(map(_ZERO.fullmatch, self._get_cells(item_index))):
            return False
        name_index = columns.get("name", item_index)
        if len({row[name_index] for row in self._sample_rows if _ZERO.fullmatch(row[item_index])} - _EMPTY_CELLS) > 1:
            return True
        tables = self._scan({"item": item_index}) if self._scan else []
        cells = chain([pl.Series(self._get_cells(item_index))], (strip_cells(table["item"]) for table in tables))
        return not any(ids.str.contains(r"^[12]([.,]0+)?$").any() for ids in cells)


def _exclude_columns(groups: RankedColumns, excluded: Collection[int]) -> RankedColumns:
    remaining_groups = ([index for index in group if index not in excluded] for group in groups)
    return list(filter(None, remaining_groups))


def _accumulate_profiles(
    scan: ColumnScanner, role: str, indices: list[int]
) -> Iterator[tuple[dict[int, _ColumnProfile], int]]:
    """Yield the profiles and the number of all the rows so far, after each table of a scan."""
    row_count = 0
    filled_counts = dict.fromkeys(indices, 0)
    examples = {index: set[str]() for index in indices}
    for table in scan({str(index): index for index in indices}):
        row_count += table.height
        for index in indices:
            counts = table[str(index)].alias("cell").value_counts()
            counts = counts.with_columns(strip_cells(counts["cell"]))
            counts = counts.filter(~pl.col("cell").is_in(AMBIGUOUS_NULL_MARKERS))
            if role == "time":
                counts = counts.filter(~pl.col("cell").str.contains(NO_DATE_PATTERN))
            filled_counts[index] += int(counts["count"].sum())
            examples[index].update(counts["cell"].unique().head(2))
        yield {index: _ColumnProfile(filled_counts[index], len(examples[index]) == 1) for index in indices}, row_count


def check_one_item_per_cell(cells: list[str], column_name: str, label: str) -> None:
    """Raise InputError if `cells` are lists of items. `Mug, blue` is one item unless `blue` also starts a cell."""
    split_cells = [
        (cell, re.split(r" ?[,;|+，；｜、\n] ?", re.sub(r"(?<=\d),(\d{3}|0+)\b", "", cell))) for cell in cells
    ]
    first_parts = {parts[0] for _, parts in split_cells}
    item_lists = [cell for cell, parts in split_cells if first_parts & (set(parts[1:]) - {parts[0]})]
    if 5 * len(item_lists) < len(cells) or len({len(parts) for _, parts in split_cells}) == 1:
        item_lists = []
    if tokenize_column_name(column_name) == ("products",):
        item_lists += [cell for cell, parts in split_cells if len(parts) > 1]
    item_lists += filter(_ITEM_LIST.fullmatch, cells)
    if item_lists:
        raise InputError(
            f"{label} has several items in one cell of {column_name} ({item_lists[0][:60]!r}). "
            "Export one row per item bought."
        )
