"""The roles of the product table's columns. `roles` describes the patterns."""

from grms_luigi.ingestion.schema.roles import (
    ATTRIBUTE_PATTERNS,
    ID_TOKENS,
    ITEM_ID_PATTERNS,
    ITEM_PATTERNS,
    NAME_PATTERNS,
    VARIANT_PATTERNS,
    AttributeRole,
    Role,
    TieBreak,
)

_SINGLE_COLUMN_ROLES = ("item", "name", "parent", "variants", "category", "tracker", "boost")
_PATTERNS = {
    "item": [ITEM_ID_PATTERNS[0], *VARIANT_PATTERNS, *ITEM_ID_PATTERNS, "id | code", *ITEM_PATTERNS, "handle"],
    "name": [NAME_PATTERNS[0], "name", "product/item? nom", *NAME_PATTERNS[1:3]],
    "parent": [f"product/item? parent {ID_TOKENS}/sku?"],
    "variants": ["configurablevariations"],
    "category": ["product/item? category name?", "product? category id/code", "product? type"],
    "stock": ["available quantity/stock/units", "product/variant? stock quantity/level/count/units?", "quantity"],
    "available": ["product? is? available | stock status"],
    "status": ["product/item? status | product? is? published | visibility"],
    "discontinued": ["is? discontinued/soldout/outofstock | discontinued stamp/date"],
    "backorders": ["variant? stock? backorders"],
    "tracker": ["variant? stock tracker"],
    "option": ["option1value | option2value | option3value"],  # of Shopify's variants
    "boost": ["product/item? boost"],
}
PRODUCT_ROLES = {
    role: Role(
        patterns,
        f"product_{'id' if role == 'item' else role}_column",
        tie_break=TieBreak.USE_FIRST if role in _SINGLE_COLUMN_ROLES else TieBreak.USE_ALL,
    )
    for role, patterns in _PATTERNS.items()
} | {role: AttributeRole(patterns, f"product_{role}_column") for role, patterns in ATTRIBUTE_PATTERNS.items()}
