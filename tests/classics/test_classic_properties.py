"""Each job against a plain Python reference, on mrjob's inline runner (which is fast) and on the local runner."""

import csv
import io
from collections import Counter, defaultdict
from decimal import Decimal
from itertools import combinations
from typing import NamedTuple

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import grms_luigi
from grms_luigi.classics.batch_job import find_unique_suffixes
from grms_luigi.classics.common_friends import CommonFriendsJob
from grms_luigi.classics.inverted_index import InvertedIndexJob
from grms_luigi.classics.join import MapSideJoinJob
from grms_luigi.classics.top_n import GroupTopNJob
from grms_luigi.classics.word_count import WordCountJob
from support.classic_cases import enter_directory_with, format_arguments, run_task, sort_by_key

TEXTS = st.text('ab-A>é字"\\ \t\n\r\u00a0\u2028', max_size=60)
PEOPLE = st.sampled_from(["A", "B", "a", "AB", "A-B", "B C", "é", "10", "9"])
IDS = st.sampled_from(["7", "007", "a", "A", "a b", "a,b", 'a"b', "é"])
NAMES = IDS | st.just("a;b;c")
AMOUNTS = st.one_of(
    st.decimals(-20, 20, places=1).map(str),
    st.sampled_from(["10", "10.0", "1e1", "+3", ".5", "-0", "0", "9007199254740992", "+9007199254740993"]),
)
ROWS = st.lists(st.tuples(IDS, NAMES, AMOUNTS), max_size=25)


class Example(NamedTuple):
    files: dict[str, str]
    flags: dict[str, object]
    expected_lines: list[str]


def format_csv(rows):
    buffer = io.StringIO()
    csv.writer(buffer).writerows(rows)
    return buffer.getvalue()


@st.composite
def draw_word_count_example(draw):
    files = {"in/a": draw(TEXTS), "in/b": draw(TEXTS)}
    counts = Counter(" ".join(files.values()).split())
    return Example(files, {}, [f"{word}\t{count}" for word, count in counts.items()])


@st.composite
def draw_inverted_index_example(draw):
    texts = {name: draw(TEXTS) for name in ("x/a.txt", "y/a.txt", "a--b c.txt")}
    postings_by_word = defaultdict(list)
    for name, text in sorted(texts.items()):
        for word, count in Counter(text.split()).items():
            postings_by_word[word].append(f"{name}-->{count}")
    expected_lines = [f"{word}\t{' '.join(postings)}" for word, postings in postings_by_word.items()]
    return Example({f"in/{name}": text for name, text in texts.items()}, {}, expected_lines)


@st.composite
def draw_common_friends_example(draw):
    friend_lists = draw(st.lists(st.tuples(PEOPLE, st.lists(PEOPLE, max_size=6)), max_size=10))
    friends_by_person = defaultdict(set)
    for person, friends in friend_lists:
        friends_by_person[person].update(friends)
    expected_lines = []
    for first, second in combinations(sorted(friends_by_person), 2):
        if common_friends := friends_by_person[first] & friends_by_person[second]:
            expected_lines.append(f"{first}-{second}\t{' '.join(sorted(common_friends))}")
    text = "".join(f"{person}:{','.join(friends)}\n" for person, friends in friend_lists)
    return Example({"in/f": text}, {}, expected_lines)


@st.composite
def draw_join_example(draw):
    orders = draw(ROWS)
    names = draw(st.dictionaries(IDS, NAMES))
    files = {"in/orders": format_csv(orders), "products": format_csv([*names.items()] * 2)}
    expected_lines = [f"{order}\t{names.get(product, '')}\t{product}\t{amount}" for order, product, amount in orders]
    return Example(files, {"products": "products"}, expected_lines)


@st.composite
def draw_top_n_example(draw):
    rows = draw(ROWS)
    n = draw(st.integers(1, 4))
    amounts_by_group = defaultdict(list)
    for group, _, amount in rows:
        amounts_by_group[group].append(amount)
    expected_lines = []
    for group, amounts in amounts_by_group.items():
        amounts.sort(key=lambda amount: (Decimal(amount), amount), reverse=True)
        expected_lines += [f"{group}\t{amount}" for amount in amounts[:n]]
    return Example({"in/amounts": format_csv(rows)}, {"n": n}, expected_lines)


EXAMPLES_BY_JOB = {
    WordCountJob: draw_word_count_example(),
    InvertedIndexJob: draw_inverted_index_example(),
    CommonFriendsJob: draw_common_friends_example(),
    MapSideJoinJob: draw_join_example(),
    GroupTopNJob: draw_top_n_example(),
}


@pytest.mark.parametrize("job_class", EXAMPLES_BY_JOB)
@settings(max_examples=20, phases=[Phase.generate])
@given(data=st.data(), core_count=st.sampled_from([1, 3]), batch_bytes=st.sampled_from([1, 16, 1 << 16]))
def test_job_matches_reference_on_mrjob_runner(job_class, data, core_count, batch_bytes):
    example = data.draw(EXAMPLES_BY_JOB[job_class])
    with enter_directory_with(example.files), pytest.MonkeyPatch.context() as patch:
        patch.setattr(job_class, "BATCH_BYTES", batch_bytes)
        patch.setattr(job_class, "REDUCER_BATCH_BYTES", batch_bytes)
        arguments = ["--no-conf", f"--num-cores={core_count}", *format_arguments({"paths": ["in"], **example.flags})]
        with job_class(arguments).make_runner() as runner:
            runner.run()
            lines = b"".join(runner.cat_output()).decode().split("\n")[:-1]
    assert sorted(lines) == sorted(example.expected_lines)


@pytest.mark.parametrize("job_class", EXAMPLES_BY_JOB)
@settings(max_examples=2, phases=[Phase.generate])  # each example starts processes, so shrinking takes minutes
@given(data=st.data())
def test_task_matches_reference_in_same_order_for_any_thread_count(job_class, data):
    example = data.draw(EXAMPLES_BY_JOB[job_class].filter(lambda example: len(example.expected_lines) > 3))
    task_class = getattr(grms_luigi, job_class.__name__.removesuffix("Job"))
    with enter_directory_with(example.files):
        serial_lines = run_task(task_class(paths="in", threads=1, workdir="work1", **example.flags))
        parallel_lines = run_task(task_class(paths="in", threads=4, workdir="work4", **example.flags))
    assert serial_lines == parallel_lines
    assert sort_by_key(serial_lines) == sort_by_key(example.expected_lines)


def test_find_unique_suffixes_returns_shortest():
    suffixes = {"/r/a/x": "r/a/x", "/r/b/a/x": "b/a/x", "/r/c/x": "c/x", "/r/c/y": "y", "/x": "/x"}
    assert find_unique_suffixes(suffixes) == suffixes
