"""The roles that a column can have, and the column names that suggest each role.

A role lists name patterns, best first, and `|` separates patterns of equal rank. In a pattern, `a/b` is either token
and `a?` is optional. `amount`, `total` and `value` are not count names, because they often hold money.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from functools import cached_property
from itertools import combinations, product
from typing import NamedTuple, override

from grms_luigi.ingestion.schema.column_names import (
    find_name_tokens,
    has_fillers,
    normalize_column_name,
    tokenize_column_name,
)


class Disqualifier(StrEnum):
    """A property of a column's values that rules out a role. The value completes "The column X is ..."."""

    EMPTY = "empty"
    MOSTLY_EMPTY = "mostly empty"
    INCOMPLETE = "empty on rows where another column is filled"
    CONSTANT = "constant"
    LINE_NUMBER = "a line number"


class TieBreak(Enum):
    """What to do when several columns match a role equally well."""

    USE_FIRST = auto()
    USE_ALL = auto()
    USE_NONE = auto()
    FAIL = auto()


class NameRank(NamedTuple):
    """How well a name matches a role. Lower is better."""

    pattern_index: int
    has_fillers: bool


@dataclass(frozen=True)
class Role:
    name_patterns: list[str]
    setting_name: str | None = None  # the setting that names the column
    disqualifiers: tuple[Disqualifier, ...] = ()
    tie_break: TieBreak = TieBreak.USE_FIRST

    @cached_property
    def _pattern_indices(self) -> dict[tuple[str, ...], int]:
        indices: dict[tuple[str, ...], int] = {}
        for index, patterns in enumerate(self.name_patterns):
            for pattern in patterns.split("|"):
                alternatives = [term.replace("?", "/").split("/") for term in pattern.split()]
                for tokens in product(*alternatives):
                    indices.setdefault(tuple(sorted(filter(None, tokens))), index)
        return indices

    def rank_name(self, name: str) -> NameRank | None:
        """Return the rank of the column name `name`, or None if it does not suggest this role."""
        tokens = tokenize_column_name(name)
        if not tokens or tokens not in self._pattern_indices:
            return None
        return NameRank(self._pattern_indices[tokens], has_fillers(name))

    def find_word_matches(self, name: str) -> Iterator[tuple[str, ...]]:
        """Yield each run of adjacent tokens in `name` that matches a pattern. Only the values can confirm the role."""
        tokens = find_name_tokens(name)
        runs = (tokens[start:end] for start, end in combinations(range(len(tokens) + 1), 2))
        return (run for run in runs if tuple(sorted(run)) in self._pattern_indices)

    def matches_words(self, name: str) -> bool:
        return any(self.find_word_matches(name))


class AttributeRole(Role):
    """An optional feature of an item, whose cells never make a row malformed.

    Its patterns are regular expressions for a normalized name, so that their words affect no other role.
    """

    @override
    def rank_name(self, name: str) -> NameRank | None:
        normalized = normalize_column_name(name)
        indices = (index for index, pattern in enumerate(self.name_patterns) if re.fullmatch(pattern, normalized))
        return next((NameRank(index, has_fillers=False) for index in indices), None)


_OF_ITEM = "(line)?(product|item|variant|sku|goods|商品|产品)?"
_PRICE = "(price|preis|prix|precio|prezzo|preco|prijs|цена|价格|售价|価格)"
_CURRENCY = "(usd|eur|gbp|cny|rmb|jpy|inr|cad|aud|元|円)?"
ATTRIBUTE_PATTERNS = {
    "price": [
        f"{_OF_ITEM}(unit(sale|selling)?price(tax[ie][nx]cl)?|price(perunit|each)|(einzel|stuck)preis|prixunitaire"
        f"|(precio|prezzo|preco)unitario|单价|単価){_CURRENCY}",
        f"{_OF_ITEM}{_PRICE}{_CURRENCY}",
        f"{_OF_ITEM}(regular|regularer|retail|list|base|selling){_PRICE}{_CURRENCY}",
        f"{_OF_ITEM}sales?price{_CURRENCY}",
    ],
    "brand": [
        f"{_OF_ITEM}(brands?|marke|marque|marca|merk|бренд|品牌|ブランド)(name|名称|名)?",
        f"{_OF_ITEM}(manufacturer|hersteller|fabricante?|производитель|vendor)(name)?",
        f"{_OF_ITEM}(id)?(brand|manufacturer|品牌)(id|code|编号)?",
    ],
}
_LINE_TOTAL_PATTERN = (
    "(line|lineitem|row|item)(sub)?(total|amount)(price)?|(product)?(net)?revenue|extendedprice|salesamount"
    "|商品(金额|总价)"
)
TOTAL_NAME_PATTERN = "total|amount|revenue|extended|金额|总价"  # such a price column is divided by the count
ID_TOKENS = "id/number/code"
_ITEM_PREFIX = "line? product/item?"
ORDER_TOKENS = ("order", "purchase", "invoice", "transaction")
_EMAIL = "user/visitor/order? email"
_USERS = [
    "user unique id",
    f"user {ID_TOKENS} | uid",
    "user",
    "user? username",
    _EMAIL,
    f"visitor {ID_TOKENS} | user code id",
    "user name",
]
ITEM_ID_PATTERNS = [
    f"{_ITEM_PREFIX} sku {ID_TOKENS}? | sku sku | gid | iid",
    "product id",
    "line? product number/code | line item number/code",
    "item id",
    "item number/code",
]
VARIANT_PATTERNS = [f"{_ITEM_PREFIX} variant sku", f"{_ITEM_PREFIX} variant id"]
ITEM_PATTERNS = [
    *ITEM_ID_PATTERNS,
    "product | item",
    f"{_ITEM_PREFIX} barcode",
    f"ware {ID_TOKENS}",
    *VARIANT_PATTERNS,
    "products",
]
NAME_PATTERNS = ["order? line? product/item/ware name", "product/item description", "description", "name"]
_EMPTY = (Disqualifier.EMPTY, Disqualifier.MOSTLY_EMPTY)

# Earlier roles select their columns first. The keys are also stored in run summaries, under `account.columns`.
INTERACTION_ROLES = {
    "user": Role(_USERS, "user_column", (*_EMPTY, Disqualifier.CONSTANT), TieBreak.FAIL),
    "item": Role(ITEM_PATTERNS, "item_column", tuple(Disqualifier), TieBreak.FAIL),
    "count": Role(
        [
            f"{_ITEM_PREFIX} net quantity",
            f"order/purchase? {_ITEM_PREFIX} quantity",
            "purchase? count",
            "purchase? units | purchase products | product? num",
        ],
        "count_column",
        tie_break=TieBreak.FAIL,
    ),
    "time": Role(
        [
            *(f"{order} created? {unit}" for order in ORDER_TOKENS for unit in ("stamp", "date", "time")),
            "created/event? stamp",
            "created/event date",
            "created/event time",
            "date",
            "time",
            "order? paid stamp/date/time",
        ],
        "time_column",
        (Disqualifier.EMPTY, Disqualifier.INCOMPLETE),
        TieBreak.FAIL,
    ),
    "order": Role(
        [
            "purchase? order id",
            f"purchase? order {ID_TOKENS}/num",
            f"invoice {ID_TOKENS}/num",
            f"transaction/purchase/increment {ID_TOKENS}/num",
            "order | invoice | transaction",
        ],
        "order_column",
        _EMPTY,
    ),
    "name": Role(NAME_PATTERNS, "name_column", tie_break=TieBreak.USE_NONE),
    "event": Role(["user? event type/name/code", "user? event"], "event_column", tie_break=TieBreak.FAIL),
    "status": Role(
        [
            "order/transaction/invoice/purchase? line? item? paid/refunded/returned? status | order/current state",
            "order? status id/code",
        ],
        "status_column",
        tie_break=TieBreak.USE_ALL,
    ),
    "cancelled": Role(
        ["order? cancelled stamp/date/time? | order/line/item? is cancelled/refunded/returned"],
        "cancelled_column",
        tie_break=TieBreak.USE_ALL,
    ),
    "refunded": Role([f"{_ITEM_PREFIX} refunded/returned quantity/units"], tie_break=TieBreak.USE_ALL),
    "withdrawn": Role([f"{_ITEM_PREFIX} cancelled quantity/units"]),
    "part_of": Role(["parent item id"]),  # Magento repeats a configurable product's line for its variant
    "email": Role([_EMAIL]),  # tells whether user 0 is one person
    # A bare `total` or `amount` may be the order's, repeated on each of its lines.
    "price": AttributeRole([*ATTRIBUTE_PATTERNS["price"], _LINE_TOTAL_PATTERN], "price_column"),
    "brand": AttributeRole(ATTRIBUTE_PATTERNS["brand"], "brand_column"),
}

ID_LIST_ROLES = {
    "user": Role([*_USERS, "id"], tie_break=TieBreak.FAIL),
    "item": Role([*ITEM_PATTERNS, "id"], tie_break=TieBreak.FAIL),
}
PAIR_ROLES = {"user": Role(_USERS, tie_break=TieBreak.FAIL), "item": Role(ITEM_PATTERNS, tie_break=TieBreak.FAIL)}


def get_role_name(key: str) -> str:
    """Return the role of a column key. A role with several columns has the keys `status`, `status:1` and so on."""
    return key.partition(":")[0]


def filter_role_keys(keys: Iterable[str], role: str) -> list[str]:
    return [key for key in keys if get_role_name(key) == role]
