"""Select the columns of a product table, from their names and all their values."""

import re
from collections import defaultdict

import polars as pl

from grms_luigi.errors import InputError
from grms_luigi.ingestion.cells import NESTED_CELL, ParsedColumn
from grms_luigi.ingestion.parsing.availability import DISTINCTIVE_WORDS, parse_flags
from grms_luigi.ingestion.parsing.ids import INTEGER_PATTERN, parse_ids, strip_float_suffix
from grms_luigi.ingestion.schema.column_matching import (
    SchemaRequest,
    find_columns_by_name,
    format_column_names,
    resolve_configured_columns,
)
from grms_luigi.ingestion.schema.column_names import find_name_tokens, normalize_column_name, tokenize_column_name
from grms_luigi.ingestion.schema.product_roles import PRODUCT_ROLES
from grms_luigi.ingestion.schema.roles import TieBreak, get_role_name
from grms_luigi.ingestion.schema.table_schema import TableSchema
from grms_luigi.ingestion.schema.vendors import PRODUCT_TYPE_PATTERN, WOOCOMMERCE_PRODUCTS, find_vendor
from grms_luigi.ingestion.settings import parse_value_mapping

_ROLES_BY_TOKEN = {"stock": "stock", "available": "available", "published": "status", "visibility": "status"}
_ROLES_BY_TOKEN |= dict.fromkeys(("discontinued", "soldout", "outofstock"), "discontinued")
_ROLES_BY_TOKEN["onsale"] = "available"  # never certain: it also means discounted
_STOCK_ROLES = ("stock", "available")
_LISTING_ROLES = ("status", "discontinued")
_MAX_CATEGORICAL_VALUES = 20
_PATTERN_SAMPLE_SIZE = 1000
_DATE_PATTERN = r"^(1[5-9]|20)\d\d\b|\D(19|20)\d\d$"
_WORDS_REASON = "the words of its name, and its values"
# Beside these words, a role's word keeps its meaning, as in `available_for_sale`.
_NEUTRAL_WORDS = re.compile(
    "is|product|item|variant|sku|current(ly)?|total|now|left|quantity|units|count|level|status|for|purchase|stamp"
    "|web|site|website|warehouse|soft|bool|yn|ind|stock|available|published|visibility|discontinued|soldout|outofstock"
)
# With one of these, the name is about another quantity or entity, as in `min_stock`.
_UNRELATED_WORDS = re.compile(
    r"\b(m(in|ax)(imum)?|low|out|un|not|non|by|id|code|number|date|time|order|user|paid|tax|map|day)s?\b|safety|reorder|"
    "threshold|alert|notif|config|manage|track|backorder|incoming|commit|reserv|price|cost|value|photo|image|locat"
    "|size|colou?r|only|review|ship|supplier|vendor|opening|initial|target|length|lenght|stamp$"
)


class ProductColumns:
    """The column indices of each role, best first, with the reason for each choice."""

    def __init__(self, cells: list[pl.Series], schema: TableSchema, request: SchemaRequest, label: str) -> None:
        self.cells = cells  # stripped text, by column index
        self.header = schema.header or [str(index + 1) for index in range(len(cells))]
        self.indices: dict[str, list[int]] = defaultdict(list)
        self.reasons: dict[int, str] = {}
        self.prefers_decimal_comma = schema.prefers_decimal_comma
        self._label = label
        self._codes = parse_value_mapping(vars(request.settings)["product_codes"] or "")
        self._type_index = next(
            (index for index in range(len(cells)) if self._matches_mostly(index, PRODUCT_TYPE_PATTERN)), None
        )
        self.names = self._translate_header()
        self._vendor = find_vendor(self.names) or (None if self._type_index is None else WOOCOMMERCE_PRODUCTS)
        self.id_indices = self._rank_columns("item") if schema.header else [schema.columns["item"]]
        configured = resolve_configured_columns(schema.header, len(cells), request, label)
        self._configured_roles = set(map(get_role_name, configured))
        for key, index in configured.items():
            if index is not None:
                self._assign_role(get_role_name(key), index, "a setting names it")

    def select_columns(self, sold_items: pl.Series | None) -> None:
        for role, definition in PRODUCT_ROLES.items():
            if role != "item" and role not in self._configured_roles:
                indices = [index for index in self._rank_columns(role) if self._is_usable(role, index)]
                is_list = definition.tie_break is TieBreak.USE_ALL and role != "stock"
                for index in indices if is_list else indices[:1]:
                    self._assign_role(role, index, "its name")
        if not self.indices["item"]:
            self._select_id_column(sold_items)
        if self._is_open("parent") and (group_indices := list(filter(self._is_group_id, self.id_indices))):
            self._assign_role("parent", group_indices[0], "its name, and variants share it")
        for role in ("category", "name"):
            indices = [index for index in self._list_unused() if role in find_name_tokens(self.names[index])]
            indices = [index for index in indices if role == "category" or self._is_free_text(index)]
            if indices and self._is_open(role):
                self._assign_role(role, indices[0], "a word in its name")
        self._select_availability_columns()
        self._check_unknown_language()

    def parse_ids(self, index: int) -> ParsedColumn:
        """Parse a column of ids. Names get their options, as in a log without ids: Shopify's `Tee - M / Red`."""
        options = [pl.lit(self.cells[option_index]) for option_index in self.indices["option"]]
        if options and index in self.indices["name"]:
            variant = pl.concat_str(*options, separator=" / ", ignore_nulls=True)
            title = pl.lit(self.cells[index]).forward_fill()
            name = pl.when(variant == "Default Title").then(title).when(variant != "").then(title + " - " + variant)
            return ParsedColumn(pl.select(name).to_series())
        parsed = parse_ids(self.cells[index], "item")
        ids = parsed.values.str.replace(r"^'(\d)", "$1")  # Shopify's prefix keeps a spreadsheet from parsing a number
        is_integer = ids.filter(ids != self.header[index]).str.contains(INTEGER_PATTERN).all()
        return ParsedColumn(strip_float_suffix(ids) if is_integer else ids, parsed.errors)

    def parse_flags(self, index: int, role: str) -> ParsedColumn:
        return parse_flags(self.cells[index], self.header[index], role, self.get_codes(index, role))

    def get_codes(self, index: int, role: str) -> dict[str, str]:
        """Return the word for each code of a column. `product-codes` has `VALUE=WORD` and `COLUMN:VALUE=WORD`."""
        name = self.names[index]
        vendor_codes = self._vendor.codes if self._vendor else {}
        codes = dict(vendor_codes.get("published" if tokenize_column_name(name) == ("published",) else "", {}))
        codes |= vendor_codes.get(normalize_column_name(name), {})
        for key, word in sorted(self._codes.items(), key=lambda entry: ":" in entry[0]):
            column_name, _, value = key.rpartition(":")
            is_named = normalize_column_name(column_name) == normalize_column_name(self.header[index])
            if is_named if column_name else (role != "stock" or not value.isdecimal()):
                codes[value.strip()] = word
        return codes

    def find_column(self, name: str) -> int | None:
        """Return the index of the column called `name`, or else of the one that has the role `name`."""
        return next(iter(find_columns_by_name(self.header, name) or self.indices[name]), None)

    def get_reference(self, index: int) -> str:
        """Return the column's name, or its number if a setting could not hold the name."""
        name = self.header[index]
        return name if name and "," not in name and self.header.count(name) == 1 else str(index + 1)

    def _assign_role(self, role: str, index: int, reason: str) -> None:
        self.indices[role].append(index)
        self.reasons[index] = reason if self.names[index] == self.header[index] else "its position in the export"

    def _is_open(self, *roles: str) -> bool:
        return not any(self.indices[role] or role in self._configured_roles for role in roles)

    def _rank_columns(self, role: str) -> list[int]:
        ranks = {index: rank for index, name in enumerate(self.names) if (rank := PRODUCT_ROLES[role].rank_name(name))}
        return sorted(ranks, key=ranks.__getitem__)

    def _is_usable(self, role: str, index: int) -> bool:
        if role in ("category", "price", "brand") and (index == self._type_index or not self.cells[index].count()):
            return False
        if role in ("status", "available") and self._matches_mostly(index, _DATE_PATTERN):  # a book's `Published`
            return False
        return index not in self.reasons or (role == "name" and index in self.indices["item"])

    def _list_unused(self, *, include_unrelated: bool = False) -> list[int]:
        """Return the named columns with flat values and no role."""
        return [
            index
            for index, cells in enumerate(self.cells)
            if index not in (*self.reasons, *self.id_indices, self._type_index)
            and cells.count()
            and not (cells == NESTED_CELL).any()
            and not re.fullmatch(r"(?i)|unnamed: \d+|index", self.names[index])
            and (include_unrelated or not _UNRELATED_WORDS.search(" ".join(self._get_tokens(index))))
        ]

    def _get_tokens(self, index: int) -> tuple[str, ...]:
        name = re.sub(r"(?i)\((not editable|0/1)\)", "", self.names[index])
        if "onsale" in tokenize_column_name(name):
            return ("onsale",)
        return find_name_tokens(re.sub("(?i)current.quantity", "current stock", name))

    def _matches_mostly(self, index: int, pattern: str) -> bool:
        cells = self.cells[index].drop_nulls().head(_PATTERN_SAMPLE_SIZE)
        return 10 * cells.str.contains(pattern).sum() > 8 * len(cells)

    def _is_free_text(self, index: int) -> bool:
        cells = self.cells[index].drop_nulls()
        return 10 * cells.filter(cells.str.contains(r"\p{L}") & ~cells.str.contains("://")).n_unique() > 8 * len(cells)

    def _translate_header(self) -> list[str]:
        """Return the header, with English names for a whole WooCommerce export in another language."""
        names = list(self.header)
        if self._type_index is None or "published" in map(normalize_column_name, names):
            return names
        order = WOOCOMMERCE_PRODUCTS.column_order.split()
        for start in range(len(names) - len(order) + 1):
            anchors = [(self.cells[start + order.index(name)], words) for name, words in WOOCOMMERCE_PRODUCTS.anchors]
            if all(cells.count() and cells.is_in(words.split()).all() for cells, words in anchors):
                for index, name in enumerate(order, start):
                    names[index] = name
        return names

    def _select_id_column(self, sold_items: pl.Series | None) -> None:
        """Select the column with the most `sold_items`, or else the best by name that has half the most ids."""
        match_counts = {}
        if sold_items is not None:
            unnamed = self._list_unused(include_unrelated=True)
            max_id_count = max(self.cells[index].n_unique() for index in (*self.id_indices, *unnamed, 0))
            unnamed = [index for index in unnamed if 2 * self.cells[index].n_unique() >= max_id_count]
            for index in (*self.id_indices, *self.indices["name"], *unnamed):
                ids = strip_float_suffix(self.cells[index]) if index in unnamed else self.parse_ids(index).values
                count = ids.unique().is_in(sold_items.implode()).sum()
                # Row numbers match integer ids by chance, so a column with an unknown name must match twice as many.
                match_counts[index] = count / 2 if index in unnamed else count
        if any(match_counts.values()):
            index = max(match_counts, key=match_counts.__getitem__)
            rivals = [other for other, count in match_counts.items() if count == match_counts[index]]
            if index in unnamed and any(not self.cells[other].equals(self.cells[index]) for other in rivals):
                names = format_column_names(self.header[other] for other in rivals)
                raise InputError(f"In {self._label}, each of {names} holds the log's ids. Set product-id-column.")
            if sold_items is not None and self.header[index] in sold_items and index in unnamed:
                raise InputError(f"{self._label} has several columns and no header. Add one, with sku for the ids.")
            self._assign_role("item", index, "it holds the log's item ids")
            return
        id_counts = {index: self.cells[index].drop_nulls().n_unique() for index in self.id_indices}
        if not id_counts:
            raise InputError(
                f"{self._label} has no id column: none has a known name or holds the log's item ids. "
                f"Set product-id-column; the columns are {format_column_names(self.header)}."
            )
        index = next(index for index, count in id_counts.items() if 2 * count >= max(id_counts.values()))
        self._assign_role("item", index, "its name")

    def _is_group_id(self, index: int) -> bool:
        tokens = tokenize_column_name(self.names[index])
        is_shared = tokens == ("id", "product") and self.cells[index].drop_nulls().is_duplicated().any()
        return index not in self.reasons and (tokens == ("handle",) or is_shared)

    def _select_availability_columns(self) -> None:
        """Use the columns that certainly say whether a product can be bought, and stop at one that may."""
        uncertain_roles = {}
        for index in self._list_unused():
            tokens = self._get_tokens(index)
            named_role = next((_ROLES_BY_TOKEN[token] for token in tokens if token in _ROLES_BY_TOKEN), None)
            role = named_role or "status"
            is_neutral = all(map(_NEUTRAL_WORDS.fullmatch, tokens))
            # In `gift_wrap_available`, the role's word describes something other than the product.
            is_leading = next((token for token in tokens if token != "is"), None) in _ROLES_BY_TOKEN
            has_role_name = bool(named_role) and (is_neutral or is_leading or role in ("stock", "discontinued"))
            values = self.cells[index].drop_nulls().unique(maintain_order=True).head(_MAX_CATEGORICAL_VALUES)
            has_role_word = any(normalize_column_name(value) in DISTINCTIVE_WORDS.split() for value in values)
            has_role_word &= has_role_name or not any(map(str.isdecimal, values))  # it may count something else
            is_settled = role in self._configured_roles or (role == "stock" and bool(self.indices[role]))
            if is_settled or not (has_role_name or has_role_word):
                continue
            flags, errors = self.parse_flags(index, role)
            if errors is not None and 2 * errors.count() > self.cells[index].count() and not is_neutral:
                continue
            if has_role_word and errors is None:
                self._assign_role(role, index, "its values")
            elif has_role_name and is_neutral and flags.count() and role != "stock":
                self._assign_role(role, index, _WORDS_REASON)
            elif has_role_word or (is_neutral and flags.count()) or (flags == (role == "discontinued")).any():
                uncertain_roles[index] = role
        for index, role in uncertain_roles.items():
            is_only_candidate = list(uncertain_roles.values()).count(role) == 1
            is_neutral = all(map(_NEUTRAL_WORDS.fullmatch, self._get_tokens(index)))
            if role == "stock" and is_only_candidate and is_neutral and self._is_open(role):
                self._assign_role(role, index, _WORDS_REASON)
            elif self._is_open(*(_STOCK_ROLES if role in _STOCK_ROLES else [role])):
                raise self._build_uncertain_error(index, role)

    def _check_unknown_language(self) -> None:
        """Stop at a column of flags or quantities if the header's language is unknown: it may be the stock."""
        unused = [index for index in self._list_unused() if not tokenize_column_name(self.names[index])]
        open_roles = [roles[0] for roles in (_STOCK_ROLES, _LISTING_ROLES) if self._is_open(*roles)]
        is_translated = self._vendor is WOOCOMMERCE_PRODUCTS and "name" not in map(normalize_column_name, self.names)
        is_unknown = len(open_roles) == 2 and self._is_open("name") and any(map(self._is_free_text, unused))
        for index in unused if open_roles and (is_translated or is_unknown) else ():
            if self._get_tokens(index)[:1] != ("is",) and not self._is_free_text(index):
                flags, errors = self.parse_flags(index, "stock")
                if errors is None and flags.any() and not flags.all():
                    raise self._build_uncertain_error(index, open_roles[0])

    def _build_uncertain_error(self, index: int, role: str) -> InputError:
        samples = ", ".join(self.cells[index].drop_nulls().unique(maintain_order=True).head(4))
        return InputError(
            f"In {self._label}, the column {self.header[index]!r} may say which products can be bought: it holds "
            f"{samples}. Set product-{role}-column to the columns that do, or to none."
        )
