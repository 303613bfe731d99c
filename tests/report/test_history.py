import random
from pathlib import Path

import pytest

from grms_luigi import DuplicateDataForResult
from grms_luigi.mapreduce.build import build_task
from grms_luigi.report.history import RunHistory
from grms_luigi.report.page import render_report
from grms_luigi.runs.summary import find_latest_summary
from support.in_process import dispatch_command
from support.learnable_logs import START_TIME, UNTIMED_COLUMNS, generate_rows, write_rows
from support.reference import SECONDS_PER_DAY, Row
from support.reports import extract_section_text

ROWS = sorted(generate_rows(user_count=30), key=lambda row: row.time)
NEW_ROW = Row("u1", "all-1", 1, ROWS[-1].time + 3 * SECONDS_PER_DAY, "new")


def publish_log(rows, *flags, path="log.csv", columns=Row._fields):
    dispatch_command("run", write_rows(path, rows, columns), "--similarity", "cosine", *flags)


def read_latest_summary():
    return find_latest_summary("grms-work", DuplicateDataForResult)


def read_changes():
    return extract_section_text("".join(render_report(read_latest_summary(), "", [], {})), "changes")


@pytest.mark.parametrize(
    ("rows", "expected_text"),
    [
        ([*ROWS[1:], NEW_ROW], "Newer purchases Since"),
        ([*ROWS[3:], NEW_ROW], "Newer purchases, in 2 fewer rows"),
        ([NEW_ROW._replace(time=START_TIME), *ROWS[1:]], "The log changed"),
        (ROWS[1:], "? 1 fewer row Since"),
    ],
    ids=["rolling", "rolling_and_shorter", "edited", "shorter"],
)
def test_changes_describe_log_content(rows, expected_text):
    publish_log(ROWS)
    publish_log(rows)
    assert expected_text in read_changes()


def test_changes_detect_rolling_log_without_times():
    publish_log(ROWS, columns=UNTIMED_COLUMNS)
    publish_log([*ROWS[1:], NEW_ROW], columns=UNTIMED_COLUMNS)
    assert "The log changed" in read_changes()


def test_changes_ignore_file_name_and_row_order():
    Path("deny.txt").write_text("all-1")
    publish_log(ROWS, "--exclude-items", "deny.txt", "--threads", 1)
    Path("deny.txt").write_text("all-2")
    shuffled_rows = random.Random(1).sample(ROWS, len(ROWS))
    publish_log(shuffled_rows, "--exclude-items", "deny.txt", "--threads", 3, path="next.csv")
    changes = read_changes()
    assert "No new rows" in changes
    assert "The rows of exclude-items changed" in changes


def test_previous_run_is_the_one_that_was_live():
    """Follow a random series of runs and rollbacks with a model of the table and its backup."""
    generator = random.Random(1)
    live_top_n = backup_top_n = None
    for _ in range(8):
        top_n = generator.choice([size for size in (3, 4, 5) if size != live_top_n])
        publish_log(ROWS, "--top-n", top_n, "--force")
        previous = RunHistory.from_summary(read_latest_summary()).previous
        assert (previous and previous.summary.settings.top_n) == live_top_n
        backup_top_n, live_top_n = live_top_n, top_n
        if backup_top_n and generator.random() < 0.6:
            dispatch_command("rollback")
            live_top_n = backup_top_n


def test_previous_run_ignores_other_destinations():
    def build_step(top_n):
        build_task(DuplicateDataForResult(purchases="log.csv", similarity="cosine", top_n=top_n))
        return RunHistory.from_summary(read_latest_summary())

    publish_log(ROWS, "--top-n", 2, "--table", "other")
    publish_log(ROWS, "--top-n", 3, "--db", "sqlite:///other.db")
    publish_log(ROWS, "--top-n", 4, "--output", "lists.csv")
    assert build_step(top_n=5).previous is None
    publish_log(ROWS, "--top-n", 6)
    history = RunHistory.from_summary(read_latest_summary())
    assert (history.previous, len(history.recent)) == (None, 1)
