"""Input files as users save them, and the cases that textbook versions of the jobs get wrong."""

import gzip
import io
import os
import re
import sys

import pytest

from grms_luigi import CommonFriends, GroupTopN, InvertedIndex, MapSideJoin, WordCount
from grms_luigi.classics.common_friends import CommonFriendsJob
from grms_luigi.classics.top_n import GroupTopNJob
from grms_luigi.classics.word_count import WordCountJob
from grms_luigi.errors import InputError
from grms_luigi.ingestion.formats.encoding import UncertainEncodingError
from support.classic_cases import (
    EDGE_CASES,
    format_arguments,
    get_job_module,
    run_task,
    sort_by_key,
    write_edge_case,
    write_file,
    write_files,
)
from support.commands import run_command, run_grms


def run_mapper(job_class, content):
    """Return the lines that one mapper emits for a file named in.txt."""
    job = job_class(["--mapper", write_file("in.txt", content)]).sandbox()
    job.execute()
    return job.stdout.getvalue().decode().splitlines()


@pytest.mark.parametrize("job_name", EDGE_CASES)
def test_command_handles_edge_cases(job_name):
    case = write_edge_case(job_name)
    process = run_grms("classic", job_name, *format_arguments(case.arguments), "--threads", 3)
    assert sort_by_key(process.stdout.splitlines()) == case.expected_lines
    expected_stderr = "Orders of an unknown product, kept with an empty name: 1\n" if job_name == "join" else ""
    assert process.stderr == expected_stderr


@pytest.mark.parametrize("job_name", EDGE_CASES)
def test_job_runs_standalone_on_mrjob_local_runner(job_name):
    case = write_edge_case(job_name)
    arguments = ["--no-conf", "-rlocal", "--num-cores=1", *format_arguments(case.arguments)]
    process = run_command(sys.executable, "-m", get_job_module(job_name), *arguments)
    assert sort_by_key(process.stdout.splitlines()) == case.expected_lines
    assert "RuntimeWarning" not in process.stderr


def test_inverted_index_sums_counts_of_file_split_across_mappers():
    """The textbook index reuses its reducer as a combiner, and then lists such a file twice."""
    task = InvertedIndex(paths=[write_file("a.txt", "w\n" * 100), write_file("b.txt", "w")], threads=4)
    assert run_task(task) == ["w\ta.txt-->100 b.txt-->1"]


def test_top_n_mapper_emits_n_amounts_per_group():
    assert run_mapper(GroupTopNJob, "".join(f"g,x,{amount}\n" for amount in range(1000))) == ["g\t999", "g\t998"]


def test_word_job_batches_text_without_line_breaks(monkeypatch):
    monkeypatch.setattr(WordCountJob, "BATCH_BYTES", 1000)
    pairs = WordCountJob([]).read_mapper_input([("a.txt", io.BytesIO("wörd ".encode() * 1000))])
    batches = [words.collect()["word"].to_list() for _, words in pairs]
    assert max(map(len, batches)) < 300
    assert [word for batch in batches for word in batch] == ["wörd"] * 1000


def test_job_reads_text_that_starts_like_zlib_header():
    assert run_task(WordCount(paths=write_file("a.txt", "x^2 x^2"))) == ["x^2\t2"]
    assert run_mapper(GroupTopNJob, "x^2,x,5") == run_mapper(GroupTopNJob, 'x^2,"x",5') == ["x^2\t5"]


TRIANGLE_LINES = ["1-2\t3", "1-3\t2", "2-3\t1"]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("1 2\n1 3\n2 3\n", TRIANGLE_LINES),
        ("# Undirected graph: a.txt\n# FromNodeId\tToNodeId\n1\t2\n1\t3\n3\t2\n2\t1\n3\t3\n", TRIANGLE_LINES),
        ("\ufeffSource,Target\r\n1,2\r\n1, 3\r\n2,3", TRIANGLE_LINES),
        ('"node_1";"node_2"\n"1";"2"\n"1";"3"\n"2";"3"\n', TRIANGLE_LINES),
        ("1,2,\n,,\n1,3,\n2,3,\n", TRIANGLE_LINES),
        ("user1,user2\n1,2\n1,3\n2,3\n", TRIANGLE_LINES),
        ("user1 user2\nuser1 user3\n", ["user2-user3\tuser1"]),
        ("% sym\n1 2 {}\n1  3 {'weight': 2}\n2 3 {}\n", TRIANGLE_LINES),
        ("Ann Lee,Bo\nAnn Lee,Cy Young\n", ["Bo-Cy Young\tAnn Lee"]),
        ("1\t2,3\n2\t1,3\n3\t1,2\n", TRIANGLE_LINES),
        ("1\t2\t3\n2\t1\t3\n3\t1\t2\n", TRIANGLE_LINES),
        ("1\t2 3\n2\t1 3\n3\t1 2\n", TRIANGLE_LINES),
        ("A\tB C\nB\tC\n", ["A-B\tC"]),
        ("Ann\tBo Young\nAnn\tCy\n", ["Bo Young-Cy\tAnn"]),
        ("0\t\n1\t3\n2\t3\n", ["1-2\t3"]),
        ("1\t2\n1\t3\n4\t3\n5\t6,7\n", ["1-4\t3"]),  # only the last line shows that these are lists
    ],
)
def test_common_friends_detects_edges_and_tab_lists(content, expected):
    with CommonFriendsJob(["--no-conf", "--num-cores=3", write_file("in.txt", content)]).make_runner() as runner:
        runner.run()
        assert sorted(b"".join(runner.cat_output()).decode().splitlines()) == expected


def test_common_friends_task_detects_format_from_whole_input():
    write_files({"in/a": "1\t2\n1\t3\n", "in/b": "4\t3\n"})
    assert run_task(CommonFriends(paths="in", threads=2)) == ["1-4\t3", "2-3\t1"]
    write_file("in/c.gz", gzip.compress(b"5\t6,7\n"))
    assert run_task(CommonFriends(paths="in", threads=2)) == ["1-4\t3"]


@pytest.mark.parametrize("content", ["1\t2\t5\n1\t3\t5\n", "1 2 5\n1 3 5\n", "1,2,0.5\n", "1 2\n3\n", "1 2\nA:B\n"])
def test_common_friends_rejects_weighted_edges(content):
    with pytest.raises(InputError, match=r"with a weight|not person friend"):
        run_mapper(CommonFriendsJob, content)


def test_grouped_files_keep_own_headers_and_separators():
    for index in range(60):
        separator = ";" if index % 7 == 0 else ","
        write_file(f"in/{index:02}", f"order,product,amount\n{index},p,1".replace(",", separator))
    task = MapSideJoin(paths="in", products=write_file("p.csv", "p,tea"), threads=2)
    assert run_task(task) == [f"{index}\ttea\tp\t1" for index in range(60)]
    assert len(task.output().list_parts()) <= 3
    write_file("in/31", "31,p,many")
    with pytest.raises(InputError, match=r"in/31 has a line .*'31,p,many'"):
        run_task(task)


def test_top_n_orders_amounts_beyond_float_precision():
    rows = "g,x,9007199254740992\ng,x,+9007199254740993\ng,x,+9007199254740992.5\ng,x,9\n"
    assert run_mapper(GroupTopNJob, rows) == ["g\t+9007199254740993", "g\t+9007199254740992.5"]


@pytest.mark.parametrize(
    "content",
    [
        "Group,Item,Unit Price\ng,x,5\n",
        "g;x;5\n",
        "g;a,b,c;5\n",
        "g\tx\t5\n",
        "g,a;b;c,5\n",
        "g,a\tb,5\n",
        '"g", "x,y" ,"5"\n',
        "\n,,\n g , x , 5 \r,,\r",
        "g,x,5,,\n",
        'g,"x",5,,\n',
    ],
)
def test_row_job_parses_spreadsheet_exports(content):
    assert run_mapper(GroupTopNJob, content) == ["g\t5"]


@pytest.mark.parametrize(
    ("job_class", "line"),
    [(CommonFriendsJob, line) for line in ("A B C", ":B", "A:B:C", "A:B\tC", '"A:B,C"')]
    + [
        (GroupTopNJob, line)
        for line in ("g,5", "g,x,1,234", 'g,"x",1,234', ",x,5", "g,x,", "g,x,five", "g,x,nan", "g,x,inf", 'g,"x,5')
    ]
    + [(GroupTopNJob, line) for line in ("g\th,x,5", "g,x,no price", 'g,x,"9,5"', "g;1,5;9,5")],
)
@pytest.mark.parametrize("valid_line_count", [0, 1])
def test_mapper_reports_malformed_line_with_path_and_content(job_class, line, valid_line_count):
    valid_line = "g;x;1\n" if ";" in line else "g,x,1\n"
    if job_class is CommonFriendsJob:
        valid_line = "A:B\n"
    with pytest.raises(InputError, match=f"in.txt.*{re.escape(repr(line))}"):
        run_mapper(job_class, valid_line * valid_line_count + line)


def test_row_job_rejects_header_after_first_line():
    with pytest.raises(InputError, match=r"in\.csv.*'g,x,amount'"):
        run_task(GroupTopN(paths=write_file("in.csv", "g,x,1000000\ng,x,amount\n"), threads=2))


def test_join_rejects_product_with_two_names():
    task = MapSideJoin(paths=write_file("o.csv", "1,p2,1"), products=write_file("p#1.csv", "p1,tea\np2,rye\np1,salt\n"))
    with pytest.raises(InputError, match=r"p#1\.csv lists the product p1 as both 'tea' and 'salt'"):
        run_task(task)
    assert not task.complete()


def test_task_converts_other_encodings_and_compressed_files():
    text = "déjà vu à côté de la société, où un élève français a reçu le même goûter très tôt\n"
    write_file("in/a.txt", text.encode("utf-16"))
    write_file("in/b.txt", text.encode("cp1252"))
    write_file("in/c.txt.gz", gzip.compress(text.encode()))
    write_file("in/empty.txt", "")
    assert "déjà\ta.txt-->1 b.txt-->1 c.txt.gz-->1" in run_task(InvertedIndex(paths="in"))
    assert run_task(WordCount(paths=write_file("r.txt", "да".encode("koi8-r")), encoding="koi8-r")) == ["да\t1"]


def test_task_rejects_uncertain_encoding():
    with pytest.raises(UncertainEncodingError, match=r"r\.txt: .*not UTF-8.*too few words.*Set encoding"):
        run_task(WordCount(paths=write_file("r.txt", "да".encode("koi8-r"))))


def test_task_reports_dangling_symlink():
    write_file("in/a.txt", "w")
    os.symlink("absent.txt", "in/b.txt")
    with pytest.raises(InputError, match=r"b\.txt is a link"):
        run_task(WordCount(paths="in"))


@pytest.mark.parametrize("content", [b"fine\ncaf\xe9\n", "plain".encode("utf-16-le")])
def test_mapper_rejects_non_utf8_input(content):
    with pytest.raises(InputError, match=r"in\.txt.*not UTF-8"):
        run_mapper(WordCountJob, content)
