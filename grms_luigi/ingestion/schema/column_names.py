"""Split a column name into tokens, so that `id_customer`, `Customer ID` and `客户编号` are equivalent."""

import re
import unicodedata
from functools import lru_cache

# Each token, and its other spellings, without accents.
_SYNONYMS = {
    "user": "customer cust client buyer member shopper purchaser cliente kunde kunden klant acheteur comprador "
    "клиент клиента покупатель 用户 客户 顾客 会员 买家 顧客 会員",
    "visitor": "household account consumer subscriber patron reviewer",
    "username": "login nickname nick 用户名 会员名 昵称 旺旺",
    "email": "mail emailaddress 邮箱",
    "product": "prod good goods article artikel articulo articolo produit produkt producto produto prodotto "
    "товар товара 商品 产品 物品 货品 宝贝",
    "item": "",
    "products": "items skus productdetails",
    "ware": "listing dish book movie material part style",
    "variant": "variation",
    "sku": "stockcode customlabel ugs артикул 货号 商家编码",
    "barcode": "asin isbn ean upc gtin 条码 条形码",
    "order": "commande bestell bestellung bestelling auftrag auftrags pedido ordine заказ заказа 订单 主订单 注文",
    "invoice": "facture factura fattura rechnung rechnungs 发票",
    "transaction": "txn trans basket receipt ticket 交易",
    "purchase": "purchased ordered sale sales sold buy bought placed achat vente kauf compra venta venda acquisto "
    "покупки 购买 下单 销售 成交 購入",
    "id": "编号",
    "number": "no nr nbr numero nummer номер 号 番号",
    "code": "key ref reference uuid codigo codice код 编码 代码 コード",
    "quantity": "qty qnty quantite qte menge anzahl cantidad quantidade quantita aantal количество 数量 個数",
    "count": "cnt counts 次数",
    "units": "pieces purchases times 件数 销量",
    "stamp": "timestamp datetime ts at on unixtime epoch zeitstempel 时间戳 日時",
    "date": "dt tdat datum fecha data дата 日期 日付",
    "time": "zeit heure hora время 时间",
    "created": "create creation add added 创建",
    "paid": "payment payments pay financial 付款 支付",
    "name": "title 名称 名 标题 品名",
    "description": "desc 描述",
    "event": "behavior behaviour action interaction activity feedbacktype evento evenement ereignis 行为",
    "type": "kind typ tipo 类型",
    "status": "statut статус 状态",
    "state": "etat estado stato",
    "refunded": "refund refunds 退款",
    "returned": "return returns 退货",
    "cancelled": "canceled cancel cancellation voided void storniert annule annulee cancelado",
    "is": "was has flag 是否",
    **dict.fromkeys(("uid", "gid", "iid", "line", "num", "net", "unique", "current", "increment"), ""),
}
# The tokens of the product table. A spelling here overrides the same spelling above.
_PRODUCT_SYNONYMS = {
    "nom": "nombre nome naam bezeichnung имя название наименование 名前",
    "category": "categories department collection kategorie kategorien categorie categorieen categoria categorias "
    "категория категории 类目 分类 类别 品类 カテゴリー カテゴリ",
    "stock": "inventory onhand stocks bestand lager lagerbestand inventario existencias magazzino giacenza estoque "
    "voorraad запасы остаток 库存 在庫",
    "available": "availability instock salable saleable vorratig verfugbar lieferbar "
    "enstock eninventario disponible disponibile disponivel emestoque opvoorraad вналичии наличие 有货",
    "published": "publishedononlinestore visible active enabled online veroffentlicht aktiv sichtbar publie "
    "actif publicado activo ativo pubblicato attivo gepubliceerd actief опубликован 已发布 上架 公開済み "
    "sellable purchasable",
    "tracker": "track tracked",
    "visibility": "visibilityincatalog",
    "discontinued": "deleted archived hidden disabled inactive retired obsolete delisted geloscht supprime 删除 下架",
    "parent": "master group family spu 父",
    "handle": "urlhandle",
    "backorders": "backordersallowed policy continuesellingwhenoutofstock",
    **dict.fromkeys(("boost", "option1value", "option2value", "option3value", "onsale", "level"), ""),
    **dict.fromkeys(("configurablevariations", "soldout", "outofstock"), ""),
}
# A filler does not change a name's meaning, but a name without one ranks higher.
_FILLERS = (
    "billing bill amazon seller merchant external hashed hash main primary of the fk utc gmt local wp post "
    "in de du la del di do da 总"
)
_TOKENS_BY_SPELLING = {
    spelling: token
    for token, synonyms in (*_SYNONYMS.items(), *_PRODUCT_SYNONYMS.items(), ("", _FILLERS))
    for spelling in f"{token} {synonyms}".split()
}
_MAX_SPELLING_LENGTH = max(map(len, _TOKENS_BY_SPELLING))
_MAX_NAME_LENGTH = 48
_TYPE_SUFFIX = r":(float|token|int|integer|str|string)$"  # as in `timestamp:float`
_CJK_SPELLINGS = sorted((spelling for spelling in _TOKENS_BY_SPELLING if spelling >= "\u3040"), key=len, reverse=True)
_WORD_BOUNDARY = re.compile(rf"[\s!-\"$-/:-@\[-`{{-~]+|(?<=[a-z])(?=[A-Z])|({'|'.join(_CJK_SPELLINGS)})")


@lru_cache(4096)
def normalize_column_name(name: str) -> str:
    """Remove case, accents, spaces and punctuation. A query's `SUM(o.qty)` becomes `qty`."""
    name = re.sub(rf"(?i)^sum\((?:\w+\.)?(\w+)\)$|{_TYPE_SUFFIX}", r"\1", name)
    name = re.sub(r"(?i)\(- ?refund\)", "net", name)  # WooCommerce's `Quantity (- Refund)`
    name = re.sub("(?<=[A-Za-z])[\u0300-\u036f]+", "", unicodedata.normalize("NFD", name))
    return re.sub(r"[\W_]", "", re.sub("#|n°", "no", unicodedata.normalize("NFKC", name).casefold()))


@lru_cache(4096)
def _split_tokens(text: str) -> tuple[str, ...] | None:
    """Split `text` into tokens, longest match first, with "" for a filler. Return None if a part is unknown."""
    if not text:
        return ()
    for length in range(min(len(text), _MAX_SPELLING_LENGTH), 0, -1):
        token = _TOKENS_BY_SPELLING.get(text[:length])
        if token is not None and (remaining_tokens := _split_tokens(text[length:])) is not None:
            return (token, *remaining_tokens)
    return None


@lru_cache(4096)
def tokenize_column_name(name: str) -> tuple[str, ...]:
    """Return the sorted tokens of `name` without fillers, or no tokens unless all of `name` is known."""
    if len(name) > _MAX_NAME_LENGTH or name[:1].isdigit():
        return ()
    return tuple(sorted(filter(None, _split_tokens(normalize_column_name(name)) or ())))


def has_fillers(name: str) -> bool:
    return "" in (_split_tokens(normalize_column_name(name)) or ())


@lru_cache(4096)
def find_name_tokens(name: str) -> tuple[str, ...]:
    """Return the tokens of any `name` in order, without fillers. An unknown word is its own token."""
    if len(name) > 2 * _MAX_NAME_LENGTH:
        return ()
    words = map(normalize_column_name, filter(None, _WORD_BOUNDARY.split(re.sub(_TYPE_SUFFIX, "", name))))
    return tuple(token for word in words for token in _split_tokens(word) or (word,) if token)


def is_known_token(token: str) -> bool:
    return token in _TOKENS_BY_SPELLING
