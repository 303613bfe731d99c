"""`grms trace`, as text and as a page."""

import html
import itertools
import json
import math
import os
import re
import shutil
import sqlite3
import subprocess
import textwrap
from contextlib import closing
from pathlib import Path

import pytest

from grms_luigi import DuplicateDataForResult
from grms_luigi.cli import trace as trace_command
from grms_luigi.cli.arguments import parse_arguments
from grms_luigi.errors import InputError, ResourceLimitError, SettingError
from grms_luigi.inspection.trace.classic_jobs import trace_classic_job
from grms_luigi.inspection.trace.page_graph import PageGraph
from grms_luigi.inspection.trace.rendering import render_text
from grms_luigi.inspection.trace.step_jobs import SUBSET_COMMANDS, trace_steps
from grms_luigi.inspection.trace.tracer import Job, RecordLimitError, RecordType, select_required_jobs, trace_jobs
from grms_luigi.runs.summary import find_latest_summary
from support.classic_cases import (
    EDGE_CASES,
    SAMPLES_DIRECTORY,
    format_arguments,
    sort_by_key,
    write_edge_case,
    write_file,
)
from support.commands import run_command
from support.example import CHECKOUT, EXAMPLE_PATH, read_example_lines
from support.in_process import run_cli
from support.random_logs import add_browse_events, generate_sparse_log, write_task_settings
from support.requirements import require_dependency
from support.shop_rules import write_random_shop

SHOP_DIRECTORY = CHECKOUT / "data" / "shop"
MARKUP = "</script><img/src=x/onerror=document.title='run'>{{7*7}}&amp;全脂牛奶"
CHROMIUM_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --allow-file-access-from-files"
)
# A page that frames the trace, clicks records in it, and reports what the browser then shows.
INSPECTOR_PAGE = """<meta charset="utf-8"><pre></pre><iframe src="trace.html" width="%d" height="700"></iframe><script>
onload = () => {
  const page = frames[0].document;
  const selectAll = selector => [...page.querySelectorAll(selector)];
  const getColour = element => frames[0].getComputedStyle(element).backgroundColor;
  const getVisible = () => selectAll(".record").filter(button => button.offsetHeight);
  const matchLegend = legend => getVisible().filter(button => getColour(button) == getColour(selectAll(legend)[0]));
  const getText = button => [...button.querySelectorAll("bdi")].map(field => field.textContent).join(" ");
  const getTexts = buttons => [...new Set(buttons.map(getText))];
  const isInLastStep = button => button.closest("section") == selectAll("section").at(-1);
  const getState = () => ({
    ancestors: getTexts(matchLegend("#before")),
    selectedCount: matchLegend("#picked").length,
    descendants: getTexts(matchLegend("#after")),
    lastStepAncestors: getTexts(matchLegend("#before").filter(isInLastStep)),
    visibleCount: getVisible().length,
  });
  const states = %s.map(action => {
    if (action == "Escape") page.dispatchEvent(new KeyboardEvent("keydown", {key: action}));
    else (selectAll(".record").find(button => getText(button) == action) ?? page.querySelector(action)).click();
    return getState();
  });
  document.querySelector("pre").textContent = JSON.stringify({
    states,
    text: page.body.innerText,
    title: page.title,
    externalElementCount: selectAll("img, link, iframe, [src]").length,
    requestCount: frames[0].performance.getEntriesByType("resource").length,
    overflowPixels: page.documentElement.scrollWidth - page.documentElement.clientWidth,
  });
};
</script>"""


@pytest.fixture
def run_trace(capsys):
    """Run `grms trace`, and return its standard output."""

    def run_and_capture(*arguments):
        capsys.readouterr()
        trace_command.run_command(*parse_arguments(["trace", *map(str, arguments)]))
        return capsys.readouterr().out

    return run_and_capture


def inspect_in_browser(actions, width=1200):
    """Open trace.html, and perform each action: a record's text, a selector to click, or "Escape"."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    require_dependency(chromium, "Chromium")
    inspector_path = Path(write_file("inspector.html", INSPECTOR_PAGE % (width, json.dumps(actions)))).absolute()
    flags = [*CHROMIUM_FLAGS.split(), f"--user-data-dir={Path.cwd()}/profile"]
    if os.geteuid() == 0:
        flags.append("--no-sandbox")
    process = subprocess.run(
        [chromium, *flags, "--dump-dom", inspector_path.as_uri()], capture_output=True, timeout=120
    )
    return json.loads(html.unescape(re.search("<pre>(.*?)</pre>", process.stdout.decode())[1]))


def parse_output_rows(trace_text):
    """Return the fields of each line that the reducer wrote."""
    reduce_lines = trace_text.partition("\nReduce:")[2].splitlines()
    return [line.removeprefix("    -> ").split("  ") for line in reduce_lines if "->" in line]


def build_job(number, input_numbers, mapper, reducer):
    return Job(number, "Job", "It adds.", input_numbers, mapper, reducer, "{}\t{}".format)


def sum_values(key, values):
    yield key, sum(values)


def count_repeated_values(key, values):
    if len(values) > 1:
        yield key, len(values)


SPEND_JOB = build_job(1, (0,), lambda user, sale: [(user, sale[1])], sum_values)
SALES_JOB = build_job(2, (0,), lambda _, sale: [(sale[0], 1)], count_repeated_values)
TOTAL_JOB = build_job(3, (1,), lambda _, amount: [("all", amount)], sum_values)
LOG = [("ann", ("tea", 2)), ("bo", ("tea", 3)), ("ann", ("rye", 4))]


def test_render_text_shows_each_phase_with_counts():
    [trace] = trace_jobs(LOG, [SALES_JOB])
    expected_text = """\
        Step 2, Job: It adds.

        Map: 3 records from the input, 3 pairs emitted
          ann  (tea, 2)
            -> tea  1
          bo  (tea, 3)
            -> tea  1
          ann  (rye, 4)
            -> rye  1

        Shuffle: 2 groups
          rye  [1]
          tea  [1, 1]

        Reduce: 1 record written
          rye  (1 value)
            -> nothing
          tea  (2 values)
            -> tea  2"""
    assert list(render_text(trace)) == textwrap.dedent(expected_text).splitlines()


def test_filter_by_id_matches_input_and_emitted_keys():
    [trace] = trace_jobs(LOG, [SALES_JOB])
    assert [record.key for record in trace.filter_by_id("tea").inputs] == ["ann", "bo"]
    assert [group.text for group in trace.filter_by_id("bo").groups] == ["tea\t[1, 1]"]
    assert "Map: 1 of 3 records from the input, 1 of 3 pairs emitted" in render_text(trace, "bo")
    assert not trace.filter_by_id("te").inputs


def test_trace_jobs_feeds_outputs_to_later_jobs():
    spend_trace, total_trace = trace_jobs(LOG, select_required_jobs(3, [SPEND_JOB, SALES_JOB, TOTAL_JOB]))
    assert total_trace.inputs == spend_trace.outputs
    assert [record.text for record in total_trace.outputs] == ["all\t9"]


def test_trace_jobs_stops_endless_mapper():
    endless_job = build_job(1, (0,), lambda *_: itertools.repeat(("key", 1)), None)
    with pytest.raises(RecordLimitError, match="max_records=30000"):
        list(trace_jobs(LOG, [endless_job]))


@pytest.mark.parametrize("job_name", EDGE_CASES)
def test_classic_trace_ends_with_job_output(job_name, run_trace):
    case = write_edge_case(job_name)
    last_trace = trace_classic_job(case.task_class(**case.arguments))[-1]
    lines = [last_trace.job.format_line(record.key, record.value) for record in last_trace.outputs or last_trace.pairs]
    assert sort_by_key(lines) == case.expected_lines
    noun = "pairs emitted" if job_name == "join" else "records written"
    assert f"{len(case.expected_lines)} {noun}" in run_trace(job_name, *format_arguments(case.arguments))


def test_classic_trace_reads_edge_list(run_trace):
    assert "-> 2-3  1" in run_trace("common-friends", write_file("edges.txt", "from\tto\n1\t2\n1\t3\n"))


def test_trace_escapes_control_characters(run_trace):
    assert "a.txt  \\x1b[2J" in run_trace("word-count", write_file("a.txt", "\x1b[2J"))


@pytest.mark.parametrize(
    ("arguments", "error_class", "message"),
    [
        ([], SettingError, "Name a step"),
        (["word-count"], SettingError, "Name the input"),
        (["word-count", "long.txt"], ResourceLimitError, "over 500 lines.*head -n 30"),
        (["word-count", "large.txt"], ResourceLimitError, "over 1 MB.*head -n 30"),
        (["word-count", "wide.txt"], ResourceLimitError, "over 30,000 records.*head -n 30"),
        (["word-count", "long.txt", "--output", "long.txt"], SettingError, "must end in .html"),
        (["word-count", "in.html", "--output", "in.html"], SettingError, "part of the input"),
        (["word-count", "in.html", "--n", "1"], SettingError, "only for top-n"),
        (["top-n", "in.html"], InputError, "in.html has a line that is not"),
    ],
)
def test_trace_rejects_invalid_arguments(run_trace, arguments, error_class, message):
    write_file("long.txt", "w\n" * 501)
    write_file("large.txt", "w " * 600_000)
    write_file("wide.txt", " ".join(map(str, range(20_000))))
    write_file("in.html", "w")
    with pytest.raises(error_class, match=message):
        run_trace(*arguments)
    assert Path("in.html").read_text() == "w"


def test_step_traces_write_lines_of_example(run_trace):
    run_cli("run", EXAMPLE_PATH)
    for step_number in (1, 2, 3, 4, 6, 7):
        expected_rows = [line.split("\t") for line in read_example_lines(step_number)]
        assert sorted(parse_output_rows(run_trace(step_number))) == sorted(expected_rows)
    first_matrix_row = [line.split("\t") for line in read_example_lines(2)[:5]]
    expected_scores = [[f"10005,{item}", count] for _, item, count in first_matrix_row]
    assert sorted(parse_output_rows(run_trace(5, "--key", 10005))) == expected_scores
    assert run_trace(1, "--key", 9) == ""  # a row number is not an id


def test_page_links_example_score_to_log(run_trace):
    run_cli("run", EXAMPLE_PATH)
    run_trace("--output", "trace.html")
    [state] = inspect_in_browser(["10005,20007 1"])["states"]
    assert "20001 20007  1" in state["ancestors"]
    purchases = re.findall(r"line (\d+) \(user=(\d+), item=(\d+)", "\n".join(state["ancestors"]))
    assert [purchase[1:] for purchase in purchases] == [("10001", "20001"), ("10001", "20007"), ("10005", "20001")]
    assert purchases[-1][0] == "15"
    assert state["lastStepAncestors"] == []  # step 7 reads the baskets too, but after the score is computed
    assert "10005 20007  1" in state["descendants"]
    assert not any(text.startswith("10001") for text in state["descendants"])


def publish_sample_lists(log_path):
    """Return the user, item and score of each row of the lists."""
    run_cli("run", log_path, "--products", SHOP_DIRECTORY / "products.csv", "--output", "lists.tsv")
    rows = [line.split("\t")[:3] for line in Path("lists.tsv").read_text().splitlines()]
    return [row for row in rows if row[0] != "uid"]


def test_keyed_trace_matches_lists_of_sample_shop(run_trace):
    expected_rows = [row for row in publish_sample_lists(SHOP_DIRECTORY / "orders.csv") if row[0] == "1001"]
    assert expected_rows
    assert parse_output_rows(run_trace(7, "--key", "1001")) == expected_rows


def test_page_shows_one_user_of_sample_shop(run_trace):
    user, product, score = publish_sample_lists(SHOP_DIRECTORY / "orders.csv")[0]
    run_trace("--output", "trace.html")
    report = inspect_in_browser([f"{user} {product}  {score}"])
    assert f"the records of {user}" in report["text"]
    assert any(text.startswith("orders.csv, line") for text in report["states"][0]["ancestors"])
    assert report["states"][0]["visibleCount"] <= 700  # the rest are created on scrolling


def test_page_shows_records_of_key(run_trace):
    run_cli("run", EXAMPLE_PATH)
    run_trace("--key", 10005, "--output", "trace.html")
    graph = json.loads(re.search(r'id="graph">(.*?)</script>', Path("trace.html").read_text())[1])
    list_lines = [graph["texts"][record][0] for record in graph["steps"][-1][-1]]
    assert list_lines == [line for line in read_example_lines(7) if line.startswith("10005")]
    with pytest.raises(SettingError, match="No record has key=9"):
        run_trace("--key", 9, "--output", "trace.html")


@pytest.fixture
def timed_traces():
    """Trace a reranked run on a seeded log with times, returns, browsing and boosts."""
    log = add_browse_events(generate_sparse_log(1, users=25, items=20, rows=120))
    write_task_settings(Path(), log, {})
    write_file("products.csv", "sku,boost\n" + "".join(f"i{item},{1 + item % 3 / 2}\n" for item in range(20)))
    run_cli("run", "log.csv", "--products", "products.csv", "--rerank", "on", "--top-n", 15, "--output", "lists.tsv")
    return trace_steps(find_latest_summary("grms-work", DuplicateDataForResult), last_number=None, is_keyed=True)


def evaluate_derivation(text):
    """Evaluate the arithmetic that the trace prints, without the names of its terms."""
    expression = text.split(", from the co-occurrence")[0].removesuffix(", rounded up").split(", for being new")[0]
    if match := re.fullmatch(r"(\d+) \(not in the group.*?: (.*)\)( × .*)", expression):
        assert evaluate_derivation(match[2]) == pytest.approx(int(match[1]), rel=1e-5, abs=1)
        expression = match[1] + match[3]
    expression = re.sub(r" \([^()]*\)", "", expression).translate(str.maketrans("[]×", "()*")).replace("^", "**")
    return eval(expression)


def is_launched(output):
    return "launch share" in output.value[1].derivation


def test_explanations_reproduce_each_number(timed_traces):
    cooccurrences, matrix, vectors, partial_scores, scores, lists = timed_traces[1:]
    expected_values = [(record, record.value) for record in (*cooccurrences.pairs, *scores.outputs)]
    expected_values += [(record, record.value) for record in partial_scores.outputs if type(record.value) is float]
    expected_values += [(record, *record.value.values()) for record in matrix.outputs]
    expected_values += [(record, record.value.weight) for record in vectors.pairs]
    expected_values += [(record, record.value[1]) for record in lists.outputs]
    all_lines = []
    for record, expected in expected_values:
        lines = record.explain_parts(record.list_parts())
        value = evaluate_derivation(lines[0].partition(" = ")[2] or lines[0]) if lines else sum(record.sources[0].value)
        assert math.isclose(value, expected, rel_tol=1e-4, abs_tol=1 if record.job.number > 5 else 0)
        all_lines += lines
    for term in ("reranker's factor", "selling well now", "boost", "not in the group", "looked at it", "launch share"):
        assert any(term in line for line in all_lines)


def test_step_7_explains_each_omitted_score(timed_traces):
    for group in timed_traces[-1].groups:
        scored_items = {value[0] for value in group.value if isinstance(value, tuple)}
        listed_items = {output.value[0] for output in group.derived_records}
        explained_items = {line.partition(":")[0] for line in group.explain_parts(group.list_parts())}
        launched_items = {output.value[0] for output in group.derived_records if is_launched(output)}
        assert explained_items == scored_items - (listed_items - launched_items)


def test_lineage_reaches_only_rows_of_contributing_items(timed_traces):
    sources_by_node = PageGraph(timed_traces).sources_by_node
    matrix_entries = {(record.key, item) for record in timed_traces[2].outputs for item in record.value}
    weighted_items = {(pair.value.user, pair.key) for pair in timed_traces[3].pairs}
    for output in timed_traces[-1].outputs:
        user, item = output.key, output.value[0]
        nodes = [(output, None)]
        for node in nodes:
            nodes += sources_by_node[node]
        rows = [record.value for record, _ in nodes if record.type is RecordType.LOG]
        linked_items = {own for buyer, own in weighted_items if buyer == user and (own, item) in matrix_entries}
        assert {row.item for row in rows} - {item} == (set() if is_launched(output) else linked_items)
        assert not any(row.browse_weight for row in rows if row.user != user)


def test_trace_numbers_rows_by_file_line(run_trace):
    write_file(
        "log.csv", 'user,item,quantity,name\nann,tea,1,"Tea\nleaves"\n\nann,rye,0,Rye\nbo,tea,1,Tea\nbo,rye,1,Rye\n'
    )
    run_cli("run", "log.csv", "--output", "lists.tsv")
    expected = [("2", "ann"), ("6", "bo"), ("7", "bo")]
    assert re.findall(r"  log.csv, line (\d+)  \(user=(\w+)", run_trace(1)) == expected


def test_trace_rejects_log_with_edited_id(run_trace):
    write_file("log.txt", Path(EXAMPLE_PATH).read_text())
    run_cli("run", "log.txt")
    write_file("log.txt", Path("log.txt").read_text().replace("20007", "20003", 1))
    with pytest.raises(InputError, match="The log has changed"):
        run_trace(7)


def test_trace_accepts_unchanged_log_with_sold_within(run_trace):
    write_random_shop(1, users=12, parents=8, orders=28)
    run_cli("run", "log.csv", "--sold-within", 10, "--similarity", "cosine", "--output", "lists.tsv")
    assert "cosine of c=" in run_trace(3)


def test_trace_reads_stored_rows_of_query(run_trace):
    with closing(sqlite3.connect("shop.db", autocommit=True)) as connection:
        connection.execute("CREATE TABLE sales (user, item)")
        connection.execute("INSERT INTO sales VALUES ('ann', 'tea'), ('bo', 'tea'), ('bo', 'rye')")
        run_cli("run", "sqlite:///shop.db", "--query", "SELECT * FROM sales", "--output", "lists.tsv")
        connection.execute("DELETE FROM sales")
    assert parse_output_rows(run_trace(7)) == [["ann", "rye", "1"], ["nothing"]]


def test_trace_works_from_another_directory(run_trace, monkeypatch):
    write_file("log.txt", Path(EXAMPLE_PATH).read_text())
    write_file("users.txt", "10003\n")
    write_file("pairs.csv", "user,item\n10005,20002\n")
    run_cli("run", "log.txt", "--exclude-users", "users.txt", "--exclude-pairs", "pairs.csv", "--output", "lists.tsv")
    expected_rows = [line.split("\t")[:3] for line in Path("lists.tsv").read_text().splitlines()]
    write_file("pairs.csv", "user,item\n10005,20007\n")  # the trace uses the run's copy
    Path("other").mkdir()
    monkeypatch.chdir("other")
    assert parse_output_rows(run_trace(7, "--workdir", "../grms-work")) == expected_rows
    write_file("../users.txt", "10004\n")
    with pytest.raises(InputError, match="exclude-users has changed"):
        run_trace(7, "--workdir", "../grms-work")


def test_full_trace_matches_lists_of_sample_shop_subset(run_trace):
    first_lines = (SHOP_DIRECTORY / "orders.csv").read_text().splitlines(keepends=True)[:100]
    expected_rows = publish_sample_lists(write_file("part.csv", "".join(first_lines)))
    assert expected_rows
    assert parse_output_rows(run_trace(7)) == expected_rows


def test_full_trace_rejects_whole_sample_shop(run_trace):
    run_cli("run", SHOP_DIRECTORY / "orders.csv")
    with pytest.raises(ResourceLimitError, match=r"(?s)read 2,\d+ rows.*head -n 30"):
        run_trace(7)


def test_trace_lists_each_users_own_variant(run_trace):
    write_random_shop(1, users=12, parents=8, orders=28)
    run_cli("run", "log.csv", "--products", "products.csv", "--repeat-items", "all", "--output", "lists.tsv")
    expected_rows = [line.split("\t")[:2] for line in Path("lists.tsv").read_text().splitlines()]
    assert [row[:2] for row in parse_output_rows(run_trace(7))] == expected_rows


def test_documented_commands_print_documented_output():
    shutil.copytree(CHECKOUT / "data", "data")
    shutil.copy("data/shop/orders.csv", "purchases.csv")
    manual = (CHECKOUT / "docs" / "trace.md").read_text()
    sessions = re.findall(r"^\$ (.*)\n((?:(?![$`]).*\n)*)", manual, re.MULTILINE)
    assert len(sessions) >= 3
    for command, expected_output in sessions:
        assert run_command("bash", "-c", command).stdout == expected_output
    assert textwrap.dedent(SUBSET_COMMANDS) in manual
    assert "Step 1" in run_command("bash", "-ec", SUBSET_COMMANDS).stdout


def test_page_highlights_lineage_of_selected_record(run_trace):
    run_trace("common-friends", SAMPLES_DIRECTORY / "friends.txt", "--output", "trace.html")
    report = inspect_in_browser(["A C  B", "#only", "A C  B", "C-D B", "Escape"])
    selected, isolated, deselected, final_record, escaped = report["states"]
    assert selected["ancestors"] == ["friends.txt A:B,C,E", "friends.txt B:C,D,E", "C A", "C B", "C [A, B]"]
    assert selected["selectedCount"] == 2  # as step 1 writes it, and as step 2 reads it
    assert selected["descendants"] == ["A (C, B)", 'A [(B, "C,D"), (C, B), (E, "B,D")]', "A-B C E", "A-C B", "A-D B E"]
    assert isolated == selected | {"visibleCount": 12}
    assert deselected == selected | {"ancestors": [], "selectedCount": 0, "descendants": [], "lastStepAncestors": []}
    assert escaped == deselected
    assert final_record["descendants"] == []
    assert "friends.txt D:B,E" in final_record["ancestors"]
    assert "friends.txt B:C,D,E" not in final_record["ancestors"]
    assert report["requestCount"] == 0
    assert report["overflowPixels"] == 0


def test_page_fits_phone_and_escapes_markup(run_trace):
    run_trace("word-count", write_file("a.txt", f"{MARKUP} {'w' * 300}"), "--output", "trace.html")
    report = inspect_in_browser([".record"], width=380)
    assert f"{MARKUP} [1]" in report["states"][0]["descendants"]
    assert MARKUP in report["text"]
    assert report["title"] == "A trace of word-count"
    assert report["externalElementCount"] == 0
    assert report["requestCount"] == 0
    assert report["overflowPixels"] == 0
