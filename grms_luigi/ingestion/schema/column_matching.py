"""Find the candidate columns for each role, from the settings and the header alone."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial

from grms_luigi.config.fields import format_setting_name
from grms_luigi.errors import InputError, SettingError
from grms_luigi.ingestion.schema.column_names import (
    find_name_tokens,
    is_known_token,
    normalize_column_name,
    tokenize_column_name,
)
from grms_luigi.ingestion.schema.product_roles import PRODUCT_ROLES
from grms_luigi.ingestion.schema.roles import (
    INTERACTION_ROLES,
    ORDER_TOKENS,
    NameRank,
    Role,
    TieBreak,
    filter_role_keys,
)
from grms_luigi.ingestion.schema.table_schema import Row
from grms_luigi.ingestion.settings import IngestionSettings, RequiredColumns

SUGGESTED_COLUMN_NAMES = {"user": "user_id", "item": "sku"}
NO_COLUMN = "none"
_GENERIC_NAMES = ("name", "名称")
_MAX_LISTED_COLUMNS = 30
_WORD_MATCHED_ROLES = ("user", "item", "count", "order")
# With one of these words, a longer name is about another entity or quantity, as in `referrer_user_id`.
_UNRELATED_WORDS = re.compile(
    r"\b(first|last|prev|next|orig|refer|relat|recommend|gift|vendor|supplier|bank|tax|ship|deliver|fulfil|invoiced"
    r"|pack|m(in|ax)(imum)?\b|per\b|remain|reserv|discount|free|updated|lifetime)"
)

type RankedColumns = list[list[int]]  # groups of equally likely column indices, best first


@dataclass(frozen=True)
class SchemaRequest:
    """The roles to find in every file of a source."""

    settings: IngestionSettings
    required_columns: RequiredColumns = field(default_factory=RequiredColumns)
    roles: Mapping[str, Role] = field(default_factory=lambda: INTERACTION_ROLES)
    validated_headers: set[tuple[str, ...]] = field(default_factory=set)  # a cache: many files share one header

    @property
    def is_interactions(self) -> bool:
        return self.roles is INTERACTION_ROLES

    @property
    def id_roles(self) -> list[str]:
        return [role for role in ("user", "item") if role in self.roles]

    def get_configured_column(self, role: str) -> str | None:
        setting_name = self.roles[role].setting_name
        return getattr(self.settings, setting_name) if setting_name else None

    def has_role(self, role: str, row: Row) -> bool:
        """Return whether a cell of `row` is a column name for `role`."""
        if role not in self.roles:
            return False
        configured = self.get_configured_column(role)
        if configured and not configured.isdecimal() and find_columns_by_name(row, configured):
            return True
        if any(map(self.roles[role].rank_name, row)):
            return True
        return self.is_interactions and any(_rank_words(name, role) for name in row)

    def is_header(self, row: Row) -> bool:
        if not self.is_interactions:
            return all(self.has_role(role, row) for role in self.id_roles)
        has_item = self.has_role("item", row) or self.has_role("name", row)
        return has_item and (self.has_role("user", row) or self.has_role("order", row))


def format_column_names(names: Iterable[str]) -> str:
    quoted = [repr(name[:40]) for name in names if name]
    return ", ".join(quoted[:_MAX_LISTED_COLUMNS]) + (", ..." if len(quoted) > _MAX_LISTED_COLUMNS else "")


def find_columns_by_name(header: Row, name: str) -> list[int]:
    """Return the indices of the exact matches of `name`, or if there are none, of the normalized matches."""
    if name in header:
        return [index for index, cell in enumerate(header) if cell == name]
    return [index for index, cell in enumerate(header) if normalize_column_name(cell) == normalize_column_name(name)]


def resolve_configured_columns(header: Row, width: int, request: SchemaRequest, label: str) -> dict[str, int | None]:
    """Return the index of each column that a setting names or numbers from 1, with None for the value `none`."""
    indices: dict[str, int | None] = {}
    for role in request.roles:
        configured = request.get_configured_column(role)
        if not configured:
            continue
        is_list = request.roles[role].tie_break is TieBreak.USE_ALL and not find_columns_by_name(header, configured)
        for number, name in enumerate(map(str.strip, configured.split(",") if is_list else [configured])):
            key = f"{role}:{number}" if number else role
            matches = find_columns_by_name(header, name)
            if len(matches) == 1:
                indices[key] = matches[0]
            elif name.isdecimal() and 1 <= int(name) <= width:
                indices[key] = int(name) - 1
            elif configured.lower() == NO_COLUMN and role != "item":
                indices[key] = None
            else:
                setting = format_setting_name(str(request.roles[role].setting_name))
                columns = f"The columns are {format_column_names(header)}" if header else "There is no header"
                raise SettingError(
                    f"{setting}={name!r}, but {label} has {'several columns' if matches else 'no column'} of "
                    f"that name. {columns}; numbers from 1 to {width} name them too."
                )
    return indices


def find_shopify_order_column(header: Row) -> int | None:
    """Return the index of `Name`, the order id of a Shopify export, or None for any other header."""
    names = list(map(normalize_column_name, header))
    is_shopify = "name" in names and ("lineitemsku" in names or "lineitemname" in names)
    return names.index("name") if is_shopify else None


def _rank_words(name: str, role: str) -> NameRank | None:
    """Return the rank of an interaction role's name inside the longer `name`, as in `dim_customer_key`."""
    if role not in _WORD_MATCHED_ROLES or _UNRELATED_WORDS.search(" ".join(tokens := find_name_tokens(name))):
        return None
    ranks = []
    for run in INTERACTION_ROLES[role].find_word_matches(name):
        is_specific = len(run) > 1 or run[0] in ("sku", "uid", "quantity")
        is_head = run[-1] == tokens[-1] or "id" in run or "quantity" in run
        is_line_id = role == "item" and "sku" not in run  # `order_item_id` identifies a line and not an item
        context = {"purchase", "event"} if is_line_id else {*ORDER_TOKENS, "line", "event"}
        if is_specific and is_head and set(filter(is_known_token, tokens)) <= {*run, *context}:
            ranks.append(INTERACTION_ROLES[role].rank_name(" ".join(run)))
    return min(filter(None, ranks), default=None)


def _rank_columns(
    header: Row, rank_name: Callable[[str], NameRank | None], excluded: Collection[int | None]
) -> RankedColumns:
    ranks = {index: rank for index, name in enumerate(header) if index not in excluded and (rank := rank_name(name))}
    return [[index for index in ranks if ranks[index] == rank] for rank in sorted(set(ranks.values()))]


def find_candidates(header: Row, request: SchemaRequest, label: str) -> dict[str, RankedColumns]:
    """Return the candidate columns of each role. Raise InputError if a required role has none."""
    configured = resolve_configured_columns(header, len(header), request, label)
    if request.is_interactions:
        if "item" not in configured and (numbered_names := find_numbered_item_columns(header)):
            evidence = format_column_names(numbered_names[:3])
            raise build_wide_table_error(label, evidence, "If it has that, set item-column")
        if (order_index := find_shopify_order_column(header)) is not None:
            configured.setdefault("order", order_index)
    candidates = {}
    for name, role in request.roles.items():
        if name in configured:
            indices = [index for key in filter_role_keys(configured, name) if (index := configured[key]) is not None]
            candidates[name] = [indices] if indices else []
        else:
            candidates[name] = _rank_columns(header, role.rank_name, configured.values())
            if request.is_interactions and not candidates[name]:
                candidates[name] = _rank_columns(header, partial(_rank_words, role=name), configured.values())
    if request.is_interactions:
        if "name" not in configured:
            candidates["name"] = [group for group in candidates["name"] if not _is_user_name(header, group, candidates)]
        if "item" not in configured:  # as a last resort, the item's name is its id
            candidates["item"] += [group for group in candidates["name"] if not _is_generic_name(header[group[0]])]
        if "status" in configured and configured["status"] is None and "cancelled" not in configured:
            candidates["cancelled"] = []
    missing_roles = [role for role in request.id_roles if not candidates[role]]
    if request.roles is PRODUCT_ROLES:  # the log's ids may identify the id column
        return candidates
    if missing_roles and not (missing_roles == ["user"] and candidates.get("order")):
        raise build_missing_column_error(missing_roles, header, request, label)
    return candidates


def build_missing_column_error(roles: list[str], header: Row, request: SchemaRequest, label: str) -> InputError:
    columns = f"the columns are {format_column_names(header)}."
    if not request.is_interactions:
        hint = f"Name it {' and '.join(SUGGESTED_COLUMN_NAMES[role] for role in roles)}; {columns}"
    elif roles != ["user"]:
        hint = f"Set {' and '.join(f'{role}-column' for role in roles)}; {columns}"
    elif (request.get_configured_column("user") or "").lower() == NO_COLUMN:
        return InputError(f"{label} needs users or orders. Set order-column; {columns}")
    else:
        hint = f"Set user-column; {columns} If one numbers baskets and not customers, set order-column, for the "
        hint += "product page."
    return InputError(f"{label} has no {' or '.join(roles)} column that GRMS knows by name. {hint}")


def build_wide_table_error(label: str, evidence: str, hint: str) -> InputError:
    return InputError(
        f"{label} seems to have one row per order, with the items spread over columns ({evidence}). "
        f"GRMS needs one row per item bought. {hint}."
    )


def find_numbered_item_columns(header: Row) -> list[str]:
    """Return names such as `item2`, if there are several, or if there is one beside an unnumbered `item`."""
    normalized = {name: normalize_column_name(name) for name in header}
    stems = {name: re.sub(r"\d", "", normalized[name]) for name in header}
    numbered = [name for name, stem in stems.items() if stem != normalized[name] and _is_item_name(stem)]
    if len(numbered) == 1 and stems[numbered[0]] not in normalized.values():
        return []
    return numbered


def _is_item_name(name: str) -> bool:
    if tokenize_column_name(name) in (("name",), ("description",), ("barcode",)):
        return False
    return any(INTERACTION_ROLES[role].rank_name(name) for role in ("item", "name"))


def _is_generic_name(name: str) -> bool:
    return normalize_column_name(name) in _GENERIC_NAMES


def _is_user_name(header: Row, group: list[int], candidates: Mapping[str, RankedColumns]) -> bool:
    """Return whether `group` is a column called just `name` that follows the user column and not the item column."""
    if not _is_generic_name(header[group[0]]) or {"user", "item"} <= set(map(normalize_column_name, header)):
        return False
    user_index, item_index = (candidates[role][0][0] if candidates[role] else -1 for role in ("user", "item"))
    return group[0] < item_index or item_index < user_index < group[0]
