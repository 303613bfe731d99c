"""Detection of order lines that are not products. The whole name must match, so "Shipping box" is a product."""

import polars as pl

_QUALIFIER = (
    "standard|express|next day|same day|free|flat rate|international|economy|priority|extra|additional|dotcom|uk|eu|us"
    "|local|home|bank|card|credit card|payment|paypal|amazon|cod|cash on delivery|order|coupon|manual|price|sales"
)
_CHARGE = "fees?|charges?|costs?|surcharge|rate|protection|insurance"
_FEE = (
    "postage|shipping|delivery|carriage|freight|handling|packing|discounts?|coupon|commission|surcharge"
    "|adjustments?|rounding|tax|vat|gratuity|fees?|charges?|p p|s h"
)
_EXACT = (
    f"manual|tip|(adjust )?bad debt|cruk commission|(service|transaction|processing|restocking|admin) ({_CHARGE})"
    "|(discount|coupon) code|custom amount"
    "|versand|versandkosten|porto|rabatt|frais de (port|livraison)|livraison|remise|(gastos de )?env[ií]o|descuento"
    "|(spese di )?spedizione|sconto|verzendkosten|korting|frete"
    "|运费|運費|邮费|郵費|快递费|配送费|手续费|补差价|补运费|补邮费|[运邮]费补差|差价|折扣|配?送料|(代引き?)?手数料|배송비"
)
_NAME = f"^(({_QUALIFIER}) )*({_FEE})( (and )?({_FEE}|packaging))?( ({_CHARGE}))?( ({_QUALIFIER}))*$|^({_EXACT})$"
_SEPARATOR = r"(?:[\d.,]+ ?%|[\W_])+"  # also matches a rate, as in "Discount (10%)"
_AMBIGUOUS_NAME = "^(manual|tip|carriage|charge|tax|vat|packing|coupon|porto|remise)$"  # may be short for a product


def _match_name(name: pl.Expr, pattern: str = _NAME) -> pl.Expr:
    return name.str.to_lowercase().str.replace_all(_SEPARATOR, " ").str.strip_chars().str.contains(pattern)


def detect_fees(items: pl.DataFrame) -> pl.Series:
    """Return a mask of the fees among `items`, by `name`, or by `id` where the name is null."""
    return items.select(_match_name(pl.coalesce("name", "id"))).to_series()


def detect_listed_fees(products: pl.DataFrame) -> pl.Series:
    """Return a mask of the fees among `products`, by the product table's `name` or by `name_in_log`.

    An ambiguous word is no fee if the table has a product's name for that `parent`. A fee's variants are fees.
    """
    table_name = pl.col("name")
    log_name = pl.coalesce("name_in_log", pl.when((pl.col("rows") > 0) | table_name.is_null()).then("id"))
    products = products.with_columns(is_product=~_match_name(table_name))
    has_product_name = pl.col("is_product").any().over("parent")
    is_fee = pl.any_horizontal(
        (_match_name(name) & ~(has_product_name & _match_name(name, _AMBIGUOUS_NAME))).fill_null(False)
        for name in (table_name, log_name)
    )
    products = products.with_columns(is_fee=is_fee)
    fee_ids = products.filter("is_fee")["id"]
    return products["is_fee"] | products["parent"].is_in(fee_ids.implode())
