"""`exclude-recent-days`: each run's lists are those of `exclude-pairs` with the destination's earlier rows."""

import json
import random
import re
from datetime import datetime, timedelta
from pathlib import Path

import polars as pl
import pytest

from grms_luigi import SaveToFile
from grms_luigi.errors import GuardError, StorageError
from grms_luigi.mapreduce.workdir import Workdir
from grms_luigi.runs.destination_id import DestinationId
from grms_luigi.runs.history import History, get_series_key
from grms_luigi.tasks import save_task
from support.databases import read_table_rows
from support.in_process import dispatch_command, run_cli
from support.results import ROWS_A, build_result_set
from support.shop import write_shop

MONDAY = datetime(2026, 1, 5, 6).astimezone()
SHOP_FLAGS = ("log.csv", "--top-n", 3, "--threads", 1)
DESTINATION = DestinationId("/mail/email.csv")


@pytest.fixture
def run_on_day(monkeypatch):
    """Return a function that runs the shop with `exclude-recent-days` 7, `day` days after `MONDAY`."""
    write_shop(seed=1)

    def run_shop(day, *flags):
        monkeypatch.setattr(save_task, "get_run_time", lambda: MONDAY + timedelta(day))
        return run_cli("run", *SHOP_FLAGS, "--exclude-recent-days", 7, *flags)

    return run_shop


def read_file_pairs(path="email.csv"):
    return set(pl.read_csv(path).select("uid", "gid").rows())


def read_table_pairs(table="results"):
    return {row[:2] for row in read_table_rows(table=table)}


def read_history_pairs():
    return {pair for path in Path("grms-work/grms-history").rglob("*.parquet") for pair in pl.read_parquet(path).rows()}


def list_publications():
    return sorted(Path("grms-work/grms-history").glob("*/publication.json"))


def record_publication(published_at, day_count=7):
    History(Workdir("grms-work")).add_publication(DESTINATION, build_result_set(ROWS_A), day_count, published_at)


def select_times(run_time, day_count=7):
    publications = History(Workdir("grms-work")).select_recent(DESTINATION, day_count, run_time)
    return [publication.published_at for publication in publications]


@pytest.mark.parametrize("seed", range(2))
def test_lists_equal_those_of_exclude_pairs(run_on_day, seed):
    generator = random.Random(seed)
    flags = [("--products", "products.csv"), ("--similarity", "count", "--fill", "popular")][seed]
    pairs_by_day = {}
    for day in sorted(generator.sample(range(12), 3)):
        write_shop(seed=10 * seed + day)
        path = f"email-{MONDAY + timedelta(day):%F}.csv"
        run_on_day(day, *flags, "--output", path, "--threads", generator.randint(2, 4))
        recent_pairs = [pair for other, pairs in pairs_by_day.items() if day - other <= 7 for pair in pairs]
        Path("pairs.csv").write_text("user,item\n" + "".join(f"{user},{item}\n" for user, item in recent_pairs))
        run_cli("run", *SHOP_FLAGS, *flags, "--exclude-pairs", "pairs.csv", "--output", f"expected-{day}.csv")
        assert Path(path).read_text() == Path(f"expected-{day}.csv").read_text()
        pairs_by_day[day] = read_file_pairs(path)
        assert pl.read_csv(path)["uid"].unique_counts().min() == 3
    assert recent_pairs


def test_rerun_on_same_day_gives_same_file(run_on_day):
    run_on_day(0, "--output", "email.csv")
    first_pairs = read_file_pairs()
    run_on_day(7, "--output", "email.csv")
    assert not first_pairs & read_file_pairs()
    expected_text = Path("email.csv").read_text()
    assert "Already up to date" in run_on_day(7.2, "--output", "email.csv")
    Path("email.csv").unlink()
    run_cli("clean", "--all")
    run_on_day(7.7, "--output", "email.csv")
    assert Path("email.csv").read_text() == expected_text
    assert len(list_publications()) == 2


def test_each_table_has_own_history(run_on_day):
    run_on_day(0, "--all")
    first_pairs = {table: read_table_pairs(table) for table in ("results", "results_again")}
    run_on_day(1, "--all")
    assert not any(pairs & read_table_pairs(table) for table, pairs in first_pairs.items())
    run_on_day(1, "--table", "other")
    assert read_table_pairs("other") == first_pairs["results"]


def test_rollback_withdraws_publication(run_on_day):
    run_on_day(0)
    run_on_day(1)
    withdrawn_pairs = read_table_pairs()
    run_cli("rollback")
    run_on_day(2, "--force")
    assert read_table_pairs() == withdrawn_pairs


def test_unchanged_table_is_recorded_again(run_on_day):
    run_on_day(0)
    first_pairs = read_table_pairs()
    assert "Already up to date" in run_on_day(20)
    run_on_day(21)
    assert not first_pairs & read_table_pairs()


def test_dry_run_and_refused_run_record_nothing(run_on_day):
    run_on_day(0)
    expected_publications = list_publications()
    run_on_day(1, "--dry-run")
    write_shop(seed=1, orders=40)
    with pytest.raises(GuardError, match="The log has 120 rows"):
        run_on_day(2)
    assert list_publications() == expected_publications


def test_guards_accept_lists_that_history_shortens(run_on_day):
    flags = ("--similarity", "count", "--top-n", 10)
    run_on_day(0, *flags)
    first_count = len(read_table_pairs())
    run_on_day(1, *flags)
    assert len(read_table_pairs()) < first_count / 2


def test_exclude_users_erases_history_of_every_destination(run_on_day):
    run_on_day(0, "--output", "email.csv")
    run_on_day(0)
    expected_pairs = {pair for pair in read_history_pairs() if pair[0] != "u007"}
    assert expected_pairs != read_history_pairs()
    Path("excluded.txt").write_text("u007\n")
    run_on_day(1, "--exclude-users", "excluded.txt", "--dry-run")
    run_cli("run", *SHOP_FLAGS, "--table", "other", "--exclude-users", "excluded.txt")
    assert read_history_pairs() == expected_pairs
    assert not [path for path in Path("grms-work").rglob("*") if path.is_file() and b"u007" in path.read_bytes()]


def test_trace_applies_history(run_on_day, capsys):
    for day in (0, 1):
        run_on_day(day)
    dispatch_command("trace", 7, "--key", "u007")
    traced_items = re.findall(r"-> u007  (\w+)  \d+", capsys.readouterr().out.partition("\nReduce:")[2])
    assert traced_items == [item for user, item, _ in read_table_rows() if user == "u007"]


def test_unregister_removes_history_with_last_file_of_series(run_on_day):
    for day, path in ((0, "week-1.csv"), (7, "week-2.csv")):
        run_on_day(day, "--output", path)
    run_cli("unregister", "--table", "week-1.csv")
    assert len(list_publications()) == 2
    run_cli("unregister", "--table", "week-2.csv")
    assert list_publications() == []


@pytest.mark.parametrize("hour", [0, 6, 23.99])
@pytest.mark.parametrize("delay_minutes", [-20, 0, 20])
def test_select_recent_tolerates_early_or_late_start(hour, delay_minutes):
    times = [MONDAY + timedelta(weeks=week, hours=hour - 6) for week in range(2)]
    for published_at in times:
        record_publication(published_at)
    assert select_times(times[1] + timedelta(weeks=1, minutes=delay_minutes)) == times[1:]


def test_select_recent_keeps_window_of_first_run_of_day():
    late_monday = MONDAY + timedelta(hours=17.9)
    record_publication(late_monday)
    record_publication(late_monday + timedelta(weeks=1, minutes=20))
    assert select_times(late_monday + timedelta(weeks=1, hours=20)) == [late_monday]


def test_add_publication_prunes_only_what_no_setting_needs():
    for day, day_count in ((0, 7), (1, 28), (10, 1)):
        record_publication(MONDAY + timedelta(day), day_count)
    assert select_times(MONDAY + timedelta(11), day_count=99) == [MONDAY + timedelta(1), MONDAY + timedelta(10)]


def test_history_has_stored_format():
    record_publication(MONDAY)
    [path] = list_publications()
    fingerprint = build_result_set(ROWS_A).fingerprint
    expected_record = {"format": 1, "published": MONDAY.isoformat(), "days": 7, "fingerprint": fingerprint}
    assert json.loads(path.read_text()) == expected_record
    assert path.parent.name.startswith("120ae6fbf0ecfc598796e4bd36a1ccdf-")
    assert read_history_pairs() == {row[:2] for row in ROWS_A}


def test_save_task_rejects_damaged_history():
    record_publication(MONDAY)
    list_publications()[0].write_text("{")
    with pytest.raises(StorageError, match=r"publication\.json, in the history of exclude-recent-days, is damaged"):
        SaveToFile(purchases="log.csv", path=DESTINATION.name, exclude_recent_days=7).requires()


@pytest.mark.parametrize(
    "name_format",
    [
        "%F",
        "%Y%m%d",
        "%Y/%m/%d",
        "%F_%H%M",
        "%FT%T",
        "%d.%m.%Y",
        "%m-%d-%y",
        "%d%b%Y",
        "%G-W%V",
        "%Y-%m",
        "week%V",
        "%s",
    ],
)
def test_series_key_ignores_date(name_format):
    names = [f"/shop1/email_{MONDAY + timedelta(day, hours=day):{name_format}}.csv" for day in range(0, 400, 7)]
    assert len({get_series_key(DestinationId(name)) for name in names}) == 1


def test_series_key_distinguishes_other_numbers():
    names = [
        "store-1",
        "store-2",
        "store-2001",
        "store-2002",
        "store-123456",
        "store-123457",
        "a-20260105",
        "b-20260105",
    ]
    assert len({get_series_key(DestinationId(name)) for name in names}) == len(names)
