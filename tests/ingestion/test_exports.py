"""Shops' exports, with no settings. The rows are synthetic, under realistic headers."""

from pathlib import Path

import pytest

from grms_luigi import SaveToDB
from grms_luigi.errors import GuardError, InputError
from grms_luigi.mapreduce.build import build_task
from support.commands import run_grms
from support.logs import format_csv, load_in_splits, load_log, load_purchased_items, write_log

EXPORTS = Path(__file__).parent / "exports"
A, B, C = (f"{name}@example.com" for name in "abc")
EXPECTED_ITEMS = {
    "backslash-quotes.csv": {"1": "MUG TEA", "2": "MUG"},
    "constant-item.csv": {"1": "11 12", "2": "11"},
    "ebay.csv": {"buyer_a": "MUG TEA", "buyer_b": "MUG", "buyer_c": "LAMP"},
    "email-case.csv": {"kim@example.com": "MUG TEA", "lee@example.com": "MUG TEA"},
    "empty-sku.csv": {"b1": "11 12", "b2": "11"},
    "etsy-some-skus.csv": {
        "Buyer a (usera)": "11 12 13",
        "Buyer b (userb)": "11 12 13",
        "Buyer c (userc)": "11",
        "Buyer d (userd)": "11 13",
    },
    "event-unread.csv": {
        "c1": "BALL ROPE",
        "c2": "BALL DRUM",
        "c3": "ROPE YOYO",
        "c4": "DRUM YOYO",
        "c5": "ROPE",
        "c6": "DRUM",
    },
    "events.csv": {"1": "11 12", "2": "11"},
    "ga4-not-set.csv": {"a": "MUG", "b": "MUG", "c": "MUG", "d": "SAW", "e": "LAMP"},
    "guest-zero.csv": {"7": "MUG", "8": "MUG TEA"},
    "headerless-event.csv": {"1": "MUG TEA", "2": "MUG"},
    "line-number-as-item.csv": {A: "Mug Tea", B: "Lamp", C: "Mug"},
    "name-only-item.csv": {"1": "jam tea", "2": "jam"},
    "numbered-row-above.csv": {"1": "MUG TEA", "2": "MUG"},
    "one-csv.zip": {"1": "MUG TEA", "2": "MUG"},
    "placeholder-item.csv": {"1": "712 713", "2": "712 714", "3": "712 713", "4": "714", "5": "713", "6": "712 714"},
    "placeholder-user.csv": {"c2": "BALL DRUM KITE", "c4": "DRUM KITE YOYO", "c5": "KITE ROPE", "c6": "BALL DRUM"},
    "refund-status-inverted.csv": {"a": "MUG TEA", "b": "MUG", "c": "MUG"},
    "shopify-refunded.csv": {A: "MUG TEA", B: "MUG"},
    "status.csv": {"c1": "MUG TEA", "c2": "MUG", "c3": "MUG"},
    "triples-as-baskets.csv": {
        "c1": "Kite Rope",
        "c2": "Drum Kite",
        "c3": "Ball Yoyo",
        "c4": "Kite Yoyo",
        "c5": "Kite",
        "c6": "Ball",
    },
    "woo-export.csv": {A: "MUG TEA", B: "MUG"},
}


@pytest.mark.parametrize("name", EXPECTED_ITEMS)
def test_export_loads_without_settings(name):
    assert load_purchased_items(EXPORTS / name) == EXPECTED_ITEMS[name]


@pytest.mark.parametrize(
    ("name", "message", "settings", "expected_items"),
    [
        ("items-in-one-cell.csv", "several items in one cell", None, None),
        ("titles-in-cell.csv", "several items in one cell", None, None),
        ("bigcommerce-default.csv", "several items in one cell", None, None),
        ("onehot-as-baskets.csv", "spread over columns .'kite', 'ball', 'rope' hold flags", None, None),
        ("woo-lookup.csv", "not the WordPress user id", {"user_column": "customer_id"}, {"1": "11 12", "2": "11"}),
        ("excel2003.xml", "XML or HTML", None, None),
        (
            "shift-jis.csv",
            "Set encoding to cp932",
            {"encoding": "cp932"},
            {"1": "コーヒー豆 緑茶セット", "2": "緑茶セット"},
        ),
        ("colons.dat", "user-column, item-column", {"user_column": 1, "item_column": 2}, {"1": "11 12", "2": "11"}),
    ],
)
def test_export_error_suggests_working_settings(name, message, settings, expected_items):
    with pytest.raises(InputError, match=message):
        load_log(str(EXPORTS / name))
    if settings:
        assert load_purchased_items(EXPORTS / name, **settings) == expected_items


def test_export_loads_orders_without_users():
    path = str(EXPORTS / "no-customer.csv")
    _, statistics = load_log(path)
    assert load_purchased_items(path, "order") == {"1": "MUG TEA", "2": "MUG"}
    assert "or to order_id to treat each order as a user" in statistics.no_users_reason
    assert load_purchased_items(path, user_column="order_id") == {"1": "MUG TEA", "2": "MUG"}


def test_export_loads_one_basket_per_line():
    baskets = load_purchased_items(EXPORTS / "baskets-short.csv", "order").values()
    assert sorted(baskets) == ["jam oats", "jam oats tea", "jam tea", "oats", "oats tea"]


def test_export_skips_basket_padding():
    rows, _ = load_log(str(EXPORTS / "basket-padding.csv"))
    assert set(rows["item"]) == {"ball", "drum", "kite", "rope", "yoyo"}
    assert rows["order"].n_unique() == 12


def test_step_1_excludes_non_purchase_events():
    run_grms("run", EXPORTS / "events.csv", "--similarity", "count")
    assert run_grms("show", "1").stdout.split() == ["1", "11,12", "2", "11"]
    assert run_grms("show", "7").stdout.split()[:2] == ["2", "12"]


# Each cell is a column's name, `=`, and what it holds: one of the keys of `COLUMN_VALUES`, or else that text.
EXPORT_COLUMNS = {
    "WooCommerce order export": "Order Number=order,Order Status=status,Order Date=time,Customer Note=,"
    "First Name (Billing)=Ann,Email (Billing)=user,Item #=line,SKU=item,Name=name,Quantity=count,Item Cost=2.50",
    "WooCommerce tables": "order_item_id=row,order_id=order,product_id=item,variation_id=0,user_id=user,"
    "date_created=time,product_qty=count,status=wc,product_net_revenue=2.50",
    "Magento": "item_id=row,order_id=order,parent_item_id=,store_id=1,created_at=time,updated_at=later,"
    "product_type=simple,sku=item,name=name,qty_canceled=gone,qty_invoiced=0,qty_ordered=count,qty_refunded=0.0000,"
    "qty_shipped=0,customer_id=user,customer_email=x@example.com,customer_is_guest=0,product_id=other",
    "PrestaShop": "id_order_detail=row,id_order=order,id_customer=user,current_state=presta,date_add=time,"
    "product_id=item,product_attribute_id=0,product_name=name,product_quantity=count,product_quantity_in_stock=9,"
    "product_quantity_refunded=0,product_quantity_return=0,product_reference=other,product_ean13=",
    "BigCommerce": "Order ID=order,Customer ID=user,Customer Name=Ann,Customer Email=x@example.com,Order Date=time,"
    "Order Status=status,Total Quantity=9,Product ID=other,Product Qty=count,Product SKU=item,Product Name=name",
    "Shopify": "Name=order,Email=user,Financial Status=status,Paid at=later,Fulfillment Status=fulfilled,"
    "Created at=time,Lineitem quantity=count,Lineitem name=name,Lineitem sku=item,Lineitem fulfillment status=pending,"
    "Billing Name=Ann,Cancelled at=,Refunded Amount=0.00,Id=row,Source=web,Receipt Number=",
    "Etsy": "Sale Date=time,Item Name=name,Buyer=user,Quantity=net,Price=2.50,Transaction ID=row,Listing ID=item,"
    "Date Paid=later,Ship Name=Ann,Ship State=OR,Order ID=order,Variations=,Order Type=online,SKU=",
    "eBay": "Sales Record Number=row,Order Number=order,Buyer Username=user,Buyer Name=Ann,Buyer Email=,"
    "Item Number=item,Item Title=name,Custom Label=,Quantity=net,Sale Date=time,Paid On Date=later,Transaction ID=row",
    "Square": "Date=time,Time=10:00:00,Time Zone=Paris,Category=Cups,Item=name,Qty=net,Price Point Name=Regular,"
    "SKU=item,Transaction ID=order,Payment ID=row,Event Type=Payment,Customer ID=user,Customer Name=Ann,"
    "Customer Reference ID=,Unit=ea,Count=1",
    "Amazon": "amazon-order-id=order,merchant-order-id=,order-item-id=row,purchase-date=time,last-updated-date=later,"
    "order-status=Shipped,buyer-email=user,buyer-name=Ann,product-name=name,sku=item,asin=other,item-status=status,"
    "quantity-purchased=count,item-price=2.50",
    "Taobao": "子订单编号=row,主订单编号=order,买家会员名=user,标题=name,价格=2.50,购买数量=count,商家编码=item,"
    "订单状态=chinese,退款状态=没有申请退款,订单创建时间=time,订单付款时间=later",
    "a grocer": "household_id=user,store_id=1,basket_id=order,product_id=item,quantity=net,transaction_timestamp=time",
}
COLUMN_VALUES = {
    "user": ["31", "31", "32", "32"],
    "item": ["71", "72", "71", "73"],
    "other": ["81", "82", "81", "83"],
    "name": ["Mug", "Tea", "Mug", "Saw"],
    "order": ["501", "501", "502", "503"],
    "line": [1, 2, 1, 1],
    "row": [901, 902, 903, 904],
    "count": [2, 1, 1, 1],
    "net": [2, 1, 1, 0],
    "gone": [0, 0, 0, 1],
    "time": ["2024-03-01"] * 4,
    "later": ["2024-04-01"] * 4,
    "status": ["Completed", "Completed", "partially_refunded", "Cancelled"],
    "wc": ["wc-completed", "wc-completed", "wc-processing", "wc-refunded"],
    "presta": [5, 5, 2, 6],
    "chinese": ["交易成功", "交易成功", "卖家已发货，等待买家确认", "交易关闭"],
}


@pytest.mark.parametrize("shop", EXPORT_COLUMNS)
def test_export_header_maps_to_roles(shop):
    columns = [cell.split("=") for cell in EXPORT_COLUMNS[shop].split(",")]
    table = zip(*([name, *COLUMN_VALUES.get(contents, [contents] * 4)] for name, contents in columns), strict=True)
    rows, _ = load_log(write_log(format_csv(table)))
    assert rows.select("user", "item", "count", "order", "time").rows() == [
        ("31", "71", 2, "501", 1709251200),
        ("31", "72", 1, "501", 1709251200),
        ("32", "71", 1, "502", 1709251200),
    ]


@pytest.mark.parametrize(
    ("rows", "settings", "reason"),
    [
        ("a,x b,y", {}, "No user bought two items"),
        ("a,x b,x", {}, "only one item"),
        ("a,x a,y b,x b,y", {}, "one that they already have"),
        ("a,x a,y b,x", {"exclude_items": "all.txt"}, "No item may be recommended"),
    ],
)
def test_empty_result_reports_reason(rows, settings, reason):
    write_log("x\ny\n", "all.txt")
    with pytest.raises(GuardError, match=f"is empty. .*{reason}"):
        build_task(SaveToDB(purchases=write_log(rows.replace(" ", "\n")), **settings))


SHOPIFY_ORDERS = """\
Name,Email,Paid at,Total,Created at,Lineitem quantity,Lineitem name,Lineitem price,Lineitem sku,Cancelled at,Id
#1001,a@example.com,2024-01-02 00:00:00 +0000,30,2024-01-01 01:00:00 +0100,1,Mug,10,MUG,,51
#1001,,,,,2,Tea,10,TEA,,
#1002,b@example.com,,20,2024-01-01 01:00:00 +0100,1,Mug,10,MUG,2024-01-03 00:00:00 +0000,52
#1002,,,,,1,Tea,10,TEA,,
#1003,,,10,2024-01-01 01:00:00 +0100,1,Tea,10,TEA,,53
"""


@pytest.mark.parametrize("split_bytes", [1, 10_000])
@pytest.mark.parametrize("step", [1, -1])
def test_shopify_order_fields_apply_to_all_lines(split_bytes, step):
    header, *lines = SHOPIFY_ORDERS.splitlines(keepends=True)
    path = write_log(header + "".join(lines[::step]))
    rows, statistics, _ = load_in_splits(path, split_bytes, basket="order", history=1)
    assert rows.drop("price").rows()[::step] == [
        ("a@example.com", "MUG", 1, 1704067200, "#1001", "Mug"),
        ("a@example.com", "TEA", 2, 1704067200, "#1001", "Tea"),
        (None, "TEA", 1, 1704067200, "#1003", "Tea"),
    ]
    assert statistics.row_count == 5
    assert statistics.cancelled_row_count == 2
    assert statistics.guest_row_count == 1
