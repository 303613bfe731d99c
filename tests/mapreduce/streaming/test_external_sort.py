"""The local runner's input splits and shuffle."""

from itertools import chain, pairwise

from hypothesis import given
from hypothesis import strategies as st

from grms_luigi.mapreduce.streaming.external_sort import open_merged, partition_runs, sort_into_runs, split_files
from support.classic_cases import enter_directory_with

LINES = st.lists(st.sampled_from([b"a\t1", b"a\t2", b"ab\t", b"b", b"", b"\xff\r", b"c\t1\t2", b"c\t" + b"9" * 700]))


def join_lines(lines):
    return b"".join(line + b"\n" for line in lines)


def read_lines(stream):
    with stream:
        return stream.read().split(b"\n")[:-1]


@given(LINES, st.integers(1, 9))
def test_split_files_includes_each_line_once(lines, mapper_count):
    with enter_directory_with({"in": join_lines(lines)}):
        split_lines = [read_lines(split.open()) for split in split_files(["in"], mapper_count)]
    assert list(chain(*split_lines)) == lines
    assert 1 <= len(split_lines) <= mapper_count


@given(st.lists(LINES, max_size=4), st.integers(1, 5), st.sampled_from([1, 20, 3000, 1 << 20]))
def test_shuffle_sorts_and_keeps_keys_together_for_any_buffer_size(mapper_outputs, reducer_count, buffer_bytes):
    files = {str(index): join_lines(lines * 3) for index, lines in enumerate(mapper_outputs)}
    with enter_directory_with(files):
        run_paths = [run_path for path in files for run_path in sort_into_runs(path, buffer_bytes)]
        partitions = partition_runs(run_paths, reducer_count)
        reducer_inputs = [read_lines(open_merged(partition, buffer_bytes)) for partition in partitions]
    assert list(chain(*reducer_inputs)) == sorted(chain(*mapper_outputs * 3))
    assert 1 <= len(reducer_inputs) <= reducer_count
    assert all(left[-1].split(b"\t")[0] != right[0].split(b"\t")[0] for left, right in pairwise(reducer_inputs))
