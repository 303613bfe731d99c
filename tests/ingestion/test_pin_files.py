"""Reading `pinned-items`."""

from datetime import date, datetime
from pathlib import Path

import polars as pl
import pytest

from grms_luigi.errors import InputError
from grms_luigi.ingestion import IngestionSettings, read_pins

START = int(datetime.fromisoformat("2025-11-01T00:00Z").timestamp())
END = int(datetime.fromisoformat("2025-12-01T00:00Z").timestamp())
HEADER = "item,position,source_item,start_time,end_time\n"


def read_text(text, **settings):
    Path("pins.csv").write_text(text)
    return read_pins("pins.csv", None, IngestionSettings(**settings)).rows()


@pytest.mark.parametrize(
    "text",
    [
        HEADER + "007,2,B,2025-11-01,2025-11-30\n",
        HEADER + "007,2.0,B,2025-10-31T19:00:00-05:00,2025-12-01 00:00\n,,,,\n",
        HEADER + f"007,2,B,{START},{END}\n" + HEADER + f"007,2,B,{START},{END}\n",
        "\ufeffNote;Valid until;Starts at;Source SKU;Pos;SKU\r\nsale;30.11.2025;01.11.2025;B;2;007\r\n",
        '{"item": "007", "position": 2, "source_item": "B", "start_time": "11/1/2025", "end_time": "11/30/2025"}\n',
    ],
)
def test_read_pins_accepts_saved_forms(text):
    assert read_text(text) == [("007", 2, "B", START, END)]


@pytest.mark.parametrize(
    "text", ["item,position\nA,1\n", "A,1\n", HEADER + "A,1,NULL,0000-00-00 00:00:00,9999-12-31 23:59:59\n"]
)
def test_read_pins_leaves_optional_values_null(text):
    assert read_text(text) == [("A", 1, None, None, None)]


@pytest.mark.parametrize("text", ["", HEADER])
def test_read_pins_accepts_empty_file(text):
    assert read_text(text) == []


def test_read_pins_includes_day_of_typed_date():
    pl.DataFrame({"item": [7], "position": [1.0], "end_time": [date(2025, 11, 30)]}).write_parquet("pins.parquet")
    assert read_pins("pins.parquet", None, IngestionSettings()).rows() == [("7", 1, None, None, END)]


def test_read_pins_uses_date_order_for_ambiguous_dates():
    assert read_text(HEADER + "A,1,,01/11/2025,\n", date_order="day-first") == [("A", 1, None, START, None)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("item\nA\n", "line 2: has no position"),
        ("item,position\nA,1\nB,\n", "line 3: has no position"),
        ("item,position\nA,1\n,2\n", "line 3: has no item"),
        ("item,position\nA,0\n", "line 2: the position '0' is not a whole number from 1 up"),
        ("item,position\nA,1.5\n", "the position '1.5'"),
        ("item,position\nA,top\n", "the position 'top'"),
        ("item,position,end_tme\nA,1,2025-01-01\n", "has the column 'end_tme'. Name it end_time"),
        (HEADER + "A,1,,soon,\n", "line 2: the time 'soon'"),
        (HEADER + "A,1,,01/11/2025,\n", "date-order may be missing"),
        (HEADER + "A,1,,2025-11-02,2025-11-01\n", "line 2: its end_time is not after its start_time"),
    ],
)
def test_read_pins_rejects_bad_input(text, message):
    with pytest.raises(InputError, match=message):
        read_text(text)
