"""Map the values of status and event columns to their meanings, and detect such columns by their values."""

import re
from functools import lru_cache

from grms_luigi.ingestion.schema.column_names import find_name_tokens, normalize_column_name
from grms_luigi.ingestion.schema.vendors import Vendor
from grms_luigi.ingestion.settings import ValueMeaning, parse_value_mapping

_EVENT_WORDS = {
    ValueMeaning.PURCHASE: "purchase purchased buy bought order orders ordered transaction sale sold payment paid "
    "pay alipay ordercompleted completedorder orderplaced placedorder placeorder orderedproduct "
    "productpurchased checkoutcompleted purchaseitem ecommercepurchase inapppurchase achat kauf compra "
    "acquisto покупка 購入 购买 下单 支付 付款 成交",
    ValueMeaning.VIEW: "view viewed pv click clicked clicks detail browse pageview productview viewproduct "
    "viewitem itemview productviewed viewedproduct detailpageview productclicked selectitem vue ansicht "
    "visita просмотр 閲覧 浏览 点击",
    ValueMeaning.CART: "cart carts addtocart addedtocart addcart cartadd addtobasket addtobag basket "
    "productadded productaddedtocart panier warenkorb carrito 加购 加购物车 加入购物车",
    ValueMeaning.FAVOURITE: "favourite favorite fav wishlist addtowishlist addtofavorite addtofavorites like "
    "collect 收藏",
    ValueMeaning.RETURN: "return returned refund refunded orderrefunded 退货 退款",
    ValueMeaning.IGNORE: "removefromcart productremoved search checkout begincheckout impression",
}
_EVENTS_BY_WORD = {word: meaning for meaning, words in _EVENT_WORDS.items() for word in words.split()}

FALSE_PATTERN = r"(?i)^(0[-0:. ]*|false|f|no|n|none|nat|n/?a|-|nein|non|nee|não|falsch|faux|нет|否)$"
_TRUE_PATTERN = r"(?i)^(-?1([.,]0+)?|true|t|yes|y|x|ja|oui|s[iíì]|sim|wahr|vrai|да|是)$"
_REVERSED = (
    "cancel|refund|returned|void|charged?back|reversed|storn|erstattet|ann?ul|rembours|reembols|rimbors|отмен|"
    "キャンセル|取消|退款|退货"
)
_FAILED = (
    "fail|expired|closed|declined|rejected|denied|fehlgeschlagen|abgebrochen|echou|falli[dt]|mislukt|"
    "关闭|失败|拒绝|作废"
)
_NEVER_PLACED = "trash|draft|abandon|incomplete|^fraud$|error|deleted"
_INCOMPLETE_REVERSAL = "partial|partly|^(not|no|non|un)(?=ref|ret|canc)|request|部分|没有|未|无|申请|等待|退款中"
_FULFILLED = re.compile("(wc)?(completed?|paid|shipped|delivered|processing|pending|fulfilled|success(ful)?|交易成功)")
_COMPLETED_REFUND = re.compile("success|succeeded|complete|approved|accepted|processed|done|full|yes|true|成功|已完成")
# A whole value that only a status column would hold.
_REVERSED_STATUS = re.compile(
    "(order|wc)?(cancell?ed|refunded|returned|voided|storniert|annulee?|annullato|geannuleerd|(cancel|anul)ad[oa]"
    "|отмен[её]н|キャンセル|已取消|已退款)"
)
_EXPLICIT_PURCHASE_WORDS = ("purchase", "buy", "bought", "achat", "kauf", "compra", "购买")


def is_code(value: str) -> bool:
    return bool(re.fullmatch(r"-?[0-9]+([.,]0)?|[A-Za-z]", value))


def is_flag(value: str) -> bool:
    return bool(re.match(FALSE_PATTERN, value) or re.match(_TRUE_PATTERN, value))


def is_refund_status_name(column_name: str) -> bool:
    return not {"refunded", "returned"}.isdisjoint(find_name_tokens(column_name))


def _maps_codes(mapping_text: str | None) -> bool:
    return any(map(is_code, parse_value_mapping(mapping_text or "")))


def _get_configured_meaning(value: str, mapping_text: str | None) -> str | None:
    key = re.sub(r"^(-?\d+)[.,]0$", r"\1", value).casefold()
    return parse_value_mapping(mapping_text or "").get(key)


@lru_cache(4096)
def classify_event(value: str, events: str | None) -> ValueMeaning:
    """Return the meaning of an event `value`, given the setting `events`."""
    if meaning := _get_configured_meaning(value, events) or _EVENTS_BY_WORD.get(normalize_column_name(value)):
        return ValueMeaning(meaning)
    return ValueMeaning.CODE if is_code(value) and not _maps_codes(events) else ValueMeaning.IGNORE


def classify_status(value: str, column_name: str, statuses: str | None, vendor: Vendor | None = None) -> ValueMeaning:
    """Return PURCHASE, IGNORE or CODE for a status `value`, given the setting `statuses`."""
    if meaning := _get_configured_meaning(value, statuses):
        return ValueMeaning(meaning)
    if is_code(value):
        words_by_code = vendor.codes.get(normalize_column_name(column_name)) if vendor else None
        if words_by_code is None:
            return ValueMeaning.PURCHASE if _maps_codes(statuses) else ValueMeaning.CODE
        value = words_by_code.get(re.sub("[.,]0$", "", value), "")
    text = normalize_column_name(value)
    has_failed = re.search(_FAILED, text)
    if re.search(_REVERSED, text):  # a failed, partial or merely requested refund leaves the purchase valid
        return ValueMeaning.PURCHASE if has_failed or re.search(_INCOMPLETE_REVERSAL, text) else ValueMeaning.IGNORE
    if is_refund_status_name(column_name):  # the refund's own status: only its success reverses the purchase
        return ValueMeaning.IGNORE if _COMPLETED_REFUND.match(text) else ValueMeaning.PURCHASE
    return ValueMeaning.IGNORE if has_failed or re.search(_NEVER_PLACED, text) else ValueMeaning.PURCHASE


def has_purchase_word(cells: list[str]) -> bool:
    return any(normalize_column_name(cell).removesuffix("d") in _EXPLICIT_PURCHASE_WORDS for cell in cells)


def has_reversed_status(cells: list[str]) -> bool:
    return any(_REVERSED_STATUS.fullmatch(normalize_column_name(cell)) for cell in cells)


def are_event_values(cells: list[str]) -> bool:
    words = list(map(normalize_column_name, cells))
    meanings = [_EVENTS_BY_WORD.get(word) for word in words]
    # Alone, `sale` may be a price type and `alipay` a payment method. `paid` beside `refunded` is a status.
    is_explicit = ValueMeaning.VIEW in meanings or any(word.startswith(("purchase", "buy", "购买")) for word in words)
    has_status_word = "paid" in words or "ordered" in words
    is_mixed = ValueMeaning.PURCHASE in meanings and len(set(meanings) - {None}) > 1 and not has_status_word
    is_funnel = ValueMeaning.VIEW in meanings and has_purchase_word(cells) and 3 * meanings.count(None) < 2 * len(cells)
    return is_funnel or ((is_explicit or is_mixed) and meanings.count(None) <= len(meanings) // 5)


def are_status_values(cells: list[str]) -> bool:
    fulfilled_count = sum(bool(_FULFILLED.fullmatch(normalize_column_name(cell))) for cell in cells)
    ignored_count = sum(len(cell) < 25 and classify_status(cell, "", None) is ValueMeaning.IGNORE for cell in cells)
    return fulfilled_count > 0 and fulfilled_count + ignored_count >= 0.8 * len(cells)


VALUE_DETECTORS = {"event": are_event_values, "status": are_status_values}
