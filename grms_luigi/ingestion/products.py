"""Read the shop's product table."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import polars as pl

from grms_luigi.databases.registry import is_database_url
from grms_luigi.errors import InputError, SettingError
from grms_luigi.ingestion.cells import ERROR_COLUMN, NESTED_CELL, ParsedColumn, format_cell_error, strip_cells
from grms_luigi.ingestion.drift import SCAN_BYTES
from grms_luigi.ingestion.formats.detection import read_tables
from grms_luigi.ingestion.formats.tables import RawTable, concatenate_tables, validate_encoding
from grms_luigi.ingestion.parsing.attributes import parse_brands, parse_prices
from grms_luigi.ingestion.parsing.availability import UNSPECIFIED_VALUES, VARIANT_ONLY_WORD
from grms_luigi.ingestion.parsing.ids import parse_ids
from grms_luigi.ingestion.product_columns import ProductColumns
from grms_luigi.ingestion.schema.column_matching import NO_COLUMN, SchemaRequest, format_column_names
from grms_luigi.ingestion.schema.column_names import normalize_column_name, tokenize_column_name
from grms_luigi.ingestion.schema.product_roles import PRODUCT_ROLES
from grms_luigi.ingestion.schema.table_schema import ColumnDescription
from grms_luigi.ingestion.settings import IngestionSettings
from grms_luigi.ingestion.side_tables import open_segments

_MAX_LISTED_ERRORS = 5
_SAMPLE_COUNT = 3
_TEXT_FIELDS = ("name", "category", "brand")
_PLURAL_CATEGORY_NAMES = {"categories", "kategorien", "categorias", "categorieen", "категории"}


class ProductTable(NamedTuple):
    rows: pl.DataFrame  # id, name, parent, category, brand, price, available and boost; one row for each id, by id
    notes: list[str]  # for the run summary
    cell_hashes: list[object]  # they cover every column, in any row order


def read_products(settings: IngestionSettings, sold_items: pl.Series | None = None) -> ProductTable:
    """Read the table that `settings`, a whole `Settings`, names. Its id column is the one that holds `sold_items`."""
    frames = []
    errors = []
    notes = []
    cell_hashes: list[object] = []
    for table, columns in _read_tables(settings, sold_items):
        rows = _ProductParser(table, columns).parse_products()
        indices = rows[ERROR_COLUMN].is_not_null().arg_true()[: settings.max_bad_rows + 1]
        errors += [f"{table.locate_row(index)}: {rows[ERROR_COLUMN][index]}" for index in indices]
        frames.append(rows.filter(pl.col(ERROR_COLUMN).is_null()))
        cell_hashes += [columns.header, pl.DataFrame(columns.cells).hash_rows().sum()]
        names = {role: " and ".join(columns.header[index] for index in columns.indices[role]) for role in PRODUCT_ROLES}
        assignments = (f"{_get_public_name(role)} = {name}" for role, name in names.items() if name)
        notes.append(f"Product columns: {', '.join(assignments)}")
    if len(errors) > settings.max_bad_rows:
        raise InputError(
            f"{errors[0]}. The product table has more malformed rows than max-bad-rows={settings.max_bad_rows}. "
            "Fix them, or raise max-bad-rows to leave those products out."
        )
    if not any(frame["id"].count() for frame in frames):
        source = "the result of products-query" if vars(settings)["products_query"] else vars(settings)["products"]
        raise InputError(f"There are no products with an id in {source}.")
    products = _merge_rows(pl.concat(frames))
    notes = [*dict.fromkeys(notes), f"{len(products):,} products, {products['available'].sum():,} available."]
    if errors:
        notes.append(f"Skipped {len(errors):,} malformed product row(s): {'; '.join(errors[:_MAX_LISTED_ERRORS])}.")
    return ProductTable(products, notes, cell_hashes)


def describe_product_columns(
    settings: IngestionSettings, sold_items: pl.Series | None
) -> tuple[list[ColumnDescription], dict[str, str]]:
    """Return the columns of the product table's first file, and the settings that assign those roles."""
    read_products(settings, sold_items)  # raises the errors of a run
    selections = [columns for _, columns in _read_tables(settings, sold_items)]
    columns = selections[0]
    descriptions = []
    for index, name in enumerate(columns.header):
        samples = columns.cells[index].drop_nulls().unique(maintain_order=True).head(_SAMPLE_COUNT).to_list()
        role = next((_get_public_name(role) for role in PRODUCT_ROLES if index in columns.indices[role]), None)
        descriptions.append(ColumnDescription(name, samples, role, columns.reasons.get(index, "no role matches it")))
    values = {
        str(definition.setting_name): ",".join(map(columns.get_reference, columns.indices[role])) or NO_COLUMN
        for role, definition in PRODUCT_ROLES.items()
    }
    has_one_header = all(other.header == columns.header for other in selections)
    return descriptions, values if has_one_header else {}


def read_product_cells(settings: IngestionSettings, sold_items: pl.Series | None, names: list[str]) -> pl.DataFrame:
    """Return a row for each product and parent: `id`, and the text of each of `names` under its index in `names`.

    An empty cell is filled from the id's other rows, then from its parent's row. Only a name, a category or a brand
    is filled from a sibling's.
    """
    frames = []
    header: list[str] = []
    shared_keys = set()
    for table, columns in _read_tables(settings, sold_items):
        indices = {str(key): index for key, index in enumerate(map(columns.find_column, names)) if index is not None}
        rows = _ProductParser(table, columns).parse_products()
        rows = rows.with_columns(**{key: columns.cells[index] for key, index in indices.items()})
        frames.append(rows.filter(pl.col(ERROR_COLUMN).is_null()).select("parent", *indices, id="key"))
        header += columns.header
        shared_keys |= {key for key in indices for role in _TEXT_FIELDS if indices[key] in columns.indices[role]}
    rows = pl.concat(frames, how="diagonal")
    keys = list(map(str, range(len(names))))
    for key, name in zip(keys, names, strict=True):
        if key not in rows or (rows[key] == NESTED_CELL).any():
            raise SettingError(
                f"product-columns names {name!r}, but the product table has no such column of text or numbers. "
                f"Its columns are {format_column_names(dict.fromkeys(header))}."
            )
    rows = rows.sort(pl.sum_horizontal(pl.col(keys).is_null()), *keys, "parent")
    products = rows.drop_nulls("id").group_by("id").agg(pl.all().drop_nulls().first())
    groups = rows.drop_nulls("parent").group_by("parent").agg(pl.col(keys).drop_nulls().first())
    products = products.join(products, left_on="parent", right_on="id", how="left", suffix=":parent")
    products = products.join(groups, "parent", "left", suffix=":sibling")
    cells = (pl.coalesce(key, f"{key}:parent", f"{key}:sibling" if key in shared_keys else None) for key in keys)
    unlisted_parents = groups.rename({"parent": "id"}).join(products, "id", "anti")
    return pl.concat([products.select("id", *cells), unlisted_parents]).sort("id")


def _get_public_name(role: str) -> str:
    return "id" if role == "item" else role


def _read_tables(
    settings: IngestionSettings, sold_items: pl.Series | None
) -> Iterator[tuple[RawTable, ProductColumns]]:
    """Yield all the rows of the files that share a header, with their selected columns."""
    source, query = settings.get_values("products", "products_query").values()
    if is_database_url(source) != bool(query):
        raise SettingError("To read products from a database, set both products, to its URL, and products-query.")
    request = SchemaRequest(settings, roles=PRODUCT_ROLES)
    with open_segments(source, query, request) as segments:
        groups = defaultdict(list)
        for segment in segments:
            header = tuple(segment.schema.header)
            groups[header, len(header) or segment.schema.max_field_count].append(segment)
        for (_, width), group in groups.items():
            keys = {f"any:{index}": index for index in range(width)}
            parts = [part for segment in group for part in read_tables(segment.with_columns(keys), SCAN_BYTES)]
            if not parts:
                continue
            parts = [replace(part, rows=pl.DataFrame(map(_convert_to_text, part.rows))) for part in parts]
            table = concatenate_tables(parts)
            schema = group[0].schema
            columns = ProductColumns([table.rows[key] for key in keys], schema, request, group[0].label)
            columns.select_columns(sold_items)
            id_column = pl.col(f"any:{columns.indices['item'][0]}")
            parts = [replace(part, rows=part.rows.with_columns(item=id_column)) for part in parts]
            yield concatenate_tables([validate_encoding(part, schema) for part in parts]), columns


def _convert_to_text(cells: pl.Series) -> pl.Series:
    """Return stripped text. Unused columns may have any type, so a value with no text form is only marked."""
    if cells.name == ERROR_COLUMN:
        return cells
    try:
        text = strip_cells(cells)
        return parse_ids(cells, "item").values.fill_null(text).alias(cells.name) if cells.dtype.is_float() else text
    except InputError:
        return cells.is_not_null().replace_strict({True: NESTED_CELL, False: None}, return_dtype=pl.String)


class _ProductParser:
    def __init__(self, table: RawTable, columns: ProductColumns) -> None:
        self._columns = columns
        self._nulls = pl.Series(dtype=pl.String).clear(table.rows.height)
        self._errors = [table.rows.get_column(ERROR_COLUMN, default=self._nulls)]

    def parse_products(self) -> pl.DataFrame:
        """Return a row for each of the table's. `listed` and `stocked` are null where no cell decides them."""
        columns = self._columns
        id_index = columns.indices["item"][0]
        ids = self._record_errors(columns.parse_ids(id_index))
        database_ids = [
            columns.parse_ids(index).values
            for index in columns.id_indices
            if normalize_column_name(columns.names[index]) == "id"
        ]
        # WooCommerce refers to a parent without a SKU as `id:12`.
        keys = ids.fill_null("id:" + database_ids[0]) if database_ids else ids
        parents = self._resolve_parents(ids, keys, database_ids)
        status_flags = self._parse_flags("status", is_variant=parents.is_not_null())
        is_discontinued = pl.max_horizontal(self._parse_flags("discontinued"))
        names = self._get_text("name").str.normalize("NFC").str.replace_all(r"\p{Zs}", " ")
        rows = pl.DataFrame({"id": ids, "key": keys, "name": names, "parent": parents})
        rows = rows.with_columns(
            category=self._parse_categories(),
            brand=parse_brands(self._get_cells("brand")),
            price=parse_prices(self._get_cells("price"), prefers_decimal_comma=columns.prefers_decimal_comma),
            listed=pl.min_horizontal(*status_flags, ~is_discontinued),
            stocked=self._compute_in_stock(),
            boost=self._parse_boosts(),
        )
        rows = rows.with_columns(pl.coalesce(map(pl.lit, self._errors)).alias(ERROR_COLUMN))
        is_repeated_header = pl.col("id").eq_missing(columns.header[id_index])
        return rows.with_columns(pl.when(~is_repeated_header).then(pl.all()).name.keep())

    def _record_errors(self, parsed: ParsedColumn) -> pl.Series:
        if parsed.errors is not None:
            self._errors.append(parsed.errors)
        return parsed.values

    def _get_cells(self, role: str) -> pl.Series:
        return next((self._columns.cells[index] for index in self._columns.indices[role]), self._nulls)

    def _get_text(self, role: str) -> pl.Series:
        text = self._get_cells(role)
        error = pl.when(pl.lit(text) == NESTED_CELL).then(pl.lit(f"the {role} is neither text nor a number"))
        return self._record_errors(ParsedColumn(text, pl.select(error).to_series()))

    def _resolve_parents(self, ids: pl.Series, keys: pl.Series, database_ids: list[pl.Series]) -> pl.Series:
        """Return each row's parent. A parent that has a row of its own is identified by that row's key."""
        columns = self._columns
        other_ids = [columns.parse_ids(index).values for index in columns.id_indices]
        # Magento's parent lists its variants, as in `sku=A,size=S|sku=B,size=M`.
        variant_ids = self._get_text("variants").str.extract_all(r"(?:^|[|,])sku=[^,|]+")
        links = pl.DataFrame({"variant": variant_ids, "key": keys}).explode("variant", empty_as_null=True).drop_nulls()
        links = links.group_by(pl.col("variant").str.replace("^.?sku=", "")).agg(pl.min("key"))
        parents = self._nulls
        for variant_ids in other_ids if len(links) else ():
            parents = parents.fill_null(variant_ids.replace_strict(links["variant"], links["key"], default=None))
        if not columns.indices["parent"]:
            return parents
        index = columns.indices["parent"][0]
        parents = self._record_errors(columns.parse_ids(index)).fill_null(parents)
        if index in columns.id_indices:  # an id that the variants share, and that refers to no row
            return parents
        if not (ids == "0").any():
            parents = parents.replace("0", None)
        if not parents.count():
            return parents
        aliases = [*("id:" + database_id for database_id in database_ids), *other_ids, ids]
        if "id" in tokenize_column_name(columns.names[index]):
            aliases = database_ids + aliases
        mapping = pl.concat(pl.DataFrame({"alias": alias, "key": keys}) for alias in aliases)
        mapping = mapping.drop_nulls().unique("alias", keep="first")
        return parents.replace(mapping["alias"], mapping["key"])

    def _parse_categories(self) -> pl.Series:
        """Of a list such as `Hats, Sale` in a column with a plural name, keep the first."""
        cells = self._get_text("category")
        names = [normalize_column_name(self._columns.names[index]) for index in self._columns.indices["category"]]
        if _PLURAL_CATEGORY_NAMES.intersection(names):
            cells = cells.str.extract(r"^((?:\\,|[^,])+)").str.replace_all(r"\,", ",", literal=True)
        return cells.replace(["Uncategorized", "Uncategorised"], None)

    def _parse_flags(self, role: str, is_variant: pl.Series | None = None) -> list[pl.Expr]:
        """Return each column of `role` as booleans, after a column of nulls."""
        results = [pl.lit(self._nulls.cast(pl.Boolean))]
        for index in self._columns.indices[role]:
            flags = pl.lit(self._record_errors(self._columns.parse_flags(index, role)))
            if is_variant is not None:
                words = self._columns.cells[index].replace(self._columns.get_codes(index, role))
                is_variant_only = words.str.to_lowercase().str.replace_all(" ", "").eq_missing(VARIANT_ONLY_WORD)
                flags = pl.when(pl.lit(~(is_variant & is_variant_only))).then(flags)
            results.append(flags)
        return results

    def _compute_in_stock(self) -> pl.Expr:
        """Treat zero stock as unavailable only where the shop tracks stock and takes no backorders."""
        is_exempt = pl.max_horizontal(self._parse_flags("backorders"))
        if self._columns.indices["tracker"]:
            tracker = self._get_text("tracker").str.to_lowercase()
            is_exempt |= pl.lit(tracker.is_in(["0", "false", "n", "no", "none"]).fill_null(True))
        has_stock = pl.max_horizontal(self._parse_flags("stock")) | is_exempt.fill_null(False)
        return pl.min_horizontal(has_stock, *self._parse_flags("available"))

    def _parse_boosts(self) -> pl.Series:
        text = self._get_text("boost")
        boosts = text.str.replace(",", ".").cast(pl.Float64, strict=False)
        is_valid = (boosts.is_finite() & (boosts >= 0)).fill_null(False)
        error = format_cell_error("boost", pl.lit(text), "is not a number from 0 up")
        errors = pl.select(pl.when(~is_valid & ~text.is_in(UNSPECIFIED_VALUES)).then(error)).to_series()
        return self._record_errors(ParsedColumn(boosts, errors))


def _merge_rows(rows: pl.DataFrame) -> pl.DataFrame:
    """Return one row for each id, which may have one per warehouse or language. An empty cell overrules nothing."""
    inherited = [pl.col("parent").min(), pl.col("listed").max(), pl.col("stocked").max()]
    rows = rows.with_columns(map(_unify_spellings, rows.select("category", "brand")))
    rows = rows.with_columns(is_complete=pl.col("stocked").is_not_null())
    rows = rows.with_columns(
        pl.coalesce(value.meta.output_name(), pl.when(pl.col("key").is_not_null()).then(value.over("key")))
        for value in inherited
    )
    rows = _merge_variant_groups(rows).drop_nulls("id").sort(~pl.col("is_complete"), *_TEXT_FIELDS)
    text_fields = pl.col(_TEXT_FIELDS).drop_nulls().first()
    merged = rows.group_by("id").agg(text_fields, pl.min("parent", "price"), pl.max("available", "boost"))
    boost = pl.col("boost").fill_null(1.0)
    return merged.select("id", "name", "parent", "category", "brand", "price", "available", boost).sort("id")


def _unify_spellings(labels: pl.Series) -> pl.Series:
    """Give the labels that differ only in case, spacing, Unicode form or a final period one spelling."""
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    keys = {}
    for label, count in labels.drop_nulls().value_counts().rows():
        keys[label] = "".join(unicodedata.normalize("NFKC", label).casefold().split()).removesuffix(".")
        spellings[keys[label]][" ".join(unicodedata.normalize("NFC", label).split())] += count
    best_spellings = {key: max(sorted(counts), key=counts.__getitem__) for key, counts in spellings.items()}
    return labels.replace({label: best_spellings[key] for label, key in keys.items()}) if keys else labels


def _merge_variant_groups(rows: pl.DataFrame) -> pl.DataFrame:
    """Fill each variant's missing fields from its parent or a sibling: Shopify writes them only on the first row.

    A parent that has a row belongs to its own group, and is in stock while any of its variants is.
    """
    is_parent = pl.col("key").is_in(pl.col("parent").implode()).fill_null(False)
    rows = rows.with_columns(is_parent=is_parent, parent=pl.coalesce("parent", pl.when(is_parent).then("key")))
    is_first_row = pl.col("name").is_not_null() & pl.col("name").has_nulls() & ~pl.col("is_parent").any()
    is_variant = ~pl.col("is_parent") & (pl.col("key").is_not_null() | pl.col("stocked").is_not_null())
    is_listed = pl.col("listed").fill_null(True)
    is_stocked = pl.col("stocked").fill_null(True)
    parent_first = pl.col(_TEXT_FIELDS).sort_by(~pl.col("is_parent"), *_TEXT_FIELDS)
    group_fields = [
        parent_first.drop_nulls().first().name.prefix("group_"),
        pl.col("listed").filter(pl.col("is_parent") | is_first_row).max().alias("group_listed"),
        (pl.col("stocked") & is_listed).filter(is_variant).max().alias("group_stocked"),
        (pl.col("stocked").is_null() & is_listed & is_variant).any().alias("has_unspecified_stock"),
    ]
    groups = rows.drop_nulls("parent").group_by("parent").agg(group_fields)
    is_group_stocked = pl.col("group_stocked").fill_null(is_stocked) | (pl.col("has_unspecified_stock") & is_stocked)
    is_stocked = pl.when("is_parent").then(is_group_stocked).otherwise(is_stocked)
    return rows.join(groups, "parent", "left").with_columns(
        *(pl.coalesce(name, f"group_{name}") for name in _TEXT_FIELDS),
        available=is_listed & pl.col("group_listed").fill_null(True) & is_stocked,
    )
