"""The product table."""

import polars as pl
import pytest

from grms_luigi.config.settings import Settings
from grms_luigi.errors import InputError
from grms_luigi.ingestion import describe_product_columns, read_products
from support.logs import format_csv, write_log


def read_table(content, sold_items=None, **settings):
    return read_products(Settings.parse(products=write_log(content, "products.csv"), **settings), sold_items)


def parse_products(content, sold_items=None, **settings):
    return read_table(content, sold_items, **settings).rows.drop("brand", "price").rows()


def list_available_ids(content, **settings):
    return read_table(content, **settings).rows.filter("available")["id"].to_list()


def test_products_parse_all_columns():
    content = (
        "id;Name;Parent ID;Category;Stock;Boost\n1.0;Mug, red;7;Cups;3;1,5\n2.0;Mug, blue;7;Cups;0;\n3.0;Tea;0;;;\n"
    )
    assert parse_products(content) == [
        ("1", "Mug, red", "7", "Cups", True, 1.5),
        ("2", "Mug, blue", "7", "Cups", False, 1),
        ("3", "Tea", None, None, True, 1),
    ]


def test_products_accept_only_ids():
    assert parse_products("sku\nA B\n") == parse_products("A B\n") == [("A B", None, None, None, True, 1)]


@pytest.mark.parametrize(
    ("column", "available", "unavailable"),
    [
        ("available", "TRUE", "false"),
        ("In stock?", "1", "0"),
        ("availability", "in stock", "out_of_stock"),
        ("qty", "1,200", "-2"),
        ("status", "Active", "draft"),
        ("discontinued", "no", "yes"),
    ],
)
def test_products_parse_availability(column, available, unavailable):
    assert [row[4] for row in parse_products(f"sku\t{column}\nA\t{available}\nB\t{unavailable}\n")] == [True, False]


def test_products_merge_warehouse_rows():
    assert parse_products("sku,warehouse,stock\nA,north,0\nA,south,2\n") == [("A", None, None, None, True, 1)]


SHOPIFY = """\
Handle,Title,Body (HTML),Vendor,Product Category,Type,Published,Option1 Name,Option1 Value,Variant SKU,\
Variant Inventory Tracker,Variant Inventory Qty,Variant Inventory Policy,Variant Barcode,Image Src,Status
tee,Tee,"<p>Soft,
warm</p>",Acme,,Shirts,TRUE,Size,S,TEE-S,shopify,4,deny,,a.jpg,active
tee,,,,,,,,M,TEE-M,shopify,0,deny,,b.jpg,
tee,,,,,,,,L,'007,shopify,0,continue,,,
tee,,,,,,,,,,,,,,c.jpg,
cap,Cap,,Acme,,Hats,TRUE,Size,S,CAP-S,shopify,4,deny,,,draft
cap,,,,,,,,M,CAP-M,shopify,4,deny,,,
card,Gift card,,Acme,,,TRUE,Title,Default Title,CARD,,0,deny,,,active
"""


def test_products_parse_shopify_export():
    assert parse_products(SHOPIFY) == [
        ("007", "Tee", "tee", "Shirts", True, 1),
        ("CAP-M", "Cap", "cap", "Hats", False, 1),
        ("CAP-S", "Cap", "cap", "Hats", False, 1),
        ("CARD", "Gift card", "card", None, True, 1),
        ("TEE-M", "Tee", "tee", "Shirts", False, 1),
        ("TEE-S", "Tee", "tee", "Shirts", True, 1),
    ]


def test_products_use_line_item_names_when_log_has_no_ids():
    rows = parse_products(SHOPIFY, sold_items=pl.Series(["Tee - M", "Gift card"]))
    assert [row[0] for row in rows] == ["Cap - M", "Cap - S", "Gift card", "Tee - L", "Tee - M", "Tee - S"]


WOOCOMMERCE = """\
ID,Type,SKU,Name,Published,"Is featured?","Visibility in catalog",Description,"In stock?",Stock,"Low stock amount",\
"Backorders allowed?",Categories,Parent,Position
10,variable,TEE,Tee,1,0,visible,Soft,1,,,0,"Clothing > Shirts, Sale",,0
11,variation,TEE-S,Tee - S,1,0,visible,,1,parent,,0,,TEE,1
12,variation,TEE-M,Tee - M,1,0,visible,,0,0,,0,,TEE,2
20,variable,,Cap,-1,0,visible,,1,,,0,Hats,,0
21,variation,CAP-S,Cap - S,1,0,visible,,1,,,0,,id:20,1
30,"simple, virtual",CARD,Card,1,0,visible,,backorder,'-2,,notify,Uncategorized,,0
40,simple,PART,Part,1,0,hidden,,1,5,,0,Parts,,0
"""


def test_products_parse_woocommerce_export():
    assert parse_products(WOOCOMMERCE) == [
        ("CAP-S", "Cap - S", "id:20", "Hats", False, 1),
        ("CARD", "Card", None, None, True, 1),
        ("PART", "Part", None, "Parts", False, 1),
        ("TEE", "Tee", "TEE", "Clothing > Shirts", True, 1),
        ("TEE-M", "Tee - M", "TEE", "Clothing > Shirts", False, 1),
        ("TEE-S", "Tee - S", "TEE", "Clothing > Shirts", True, 1),
    ]


def test_products_select_id_column_by_sold_items():
    rows = parse_products(WOOCOMMERCE, sold_items=pl.Series(["10", "30"]))
    assert [(row[0], row[2]) for row in rows[:5]] == [
        ("10", "10"),
        ("11", "10"),
        ("12", "10"),
        ("20", "20"),
        ("21", "20"),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("colour,size\nred,4\nblue,5\n", "no id column"),
        ("sku,stock\n", "no products"),
        ("sku,available\nA,yes\nB,perhaps\n", "line 3: the value 'perhaps' of available"),
        ("sku,boost\nA,-1\n", "line 2: the boost '-1'"),
        ("sku,name\nA,Mug\nB,Mug,blue\n", "line 3: has 3 field"),
        ("sku,name\n9.78E+12,Book\n", "lost its last digits"),
    ],
)
def test_products_reject_invalid_table(content, message):
    with pytest.raises(InputError, match=message):
        parse_products(content)


@pytest.mark.parametrize(
    ("column", "available", "unavailable"),
    [
        ("units_in_stock", "39", "0"),
        ("unitsInStock", "39", "0"),
        ("warehouse_stock_qty", "39", "0"),
        ("Lagerbestand", "39", "0"),
        ("is_deleted", "0", "1"),
        ("soft_deleted", "false", "true"),
        ("deleted_at", "", "2026-01-05 10:00:00"),
        ("discontinued", "active", "discontinued"),
        ("available_for_sale", "true", "false"),
        ("visible_on_website", "yes", "no"),
        ("lifecycle", "active", "discontinued"),
        ("Saatavuus", "in stock", "sold out"),
    ],
)
def test_products_infer_availability_column(column, available, unavailable):
    assert list_available_ids(f"sku,name,{column}\nA,Mug,{available}\nB,Tee,{unavailable}\n") == ["A"]


@pytest.mark.parametrize(
    "column",
    [
        "is_organic",
        "featured",
        "min_stock",
        "low_stock_amount",
        "out_of_stock_qty",
        "manage_stock",
        "units_on_order",
        "product_photos_qty",
        "gift_wrap_available",
        "bluetooth_enabled",
        "tax_status",
        "stock_photo",
        "online_only",
    ],
)
def test_products_ignore_unrelated_column(column):
    assert list_available_ids(f"sku,name,{column}\nA,Mug,1\nB,Tee,0\n") == ["A", "B"]


@pytest.mark.parametrize(
    ("content", "column", "setting_name"),
    [
        ("sku,name,stock_berlin\nA,Mug,3\nB,Tee,0\n", "stock_berlin", "product_stock_column"),
        ("sku,name,visible_in_germany\nA,Mug,1\nB,Tee,0\n", "visible_in_germany", "product_status_column"),
        ("sku,name,on_sale\nA,Mug,1\nB,Tee,0\n", "on_sale", "product_available_column"),
        ("sku,Current Quantity Mall\nA,2\nB,0\n", "Current Quantity Mall", "product_stock_column"),
        ("SKU,Nimi,Varastossa\nA,Muki,1\nB,Paita,0\n", "Varastossa", "product_stock_column"),
        ("Rodzaj,SKU,Nazwa,Widoczny\nsimple,A,Kubek,1\nsimple,B,Koszulka,0\n", "Widoczny", "product_stock_column"),
    ],
)
def test_products_stop_at_uncertain_column(content, column, setting_name):
    with pytest.raises(InputError, match=f"'{column}' may say.*Set {setting_name.replace('_', '-')}"):
        parse_products(content)
    assert list_available_ids(content, **{setting_name: column}) == ["A"]


@pytest.mark.parametrize(
    "content", ["sku,name,stock_berlin\nA,Mug,3\nB,Tee,0\n", "SKU,Nimi,Luomu\nA,Muki,1\nB,Paita,0\n"]
)
def test_products_ignore_uncertain_column_when_setting_is_none(content):
    assert list_available_ids(content, product_stock_column="none") == ["A", "B"]


@pytest.mark.parametrize(
    "content",
    [
        "Product ID;Active (0/1);On sale (0/1);Quantity;Visibility\nA;1;0;4;both\nB;0;1;4;both\nC;1;1;4;none\n",
        "SKU,Quantity,Text when in stock\nA,1,In Stock\nB,0,In Stock\n",
        "SKU,Track Inventory,Current Stock Level\nA,none,0\nB,by product,0\n",
    ],
    ids=["discount_flag", "stock_label", "untracked_stock"],
)
def test_products_combine_availability_columns(content):
    assert list_available_ids(content) == ["A"]


def test_products_ignore_publication_year():
    assert list_available_ids("isbn,title,published\nA,Emma,1815\nB,Dune,1965\n") == ["A", "B"]


def test_products_prefer_stock_to_quantity():
    assert list_available_ids("sku,quantity,stock\nA,12,3\nB,12,0\n") == ["A"]


def test_products_accept_several_stock_columns():
    content = "sku,stock_shop,stock_warehouse\nA,0,2\nB,0,0\nC,1,0\n"
    with pytest.raises(InputError, match="product-stock-column"):
        parse_products(content)
    assert list_available_ids(content, product_stock_column="stock_shop,stock_warehouse") == ["A", "C"]


@pytest.mark.parametrize(("column", "code"), [("status", "0"), ("status", "2"), ("active", "2"), ("availability", "3")])
def test_products_require_meaning_of_numeric_code(column, code):
    content = f"sku,{column},stock\nA,1,{code}1\nB,{code},1\n"
    with pytest.raises(InputError, match=f"of {column} is a code. Set product-codes"):
        parse_products(content)
    assert list_available_ids(content, product_codes=f"1=yes,{code}=no") == ["A"]


def test_products_apply_magento_codes():
    content = "sku,product_online,visibility\nA,1,4\nB,2,4\nC,1,1\n"
    assert list_available_ids(content) == ["A"]


def test_products_parse_translated_woocommerce_export_by_position():
    header = ["ID", "Tyyppi", "SKU", *(f"Sarake {chr(0x3B1 + index // 5)}{'äöåüé'[index % 5]}" for index in range(30))]
    rows = [header]
    for sku, published, in_stock, parent in [("A", 1, 1, ""), ("B", -1, 1, ""), ("C", 1, 0, ""), ("D", 1, 1, "A")]:
        cells = {
            0: f"Lelu {sku}",
            1: published,
            2: 0,
            3: "visible",
            8: "taxable",
            10: in_stock,
            23: "Lelut",
            29: parent,
        }
        rows.append([len(rows), "simple", sku, *(cells.get(index, "") for index in range(30))])
    assert parse_products(format_csv(rows)) == [
        ("A", "Lelu A", "A", "Lelut", True, 1),
        ("B", "Lelu B", None, "Lelut", False, 1),
        ("C", "Lelu C", None, "Lelut", False, 1),
        ("D", "Lelu D", "A", "Lelut", True, 1),
    ]


def test_products_select_unnamed_id_column_by_sold_items():
    rows = parse_products("Tunnus,Ryhmä\nA,Astiat\nB,Astiat\n", pl.Series(["A", "B"]))
    assert [row[0] for row in rows] == ["A", "B"]


def test_products_prefer_named_id_to_row_number():
    rows = parse_products("position,sku\n1,2\n2,3\n3,9\n", pl.Series(["1", "2", "3"]))
    assert [row[0] for row in rows] == ["2", "3", "9"]


@pytest.mark.parametrize(
    ("content", "message"), [("links,rechts\n1,2\n2,1\n", "each of 'links', 'rechts'"), ("A,Mug\nB,Tee\n", "no header")]
)
def test_products_reject_ambiguous_id_column(content, message):
    with pytest.raises(InputError, match=message):
        parse_products(content, pl.Series(["1", "2", "A", "B"]))


def test_products_merge_category_spellings():
    categories = ["Café > Tea", "Café > Tea", "CAFÉ>TEA.", "Cafe\u0301  >\u00a0tea", "Cafe > Tea"]
    content = format_csv([("id", "google_product_category"), *enumerate(categories)])
    assert [row[3] for row in parse_products(content)] == [*["Café > Tea"] * 4, "Cafe > Tea"]


def test_products_normalize_names():
    assert parse_products("sku,name\nA,Cafe\u0301\u00a0mug\n")[0][1] == "Caf\u00e9 mug"


def test_products_skip_up_to_max_bad_rows():
    content = "sku,stock\nA,1\nB,many\nC,1,2\n"
    with pytest.raises(InputError, match=r"line 3.*max-bad-rows=1"):
        parse_products(content, max_bad_rows=1)
    table = read_table(content, max_bad_rows=2)
    assert table.rows["id"].to_list() == ["A"]
    assert table.notes[-1].startswith("Skipped 2 malformed product row(s): ")


def test_products_ignore_nested_values_in_unused_column():
    pl.DataFrame({"sku": [1.0, 2.0], "stock": [1, 0], "tags": [["a"], None]}).write_parquet("products.parquet")
    lines = '{"sku": "1", "stock": 1, "tags": ["a"]}\n{"sku": "2", "stock": 0}\n'
    rows = read_products(Settings.parse(products="products.parquet")).rows.drop("brand", "price").rows()
    assert rows == parse_products(lines) == [("1", None, None, None, True, 1), ("2", None, None, None, False, 1)]


@pytest.mark.parametrize(
    ("content", "sold_item"),
    [(SHOPIFY, "TEE-M"), (SHOPIFY, "Tee - M"), (WOOCOMMERCE, "TEE"), (WOOCOMMERCE, "10"), ("A\nB\n", "A")],
    ids=["shopify_sku", "shopify_name", "woocommerce_sku", "woocommerce_id", "headerless"],
)
def test_described_settings_reproduce_inference(content, sold_item):
    expected_rows = parse_products(content, pl.Series([sold_item]))
    descriptions, settings = describe_product_columns(Settings.parse(products="products.csv"), pl.Series([sold_item]))
    assert [column.reason for column in descriptions if column.role == "id"] == ["it holds the log's item ids"]
    assert parse_products(content, **settings) == expected_rows
