"""Compressed files and zip archives."""

import json
import zipfile
from compression import bz2, gzip, lzma, zstd

import pytest

from grms_luigi.errors import InputError
from support.logs import HEADER, ROWS, format_csv, load_in_splits, parse_rows, write_workbook

CSV_TEXT = format_csv([HEADER, *ROWS])
JSON_LINES = "".join(json.dumps(dict(zip(HEADER, row, strict=True))) + "\n" for row in ROWS)
CODECS = [gzip, zstd, bz2, lzma]


@pytest.mark.parametrize("codec", CODECS)
def test_codec_decompresses_text_formats(codec):
    for content in (CSV_TEXT.encode(), CSV_TEXT.encode("utf-16"), JSON_LINES.encode()):
        assert parse_rows(codec.compress(content)) == ROWS


@pytest.mark.parametrize("codec", CODECS)
def test_codec_reads_concatenated_streams(codec):
    assert parse_rows(codec.compress(format_csv(ROWS).encode()) * 2) == ROWS * 2


@pytest.mark.parametrize("codec", CODECS)
def test_codec_rejects_truncated_file(codec):
    content = format_csv((user_id, user_id % 97, 1) for user_id in range(50_000)).encode()
    with pytest.raises(InputError, match="corrupt or truncated"):
        parse_rows(codec.compress(content)[:-9])


def test_bzip2_reads_lowest_level():
    assert parse_rows(bz2.compress(CSV_TEXT.encode(), compresslevel=1)) == ROWS


def test_zstd_skips_pzstd_frame():
    frame = zstd.compress(CSV_TEXT.encode())
    skippable_frame = b"\x50\x2a\x4d\x18\x04\0\0\0" + len(frame).to_bytes(4, "little")
    assert parse_rows(skippable_frame + frame) == ROWS


def test_zip_archive_reads_as_directory():
    with zipfile.ZipFile("logs.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("logs/1.csv", format_csv([HEADER, *ROWS[:2]]).encode("utf-16"))
        archive.write(write_workbook(Log=[HEADER, ROWS[2]]), "logs/2.xlsx")
        archive.writestr("logs/3.csv.gz", gzip.compress(format_csv([HEADER, ROWS[3], ("u", "x", "?")]).encode()))
        archive.writestr("__MACOSX/logs/._1.csv", b"\0\5\26\7")
        archive.writestr("README.txt", "Our orders")
    rows, statistics, _ = load_in_splits("logs.zip", split_bytes=10, max_bad_rows=1)
    assert rows.rows() == ROWS
    assert "logs.zip, logs/3.csv.gz, line 3" in statistics.row_errors[0]
