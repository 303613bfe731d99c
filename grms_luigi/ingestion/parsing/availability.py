"""Parse the product table's words, flags, quantities and codes as booleans."""

import re
from collections.abc import Mapping

import polars as pl

from grms_luigi.ingestion.cells import ParsedColumn, expand_distinct, format_cell_error
from grms_luigi.ingestion.parsing.counts import parse_counts
from grms_luigi.ingestion.schema.column_names import find_name_tokens, normalize_column_name

UNSPECIFIED_VALUES = ("-", "n/a", "N/A", "NA", "parent")  # a WooCommerce variation may use the stock of its `parent`
VARIANT_ONLY_WORD = "notvisibleindividually"  # Magento shows such a variant on its parent's page
# Only a column about availability holds one of these.
DISTINCTIVE_WORDS = (
    "instock outofstock soldout notstocked discontinued draft archived unpublished hidden deleted "
    "ausverkauft nichtvorratig epuise rupturedestock agotado esaurito esgotado uitverkocht нетвналичии "
    "无货 缺货 售罄 下架"
)
_AVAILABLE_WORDS = (
    "active enabled publish published visible catalog search catalogsearch both live online available instock "
    "lowstock limited limitedavailability backorder onbackorder preorder continue notify allow new onsale aktiv actif "
    "activo auflager vorratig lieferbar enstock disponible disponibile disponivel opvoorraad вналичии "
    "有货 在售 上架 出售中"
)
_UNAVAILABLE_WORDS = (
    f"{DISTINCTIVE_WORDS} {VARIANT_ONLY_WORD} inactive disabled unlisted private pending future trash offline "
    "unavailable notavailable retired deny inaktiv inactif inactivo 仓库中"
)


def _map_words(true_words: str, false_words: str) -> dict[str, bool]:
    return dict.fromkeys(false_words.split(), False) | dict.fromkeys(true_words.split(), True)


_ANSWERS = _map_words(
    "true t yes y x ja oui si sim wahr vrai да 是 有", "false f no n nein non nee nao falsch faux нет none 否 无"
)
_STATES = _map_words(_AVAILABLE_WORDS, _UNAVAILABLE_WORDS)


def parse_flags(text: pl.Series, name: str, role: str, codes: Mapping[str, str]) -> ParsedColumn:
    """Parse the stripped cells of the column `name`, with null for an empty cell. `codes` maps values to words.

    A number is a quantity in a column of stock. Elsewhere it is a code, except for 0 and 1 outside a status column.
    """
    tokens = set(find_name_tokens(name))
    is_status = not tokens.isdisjoint({"status", "state"})
    is_quantity = role == "stock" or (role == "available" and not is_status and "availability" not in name.lower())
    is_date = role == "discontinued" and not tokens.isdisjoint({"stamp", "date"})
    distinct = text.unique().drop_nulls()
    numbers = parse_counts(distinct.str.replace(r"^(\d+)[,.](\d{3})$", "$1$2").str.strip_chars("'+>")).values

    def parse_cell(cell: str, number: float | None) -> tuple[bool | None, str | None]:
        word = normalize_column_name(codes.get(cell.casefold() if number is None else f"{number:g}", cell))
        if word in _ANSWERS:
            return _ANSWERS[word], None
        if word in _STATES:
            return _STATES[word] != (role == "discontinued"), None
        if cell in UNSPECIFIED_VALUES or cell == name:
            return None, None
        if is_date:
            return not re.match("0[-0:. ]*$|0001|1970|9999", cell), None
        if number is None:
            return None, f"of {name} does not say whether the product can be bought"
        if is_quantity or (number in (0, 1) and not is_status):
            return number > 0, None
        return None, f"of {name} is a code" if len(distinct) > 1 else None  # a single code tells no products apart

    schema = {"flag": pl.Boolean, "reason": pl.String}
    parsed = pl.DataFrame(list(map(parse_cell, distinct, numbers, strict=True)), schema, orient="row")
    hint = f". Set product-codes to VALUE=yes,VALUE=no, or product-{role}-column to other columns or none"
    error = format_cell_error("value", pl.lit(distinct), pl.col("reason") + hint)
    return expand_distinct(text, distinct, parsed["flag"], parsed.select(error).to_series())
