"""Roles that are found by values, or by the words inside a longer name."""

from datetime import UTC, datetime
from pathlib import Path

import polars as pl
import pytest

from grms_luigi.errors import InputError
from grms_luigi.ingestion.parsing.timestamps import parse_timestamps
from support.logs import format_csv, load_log, load_purchased_items, write_log

EXPORTS = Path(__file__).parents[1] / "exports"
ROW_COUNT = 48
DATES = [f"2026-03-{index // 2 + 1:02}" for index in range(ROW_COUNT)]
LATER_DATES = [date.replace("-03-", "-05-") for date in DATES]


def write_orders(columns):
    """Write 24 orders of two lines by 6 users, with `columns` added. A column's values repeat to fill it."""
    extra_cells = [[values[index % len(values)] for values in columns.values()] for index in range(ROW_COUNT)]
    rows = [(index // 2, f"c{index // 2 % 6}", f"P{index % 7}", *cells) for index, cells in enumerate(extra_cells)]
    return write_log(format_csv([("order_id", "customer_id", "sku", *columns), *rows]))


def infer_columns(path, **settings):
    _, statistics = load_log(str(path), **settings)
    return {role: ", ".join(names) for role, names in statistics.column_names.items()}


def format_last_time(path):
    _, statistics = load_log(str(path))
    assert statistics.has_timestamps
    return f"{datetime.fromtimestamp(statistics.last_time, UTC):%Y-%m-%d %H:%M}"


@pytest.mark.parametrize(
    ("name", "column", "last_time"),
    [
        ("time-unread.csv", "order_purchase_timestamp", "2026-03-15 10:00"),
        ("prestashop-invoice-date.csv", "date_add", "2026-03-04 10:00"),
        ("hour-stamp.csv", "date", "2025-06-15 09:00"),
    ],
)
def test_export_has_time_column(name, column, last_time):
    assert infer_columns(EXPORTS / name)["time"] == column
    assert format_last_time(EXPORTS / name) == last_time


@pytest.mark.parametrize(
    "header",
    [
        "user_id:token,item_id:token,qty:float,timestamp:float",
        "Code_Client,Référence Produit,Quantité,Date_Commande",
        "Kundennummer,Artikelnummer,Menge,Bestelldatum",
        "ID del cliente,Código de producto,Cantidad,Fecha de compra",
        "顧客番号,商品コード,個数,注文日時",
        "dimCustomerKey,dimProductKey,quantityKg,unixReviewTime",
        "orders.customer_id,order_item_sku,order_lines_qty,visit_datetime",
    ],
)
def test_roles_match_words_in_longer_name(header):
    rows, _ = load_log(write_log(f"{header}\nu,x,2,1772409600\nv,y,1,1772409600\n"))
    assert rows.rows() == [("u", "x", 2, 1772409600), ("v", "y", 1, 1772409600)]


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"booked": DATES}, "booked"),
        ({"päivä": [f"{date[-2:]}.03.2026" for date in DATES]}, "päivä"),
        ({"ds": [date.replace("-", "") for date in DATES]}, "ds"),
        ({"order_approved_at": LATER_DATES, "order_purchase_timestamp": DATES}, "order_purchase_timestamp"),
        ({"shipped_on": LATER_DATES, "customer_created_at": LATER_DATES, "booked": DATES}, "booked"),
        ({"invoice_date": ["2026-03-01", ""], "booked": DATES}, "booked"),
        ({"order_time": ["10:00:00"], "date": DATES}, "date"),
        ({"created_at": DATES, "timestamp": DATES}, "created_at"),
    ],
)
def test_detector_finds_time_column(columns, expected):
    assert infer_columns(write_orders(columns))["time"] == expected


def test_detector_ignores_ordinary_extra_columns():
    user_dates = [f"201{index // 2}-01-15" for index in range(12)]
    columns = {
        **dict.fromkeys(("birth_date", "Ship Date", "Lieferdatum", "last_order_date", "updated_at"), LATER_DATES),
        "syntymäaika": ["1981-02-03", "1999-12-01", "1975-06-07"],
        "liittynyt": user_dates,
        "country": ["DE", "FR"],
        "state": ["CA", "OR"],
        "price": ["2.50", "10"],
        "phone": ["1772409600", "1772409601"],
        "Marital_Status": [0, 1],
        "vip_status": [index // 2 % 2 for index in range(12)],
        "shipping_status": ["delivered", "failed"],
        "subscription_status": ["active", "cancelled"],
        "feedback": ["great", ""],
        "payment_type": [1, 2],
        "type": [1, 2],
        "fare": ["Refundable", "Non-refundable"],
        "qty_in_box": [""],
        "quantity_per_unit": [6, 12],
        "product_category_id": [3, 4],
    }
    roles = infer_columns(write_orders(columns))
    assert roles.keys() - {"updated"} == {"order", "user", "item", "price"}


@pytest.mark.parametrize(
    ("columns", "message", "settings", "row_count"),
    [
        ({"alpha": DATES, "beta": LATER_DATES}, "'alpha', 'beta'. Set time-column", {"time_column": "beta"}, 48),
        ({"created_at": DATES, "timestamp": LATER_DATES}, "Set time-column", {"time_column": "none"}, 48),
        ({"mode": ["buy", "rent"]}, "event-column='mode'", {"event_column": "mode"}, 24),
        ({"site_action_type": [1, 2]}, "'site_action_type'.*events", {"event_column": "none"}, 48),
        ({"purchased": [0, 1]}, "'purchased'", {"event_column": "purchased", "events": "1=purchase"}, 24),
        ({"deal_status": [1, 1, 4, 1, 1, 1, 1, 1]}, "deal_status.*Set statuses", {"statuses": "4=ignore"}, 42),
        ({"current_state": [5, 6]}, "current_state.*Set statuses", {"statuses": "6=ignore"}, 24),
        ({"refund_status": [0, 2]}, "refund_status.*Set statuses", {"statuses": "2=ignore"}, 24),
        ({"cancelled": [1, 2]}, "cancelled-column=none", {"cancelled_column": "none", "where": "cancelled = 2"}, 24),
    ],
)
def test_ambiguous_column_stops_with_working_setting(columns, message, settings, row_count):
    path = write_orders(columns)
    with pytest.raises(InputError, match=message):
        load_log(path)
    rows, _ = load_log(path, **settings)
    assert rows.height == row_count


def test_status_words_in_setting_leave_codes_unmapped():
    with pytest.raises(InputError, match="Set statuses"):
        load_log(write_orders({"status": [1, 4]}), statuses="paid=purchase")


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("order_status_name", ["Packed", "Failed"]),
        ("Statut de la commande", ["Livrée", "Annulée"]),
        ("Bestellstatus", ["Abgeschlossen", "Abgebrochen"]),
        ("stage", ["packed", "cancelled"]),
        ("Storniert", ["Nein", "Ja"]),
        ("returned", ["no", "yes"]),
        ("return_status", ["Rejected", "Approved"]),
        ("refund_status", ["", "completed"]),
        ("user_feedback_kind", ["buy", "star"]),
        ("was", ["Kauf", "Ansicht"]),
    ],
)
def test_detector_excludes_rows_by_words(name, values):
    rows, statistics = load_log(write_orders({name: values}))
    assert statistics.usable_row_count == ROW_COUNT // 2
    assert rows["item"][0] == "P0"


@pytest.mark.parametrize("event_types", [["track"], ["buy", "pv"]])
def test_selector_resolves_two_event_columns_by_values(event_types):
    _, statistics = load_log(write_orders({"event_type": event_types, "event_name": ["purchase", "view"]}))
    assert statistics.usable_row_count == ROW_COUNT // 2


def test_status_column_setting_accepts_list():
    path = write_orders({"one": ["paid", "failed"], "two": ["paid", "paid", "failed", "paid"]})
    rows, _ = load_log(path, status_column="one, two")
    assert rows.height == ROW_COUNT // 4


@pytest.mark.parametrize("placeholder", ["(not set)", "(none)", "undefined", "N/A", "nan", "False", "-", "-1"])
def test_placeholder_is_no_id(placeholder):
    rows, _ = load_log(
        write_log(f"user,item,order_id\n7,7,7\n8,{placeholder},8\n{placeholder},9,9\n9,9,{placeholder}\n")
    )
    assert rows.drop("count").rows() == [("7", "7", "7"), (None, "9", "9"), ("9", "9", None)]


def test_item_zero_is_item_only_in_numbering_from_zero():
    assert load_purchased_items(write_log("user,item\nu,0\nu,712\n")) == {"u": "712"}
    assert load_purchased_items(write_log("user,item\n" + "u,0\nu,712\n" * 100 + "u,1\n")) == {"u": "0 1 712"}
    assert load_purchased_items(write_log("user,sku,name\nu,0,Kite\nu,0,Ball\nu,1,Rope\n")) == {"u": "1"}


def test_selector_keeps_sparse_sku_beside_line_id():
    content = "user,sku,item_id\nu,A,901\nu,,902\nv,A,903\nv,B,904\n"
    assert load_purchased_items(write_log(content)) == {"u": "A", "v": "A B"}


@pytest.mark.parametrize(
    ("cell", "expected"),
    [("202501150930", "2025-01-15 09:30"), ("2501150930", "2025-01-15 09:30"), ("1736933400", "2025-01-15 09:30")],
)
def test_timestamp_parser_reads_compact_digits(cell, expected):
    assert format_last_time(write_log(f"user,item,time\nu,x,{cell}\n")) == expected


def test_timestamp_parser_reads_late_epoch_that_is_no_date():
    assert parse_timestamps(pl.Series(["2000000000"]), None).values.to_list() == [2_000_000_000]


@pytest.mark.parametrize("flags", ["yes no", "t ?", "x "])
def test_header_detection_rejects_one_hot_table(flags):
    yes, no = flags.split(" ")
    with pytest.raises(InputError, match="spread over columns"):
        load_log(write_log(format_csv([("jam", "tea", "oats"), (yes, yes, no), (no, yes, yes), (yes, no, yes)])))


def test_header_detection_rejects_table_whose_ids_overlap():
    rows = zip(
        ["ann", "bob", "cy", "ann", "dee"], ["likes", "follows"] * 3, ["bob", "cy", "ann", "dee", "bob"], strict=False
    )
    with pytest.raises(InputError, match="set layout to baskets"):
        load_log(write_log(format_csv(rows)))


def test_baskets_skip_r_padding():
    baskets = load_purchased_items(write_log("jam,tea,NA\ntea,NA,NA\noats,jam,tea\n"), "order")
    assert sorted(baskets.values()) == ["jam oats tea", "jam tea", "tea"]
