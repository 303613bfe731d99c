"""Find the table in a file's first rows: skip its titles, and detect a header, a headerless table or baskets."""

import re
from collections import Counter
from itertools import zip_longest
from statistics import mode, multimode

from grms_luigi.errors import InputError
from grms_luigi.ingestion.schema.column_matching import (
    SUGGESTED_COLUMN_NAMES,
    SchemaRequest,
    build_wide_table_error,
    find_candidates,
    find_numbered_item_columns,
    format_column_names,
    resolve_configured_columns,
)
from grms_luigi.ingestion.schema.product_roles import PRODUCT_ROLES
from grms_luigi.ingestion.schema.roles import ATTRIBUTE_PATTERNS
from grms_luigi.ingestion.schema.table_schema import Row, TableSchema
from grms_luigi.ingestion.schema.value_mapping import VALUE_DETECTORS, is_flag

TOTAL_LABEL_PATTERN = r"(?i)^((grand |sub)?totals?|合计|总计|小计)\s*[:：]?$"
_NUMBER = re.compile(r"[-+−(]?[\d.,]*\d[)-]?")
_NUMERIC_ID = re.compile(r"[-+]?[\d.,]+")
_DIGIT = re.compile(r"\d")
_PRICE = re.compile(r"\d+[.,](?!00|25|50|75)\d\d|[$€£¥].*|.*[$€£¥]")
_TIME = re.compile(r"\d{8,}|\d+[-/.]\d+[-/.]\d+.*")
_EBAY_FOOTER = re.compile(r"\d+ record\(s\) downloaded.*|Seller ID ?:.*")
_MAX_LIST_TITLE_ROWS = 4
_MIN_TABLE_ROWS = 5


def _find_filled_indices(row: Row) -> list[int]:
    return [index for index, cell in enumerate(row) if cell.strip()]


def is_footer_row(row: Row) -> bool:
    """Return whether a table's last row is a footer, or a label such as `Total` followed only by numbers."""
    cells = [row[index].strip() for index in _find_filled_indices(row)]
    if _EBAY_FOOTER.fullmatch(" ".join(cells)):
        return True
    labels = [cell for cell in cells if not _NUMBER.fullmatch(cell.strip("$€£¥ "))]
    return len(labels) == 1 and labels[0] == cells[0] and bool(re.match(TOTAL_LABEL_PATTERN, cells[0]))


def build_named_schema(
    header: Row, sample_rows: list[Row], request: SchemaRequest, label: str, *, skip_row_count: int = 0, width: int = 0
) -> TableSchema:
    """Return a schema with no `columns`: those are selected later, for all the files that have this header."""
    if tuple(header) not in request.validated_headers:
        find_candidates(header, request, label)
        request.validated_headers.add(tuple(header))
    min_field_count = _find_filled_indices(header)[-1] + 1
    sample_rows = [row for row in sample_rows if len(row) >= min_field_count and row != header]
    while sample_rows and is_footer_row(sample_rows[-1]):
        sample_rows.pop()
    return TableSchema(
        header=header,
        columns={},
        skip_row_count=skip_row_count,
        min_field_count=min_field_count,
        max_field_count=max(width, len(header)),
        sample_rows=sample_rows,
    )


def detect_schema(first_rows: list[Row], request: SchemaRequest, label: str) -> TableSchema | None:
    """Return the schema of the table that starts with `first_rows`, or None if they are all blank."""
    rows = {index: list(map(str.strip, row)) for index, row in enumerate(first_rows) if "".join(row).strip()}
    if 0 in rows and rows[0][0].startswith("sep="):  # a directive for spreadsheets
        del rows[0]
    if not rows:
        return None
    start_index = next((index for index, row in rows.items() if not row[0].startswith("# ")), min(rows))
    if request.is_interactions and request.settings.layout != "rows":
        if _is_basket_header(rows[start_index]):
            return _build_basket_schema(start_index + 1)
        if request.settings.layout == "baskets":
            return _build_basket_schema(start_index)
    header_index = _find_header_index(rows, request)
    if header_index is None:
        data_rows = [row for index, row in rows.items() if index >= start_index]
        return _build_headerless_schema(data_rows, request, label, start_index)
    header = rows[header_index]
    _check_rows_above_header(rows, header_index, label)
    data_rows = [row for index, row in rows.items() if index > header_index]
    padded_widths = [len(row) for row in data_rows if not any(row[len(header) :])]
    width = min(multimode(padded_widths)) if 2 * len(padded_widths) > len(data_rows) else 0
    return build_named_schema(header, data_rows, request, label, skip_row_count=header_index + 1, width=width)


def _check_rows_above_header(rows: dict[int, Row], header_index: int, label: str) -> None:
    header_shape = _find_filled_indices(rows[header_index])
    aligned = [row for index, row in rows.items() if index < header_index and _find_filled_indices(row) == header_shape]
    data_row_count = sum(any(map(_NUMBER.fullmatch, row)) for row in aligned if not _is_column_numbering(row))
    max_row_count = 1 if len(header_shape) == 2 else 0  # a title may be a label and a number
    if data_row_count > max_row_count:
        raise InputError(
            f"{label} has data above its header, which is in row {header_index + 1}. Move the header to the top."
        )


def _is_column_numbering(row: Row) -> bool:
    """Return whether `row` is `0, 1, 2` or `1, 2, 3`, the header of a frame that was saved without names."""
    cells = list(filter(None, row))
    return any(cells == [str(start + index) for index in range(len(cells))] for start in (0, 1))


def _find_header_index(rows: dict[int, Row], request: SchemaRequest) -> int | None:
    header_index = next((index for index, row in rows.items() if request.is_header(row)), None)
    usual_width = max(multimode(len(_find_filled_indices(row)) for row in rows.values()))
    if len(request.id_roles) != 1 or usual_width != 1:
        return _guess_header_index(rows, usual_width, request) if header_index is None else header_index
    if header_index is None:
        return None
    # In a single column, only titles can precede the header. Further down, `item` is an ordinary id.
    titles = [next(filter(None, row)) for index, row in rows.items() if index < header_index]
    follows_titles = header_index - 1 not in rows or all(" " in title for title in titles)
    return header_index if follows_titles and len(titles) <= _MAX_LIST_TITLE_ROWS else None


def _guess_header_index(rows: dict[int, Row], usual_width: int, request: SchemaRequest) -> int | None:
    """Find a header with unknown names: the first full row, if it has words where the rows below have digits."""
    header_index = next(index for index, row in rows.items() if len(_find_filled_indices(row)) >= usual_width)
    header = rows[header_index]
    if any(map(_NUMBER.fullmatch, header)):
        return None
    roles = [name for name, role in request.roles.items() if role.setting_name and name not in ATTRIBUTE_PATTERNS]
    has_known_name = any(request.has_role(role, header) for role in roles)
    if has_known_name or request.roles is PRODUCT_ROLES or len(find_numbered_item_columns(header)) > 2:
        return header_index
    if request.is_interactions and _are_baskets(list(rows.values())):
        return None
    data_rows = [row for index, row in rows.items() if index > header_index and len(row) >= len(header)]
    named_columns = [(name, cells) for name, *cells in zip(header, *data_rows, strict=False) if name]
    columns = [[] if _DIGIT.search(name) else list(filter(None, cells)) for name, cells in named_columns]
    has_numeric_column = any(cells and all(map(_NUMBER.fullmatch, cells)) for cells in columns)
    has_only_codes = all(len(cells) > 2 and all(map(_DIGIT.search, cells)) for cells in columns)
    return header_index if has_numeric_column or has_only_codes else None


def _build_basket_schema(skip_row_count: int) -> TableSchema:
    """Return the schema of the (order, item) records into which the reader expands each line."""
    return TableSchema(
        header=[],
        columns={"order": 0, "item": 1},
        skip_row_count=skip_row_count,
        min_field_count=2,
        max_field_count=2,
        is_baskets=True,
    )


def _is_basket_header(row: Row) -> bool:
    """Return whether `row` is `item1, item2, item3` and nothing else."""
    return row[0].endswith(("0", "1")) and len(find_numbered_item_columns(row)) == len(list(filter(None, row))) > 1


def _are_baskets(rows: list[Row]) -> bool:
    """Return whether values move between columns, as items do in baskets and as they do not in a table."""
    lines = [list(filter(None, row)) for row in rows]
    first_cells = {line[0] for line in lines}
    later_cells = {cell for line in lines for cell in line[1:]}
    if 3 * len(first_cells & later_cells) < len(first_cells):
        return False
    if _has_typed_column(lines):
        return False
    lengths = set(map(len, lines))
    numeric_cell_count = sum(bool(_NUMERIC_ID.fullmatch(cell)) for line in lines for cell in line)
    if 10 * numeric_cell_count < sum(map(len, lines)):
        return max(lengths) > 2 or len(lengths) > 1
    # Users and items may both be numbered from 1, so numeric lines must also be ragged and share first cells.
    return len(lengths) > 3 and len(first_cells) < len(lines)


def _has_typed_column(lines: list[Row]) -> bool:
    """Return whether nearly all `lines` are equally long, with a later column whose values occur in no other."""
    width = mode(map(len, lines))
    columns = list(zip(*(line for line in lines if len(line) == width), strict=True))
    if len(columns[0]) < max(0.9 * len(lines), _MIN_TABLE_ROWS):
        return False
    column_counts = Counter(cell for column in columns for cell in set(column))
    return any(all(column_counts[cell] == 1 for cell in column) for column in columns[1:])


def _check_not_one_hot(rows: list[Row], label: str) -> None:
    """Raise InputError if `rows` have item names in the first row, and flags under them."""
    names = [
        name
        for name, *cells in zip_longest(*rows, fillvalue="")
        if name and not is_flag(name) and any(cells) and all(is_flag(cell) or cell in ("", "?") for cell in cells)
    ]
    if len(rows) > 2 and len(names) >= max(2, len(rows[0]) - 1):
        evidence = f"{format_column_names(names[:3])} hold flags"
        raise build_wide_table_error(label, evidence, "If every cell of a line is an item, set layout to baskets")


def _build_headerless_schema(rows: list[Row], request: SchemaRequest, label: str, skip_row_count: int) -> TableSchema:
    """Assign user, item and optionally count by position, unless settings number the columns."""
    is_configured = request.is_interactions and (request.settings.layout or request.get_configured_column("item"))
    if request.is_interactions and not is_configured:
        _check_not_one_hot(rows, label)
        if _are_baskets(rows):
            return _build_basket_schema(skip_row_count)
    positional_roles = [role for role in ("user", "item", "count") if role in request.roles]
    width = min(multimode(map(len, rows)), key=lambda count: (abs(count - len(positional_roles)), -count))
    rows = [row for row in rows if len(row) == width]
    column_cells = [[row[index] for row in rows if row[index]] for index in range(width)]
    assigned = resolve_configured_columns([], width, request, label)
    used_indices = [index for index in range(width) if column_cells[index]]
    if request.is_interactions:
        if width <= 3:
            used_indices = list(range(used_indices[-1] + 1))  # the user column is blank if all rows are guests'
        assigned = _assign_roles_by_values(column_cells, assigned)
    columns = {role: index for role, index in assigned.items() if index is not None}
    if not {"user", "item"} <= assigned.keys() or len(used_indices) <= 3:
        free_indices = [index for index in used_indices if index not in assigned.values()]
        open_roles = [role for role in positional_roles if role not in assigned]
        if "order" in columns and "user" in open_roles and len(free_indices) < len({"user", "item"} - assigned.keys()):
            open_roles.remove("user")
        columns |= dict(zip(open_roles, free_indices, strict=False))
        has_extra_columns = len(free_indices) > len(open_roles) and "count" not in assigned
        if has_extra_columns or ("item" in request.roles and "item" not in columns):
            raise _build_unknown_layout_error(len(used_indices), request, label)
        if "count" in columns and "count" not in assigned:
            _check_count_cells(column_cells[columns["count"]], columns["count"] + 1, label)
    if request.is_interactions and "user" not in columns and "order" not in columns:
        raise _build_unknown_layout_error(len(used_indices), request, label)
    occupied_indices = {*used_indices, *columns.values()}
    return TableSchema(
        header=[],
        columns=columns | {f"blank:{index}": index for index in range(width) if index not in occupied_indices},
        skip_row_count=skip_row_count,
        min_field_count=max(occupied_indices) + 1,
        max_field_count=width,
        sample_rows=rows,
    )


def _assign_roles_by_values(column_cells: list[list[str]], configured: dict[str, int | None]) -> dict[str, int | None]:
    """Add event and status columns to `configured`, and beside them a time, as in Taobao's five-column log."""
    assigned = dict(configured)

    def find_free_indices() -> list[int]:
        return [index for index, cells in enumerate(column_cells) if cells and index not in assigned.values()]

    for role, matches_values in VALUE_DETECTORS.items():
        if role not in assigned and len(column_cells) > 2:
            matches = [index for index in find_free_indices() if matches_values(column_cells[index])]
            if matches:
                assigned[role] = matches[0]
    if assigned == configured and "event" not in configured:
        return assigned
    free_indices = find_free_indices()
    time_indices = [index for index in free_indices if index > 1 and all(map(_TIME.fullmatch, column_cells[index]))]
    if "time" not in assigned and time_indices and len(free_indices) > len({"user", "item"} - assigned.keys()):
        assigned["time"] = time_indices[-1]
        free_indices.remove(time_indices[-1])
    if len(free_indices) == 3 and all(len(cell) > 3 for cell in column_cells[free_indices[2]][:3]):
        assigned.setdefault("count", None)  # long values are category ids
    return assigned


def _build_unknown_layout_error(width: int, request: SchemaRequest, label: str) -> InputError:
    finding = f"{label} has {width} column(s) and no header that GRMS knows."
    if not request.is_interactions:
        roles = " and ".join(request.id_roles)
        names = " and ".join(SUGGESTED_COLUMN_NAMES[role] for role in request.id_roles)
        return InputError(f"{finding} It expects {roles} ids alone, or a header with {names}.")
    return InputError(
        f"{finding} It expects user, item and perhaps count, one row per item bought. Add a header, or give numbers as "
        "user-column, item-column and count-column. If a line is an order's items spread over columns, set layout to "
        "baskets."
    )


def _check_count_cells(cells: list[str], column_number: int, label: str) -> None:
    for pattern, contents, hint in (
        (_PRICE, "prices", "count-column to none"),
        (_TIME, "times", f"time-column to {column_number}"),
    ):
        matches = list(filter(pattern.fullmatch, cells))
        if 2 * len(matches) > len(cells):
            raise InputError(
                f"{label} has no header, and column {column_number} looks more like {contents} than counts "
                f"({matches[0]!r}). Set {hint}, or count-column to {column_number} if they are counts."
            )
    if len(cells) > 1 and not any(map(_NUMBER.fullmatch, cells)):
        hint = (
            "If it has that, set count-column to none, or give numbers as item-column and event-column. "
            "If every cell of a line is an item, set layout to baskets"
        )
        raise build_wide_table_error(label, f"column {column_number} holds {cells[0][:40]!r}, which is no count", hint)
