"""The steps' per-record forms, which `grms trace` runs, against the reference."""

from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl
import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from grms_luigi import DuplicateDataForResult, SaveToFile
from grms_luigi.inspection.trace.step_jobs import trace_steps
from grms_luigi.mapreduce.build import build_task
from grms_luigi.model.reranking import selection
from grms_luigi.runs.summary import find_latest_summary
from support.random_logs import (
    FILTER_SETTINGS,
    LOGS,
    REGRESSION_SETTINGS,
    SCORING_SETTINGS,
    add_browse_events,
    assert_rows_close,
    generate_irregular_log,
    generate_sparse_log,
    write_task_settings,
)
from support.reference import ReferenceRecommender


def compute_both_forms(log, overrides):
    """Return the rows of the per-record form and of the run, and the run's notes."""
    with TemporaryDirectory() as directory:
        task_settings = write_task_settings(Path(directory), log, overrides | {"threads": 1})
        build_task(SaveToFile(path=f"{directory}/out.parquet", **task_settings))
        run_rows = pl.read_parquet(f"{directory}/out.parquet", columns=[0, 1, 2]).rows()
        summary = find_latest_summary(str(task_settings["workdir"]), DuplicateDataForResult)
        *_, last_trace = trace_steps(summary, last_number=None, is_keyed=True)
    rows = [(record.key, *record.value[:2]) for record in last_trace.outputs]
    return sorted(rows, key=lambda row: row[0]), run_rows, summary.notes


@settings(max_examples=30)
@example(generate_irregular_log(), False, {"similarity": "auto", "basket": "order", "top_n": 3, "neighbours": 4})
@given(LOGS, st.booleans(), REGRESSION_SETTINGS | st.fixed_dictionaries(SCORING_SETTINGS, optional=FILTER_SETTINGS))
def test_per_record_lists_match_reference(log, has_browse_events, overrides):
    if has_browse_events:
        log = add_browse_events(log)
    reference = ReferenceRecommender(log, **overrides)
    assume(reference.user_purchases and reference.basket_purchases)
    expected = reference.compute_lists()
    assume(expected)
    rows, _, _ = compute_both_forms(log, overrides)
    assert_rows_close(rows, expected)


@pytest.mark.parametrize(
    ("seed", "overrides"),
    [(1, {"top_n": 3}), (2, {"top_n": 0, "exclude_items": ["i1", "i2"]}), (3, {"top_n": 20, "repeat_items": "all"})],
)
def test_per_record_lists_match_reranked_run(monkeypatch, seed, overrides):
    monkeypatch.setattr(selection, "CANDIDATE_COUNT", 12)  # fewer than the log's items
    log = add_browse_events(generate_sparse_log(seed, users=40, items=30, rows=300), seed)
    rows, run_rows, notes = compute_both_forms(log, overrides | {"similarity": "auto", "rerank": "on"})
    assert any(note.startswith("Reranked the users' lists") for note in notes)
    assert_rows_close(rows, run_rows)
