"""Which rows are purchases, according to their statuses, refunds and events."""

import pytest

from grms_luigi.errors import InputError
from grms_luigi.ingestion import EventType
from support.logs import format_csv, load_log, load_purchased_items, parse_rows, summarize_log, write_log

EVENT_ROWS = [(1, 11, "buy"), (1, 12, "pv"), (2, 11, "cart"), (2, 12, "fav"), (2, 13, "buy")]


def format_status_log(*statuses, column="status"):
    return format_csv([("user", "item", column), *(("u", index, status) for index, status in enumerate(statuses))])


def parse_purchased_items(content, **settings):
    return load_purchased_items(write_log(content), **settings)


@pytest.mark.parametrize(
    "status",
    ["cancelled", "CANCELED", "wc-refunded", "Voided", "Payment failed", "expired", "closed", "交易关闭", "退款成功"],
)
def test_classifier_excludes_cancelled_status(status):
    assert parse_purchased_items(format_status_log("paid", status)) == {"u": "0"}


@pytest.mark.parametrize(
    "status", ["", "pending", "partially_refunded", "Not refunded", "refund rejected", "unfulfilled", "退款关闭", "odd"]
)
def test_classifier_keeps_other_status(status):
    assert parse_purchased_items(format_status_log("paid", status)) == {"u": "0 1"}


def test_summary_lists_each_status():
    summary = summarize_log(format_status_log("paid", "paid", "Closed", "test"))
    assert "Statuses: Closed 1 (left out), paid 2 (counted), test 1 (counted)" in summary


def test_settings_override_status_meanings():
    content = format_status_log("paid", "paid", "Closed", "test")
    assert parse_purchased_items(content, statuses="closed=purchase, test=ignore") == {"u": "0 1 2"}
    assert parse_purchased_items(content, status_column="none") == {"u": "0 1 2 3"}


def test_validation_suggests_mapping_when_no_row_is_purchase():
    with pytest.raises(InputError, match="say so in statuses"):
        parse_rows(format_status_log("closed", "closed"))
    with pytest.raises(InputError, match="say so in events"):
        parse_rows("user,item,event\nu,x,view\nu,y,rented\n")


def test_status_codes_require_mapping():
    with pytest.raises(InputError, match=r"1 \(2 rows\), 4 \(1 rows\)\. Set statuses"):
        parse_rows(format_status_log(1, 1, 4))
    assert load_purchased_items("log.csv", statuses="4=ignore") == {"u": "0 1"}
    assert parse_purchased_items(format_status_log(1, 1)) == {"u": "0 1"}


def test_status_column_is_detected_by_values():
    assert parse_purchased_items(format_status_log("completed", "cancelled", column="stage")) == {"u": "0"}
    assert parse_purchased_items("u,x,completed\nu,y,refunded\n") == {"u": "x"}
    assert parse_purchased_items(format_status_log("completed", "failed", column="email_sent")) == {"u": "0 1"}


def test_negative_refund_row_offsets_purchase():
    assert parse_purchased_items("user,item,qty,status\nu,x,1,paid\nu,y,1,paid\nu,x,-1,refunded\n") == {"u": "y"}


def test_classifier_subtracts_refunded_quantities():
    content = "user,item,qty,qty_refunded,returned_qty,is_cancelled\nu,x,3,1,1,0\nu,y,2,-2,,false\nu,z,1,,,true\n"
    assert parse_rows(content) == [("u", "x", 2)]
    assert "1 of cancelled orders, 1 refunded in full" in summarize_log(content)
    assert parse_rows("user,item,net_quantity,refunded_quantity\nu,x,1,1\n") == [("u", "x", 1)]


@pytest.mark.parametrize("header", [[], [("user", "item", "behavior_type")], [("user", "item", "what")]])
def test_event_column_is_detected_by_name_or_values(header):
    rows, statistics = load_log(write_log(format_csv(header + EVENT_ROWS)))
    event_names = [EventType(code).name for code in rows["event_type"]]
    assert event_names == ["PURCHASE", "VIEW", "CART", "FAVOURITE", "PURCHASE"]
    assert statistics.usable_row_count == 2
    assert statistics.other_event_row_count == 3


@pytest.mark.parametrize(("common_value", "rare_value"), [("sale", "regular"), ("alipay", "card")])
def test_event_detection_ignores_ambiguous_word(common_value, rare_value):
    content = "user,item,kind\n" + f"u,x,{common_value}\n" * 9 + f"u,y,{rare_value}\n"
    assert parse_purchased_items(content) == {"u": "x y"}


def test_event_detection_reads_headerless_taobao_log():
    content = format_csv((user, item, 2520377, event, 1511544070) for user, item, event in EVENT_ROWS)
    assert parse_purchased_items(content) == {"1": "11", "2": "13"}
    assert parse_purchased_items(content, user_column=1, item_column=2) == {"1": "11", "2": "13"}
    assert parse_rows(content)[0] == ("1", "11", 1, 1511544070, 0)


def test_event_codes_require_mapping():
    content = "user,item,action\nu,x,4\nu,y,1\nu,z,3\n"
    with pytest.raises(InputError, match=r"1 \(1 rows\), 3 \(1 rows\), 4 \(1 rows\)\. Set events"):
        parse_rows(content)
    assert parse_rows(content, events="4=purchase,1=view") == [("u", "x", 1, 0), ("u", "y", 1, 1)]
    assert parse_purchased_items(content, where="action = 4") == {"u": "x"}
    assert parse_purchased_items(content, event_column="none") == {"u": "x y z"}


def test_event_type_determines_count():
    content = "user,item,qty,event\nu,x,,view\nu,y,2,purchase\nu,y,2,refund\nu,,,search\n"
    assert parse_rows(content) == [("u", "x", 1, 1), ("u", "y", 2, 0), ("u", "y", -2, 0)]
