import json
import os
import re
import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from luigi.configuration import get_config

from grms_luigi.errors import InputError, SettingError
from support.databases import execute_sql
from support.example import CHECKOUT, EXAMPLE_PATH
from support.in_process import dispatch_command, run_cli
from support.learnable_logs import START_TIME, UNTIMED_COLUMNS, generate_rows, run_evaluate, write_rows
from support.reference import SECONDS_PER_DAY
from support.reports import extract_section_text, run_on_named_log, write_report


def test_report_omits_customers_passwords_and_malformed_rows():
    get_config().read_string("[grms]\ndb = mysql://shop:secret@127.0.0.1/shop")
    run_on_named_log()
    page = write_report()
    assert re.search(r"malformed</td><td[^>]*>1<", page)
    assert not re.search("example.com|private|secret|mysql", page)


def test_report_matches_evaluate_and_keeps_workdir(capsys):
    dispatch_command("run", write_rows("log.csv", generate_rows()), "--similarity", "cosine", "--top-n", 3)
    dispatch_command("evaluate", "log.csv", "--similarity", "cosine", "--top-n", 3, "--json")
    figures = json.loads(capsys.readouterr().out)
    files = sorted(Path("grms-work").rglob("*"))
    page = write_report()
    assert f"{figures['ndcg']:.4f}" in page
    assert f"{figures['baseline']['ndcg']:.4f}" in page
    assert sorted(Path("grms-work").rglob("*")) == files


def test_report_plots_example():
    dispatch_command("run", EXAMPLE_PATH)
    shares = re.findall(r"<title>([\d.]+)% of (\w+)", write_report())
    sizes = [len(line.split(",")) for line in (EXAMPLE_PATH.parent / "example" / "step1.txt").read_text().splitlines()]
    expected_shares = [sum(size in band for size in sizes) / len(sizes) for band in ([1], [2], [3, 4, 5])]
    assert [share for share, series in shares if series == "users"] == [
        f"{100 * share:.1f}" for share in expected_shares
    ]
    assert sum(float(share) for share, series in shares if series == "recommendations") == pytest.approx(100, abs=0.2)


@pytest.mark.parametrize("change", [lambda: write_rows("log.csv", generate_rows(seed=2)), lambda: os.remove("log.csv")])
def test_report_omits_quality_after_input_changes(change):
    dispatch_command("run", write_rows("log.csv", generate_rows()))
    change()
    page = write_report()
    assert "changed or gone" in page
    assert "Recall" not in page
    assert "A typical buyer" in page


def test_report_finds_input_from_another_directory(tmp_path, monkeypatch):
    dispatch_command("run", write_rows("log.csv", generate_rows()))
    os.mkdir("elsewhere")
    monkeypatch.chdir("elsewhere")
    assert "Recall" in write_report("--workdir", tmp_path / "grms-work")


def test_report_measures_query_snapshot():
    with closing(sqlite3.connect("shop.db")) as db, db:
        db.execute("create table sales (user, item)")
        db.executemany("insert into sales values (?, ?)", [row[:2] for row in generate_rows()])
    for _ in range(5):  # by then the first snapshot, which step 1 was made from, is pruned
        dispatch_command("run", "sqlite:///shop.db", "--query", "select * from sales where user <> 'private'")
    os.remove("shop.db")
    page = write_report()
    assert "Recall" in page
    assert "private" not in page


def test_report_omits_evaluation_error_text():
    Path("private.txt").write_text("u1")
    dispatch_command(
        "run",
        write_rows("log.csv", generate_rows(), UNTIMED_COLUMNS),
        "--min-support",
        999,
        "--force",
        "--exclude-users",
        "private.txt",
    )
    os.remove("private.txt")
    page = write_report()
    assert "could not be measured" in page
    assert "Nothing that may be recommended" in page
    assert "private" not in page


def test_report_opens_with_overview(capsys):
    dispatch_command("run", write_rows("log.csv", generate_rows(user_count=300)), "--all")
    figures = run_evaluate(capsys, "log.csv")
    sections = re.findall(r'<section id="(\w+)"', page := write_report())
    assert (sections[:5], sections[-1]) == (["freshness", "verdict", "changes", "pages", "samples"], "steps")
    assert re.search(
        r"21 December 2020 .* years before this run.* not reaching the log", extract_section_text(page, "freshness")
    )
    lead = figures["recall"] / figures["baseline"]["recall"] - 1
    verdict = extract_section_text(page, "verdict")
    assert f"{lead:.0%} better than {figures['baseline_name'].partition(' (')[0]}" in verdict
    assert f"{100 * figures['recall']:.1f} were on their list" in verdict
    assert f"{figures['product_page']['found']:.4f}" in extract_section_text(page, "quality")
    assert "The first run" in extract_section_text(page, "changes")
    assert "did not publish" not in extract_section_text(page, "pages")


def test_report_gives_no_age_for_future_purchase():
    future_time = datetime.now(UTC) + timedelta(hours=5, minutes=30)  # mid-hour, so the run's duration cannot matter
    rows = [f"u{index % 5},i{index % 7},{future_time - timedelta(hours=index):%F %T}\n" for index in range(20)]
    Path("log.csv").write_text("user,item,time\n" + "".join(rows))
    dispatch_command("run", "log.csv")
    freshness = extract_section_text(write_report(), "freshness")
    assert "under an hour" not in freshness
    assert "is dated 5 hours after this run" in freshness


def test_report_uses_product_table_names():
    dispatch_command(
        "run", CHECKOUT / "data/shop/orders.csv", "--products", CHECKOUT / "data/shop/products.csv", "--all"
    )
    titles = re.findall("<h3>(.*?)</h3>", re.search('id="pages".*?</section>', page := write_report(), re.S)[0])
    assert [" <code>" in title for title in titles] == [True] * 3
    assert "better than trending items" in page


def test_report_describes_changes_and_rollback():
    rows = generate_rows()
    dispatch_command("run", write_rows("log.csv", rows))
    dispatch_command("run", "log.csv", "--dry-run", "--top-n", 1)
    rows += [(f"u{user}", "novelty", 1, START_TIME + 99 * SECONDS_PER_DAY, f"n{user}") for user in range(85)]
    dispatch_command("run", write_rows("log.csv", rows), "--top-n", 10)
    with pytest.raises(InputError):
        dispatch_command("run", "private.csv")
    changes = extract_section_text(page := write_report(), "changes")
    for output in ("85 more rows", "with a list: 5 more", "top-n went from 20 to 10", "best sellers: novelty"):
        assert output in changes
    assert len(re.findall(r"\d\d:\d\d", extract_section_text(page, "runs"))) == 3
    assert "1 later run failed" in page
    assert not re.search("private|rollback", page)
    dispatch_command("rollback")
    assert "withdrawn by a rollback" in extract_section_text(write_report(), "freshness")


@pytest.mark.parametrize(
    ("output_path", "message"), [("grms.db", "must end in"), ("logs/report.html", "part of, the input")]
)
def test_report_refuses_to_overwrite_data(output_path, message):
    os.mkdir("logs")
    write_rows("logs/log.csv", generate_rows())
    dispatch_command("run", "logs")
    with pytest.raises(SettingError, match=message):
        dispatch_command("report", "--output", output_path)


def test_report_adds_chosen_customer_with_whole_list():
    dispatch_command("run", write_rows("log.csv", generate_rows()))
    os.remove("log.csv")
    with pytest.raises(InputError, match="user=nobody is not a customer"):
        write_report("--user", "nobody")
    page = write_report("--user", "u7", "--user", "u9")
    for user_id in ("u7", "u9"):
        table = re.search(f"Customer {user_id}<.*?(<table>.*?</table>)", page, re.S)[1]
        rows = execute_sql("sqlite:///grms.db", f"SELECT gid FROM results WHERE uid = '{user_id}' ORDER BY pos")
        assert re.findall('data-id="(.*?)"', table) == [item_id for (item_id,) in rows]
        assert len(rows) == 20


def test_report_shows_exposure_and_reranker_notes():
    item_ids = sorted({row.item for row in generate_rows()})
    lines = [f"{item_id},,{3 if item_id == '1-4' else 1}" for item_id in item_ids]
    Path("products.csv").write_text("\n".join(["sku,name,boost", *lines, "novelty,Teapot,2"]))
    dispatch_command("run", write_rows("log.csv", generate_rows()), "--products", "products.csv", "--all")
    os.remove("log.csv")
    page = write_report()
    exposure = extract_section_text(page, "exposure")
    for item_id, label in (("1-4", "1-4"), ("novelty", "Teapot novelty")):
        query = f"SELECT SUM(gid = '{item_id}'), COUNT(DISTINCT uid) FROM results"
        [(list_count, user_count)] = execute_sql("sqlite:///grms.db", query)
        assert f"{label} {list_count} of {user_count} personal lists" in exposure
    assert "product pages" in exposure
    assert re.search("not used for the users' lists.*not used for buying again", extract_section_text(page, "reranker"))


def test_report_shows_experiment_and_control_user():
    dispatch_command("run", write_rows("log.csv", generate_rows()), "--control-fraction", 0.5)
    printed = run_cli("experiment", "log.csv", "--control-fraction", 0.5, "--start-date", "2020-11-01")
    os.remove("log.csv")
    [(user_id,)] = execute_sql("sqlite:///grms.db", "SELECT MIN(uid) FROM results_assignment WHERE variant = 'control'")
    page = write_report("--user", user_id)
    experiment = extract_section_text(page, "experiment")
    figures = re.findall(r"[-+]?[\d.]*\d%?", printed[printed.index("Minimum detectable effect") :].split("\n\n")[0])
    assert "Orders per user" in experiment
    assert set(figures) <= set(re.findall(r"[-+]?[\d.]*\d%?", experiment))
    customers = extract_section_text(page, "samples")
    assert (customers.count("in the control group"), customers.count("Recommended Reason")) == (1, 3)
