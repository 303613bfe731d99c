"""After a run with `exclude-users`, no file in the workdir holds those users."""

import json
import random
from pathlib import Path

import pytest

from grms_luigi import SaveAll, SaveToDB
from grms_luigi.errors import InputError, ResourceLimitError
from grms_luigi.mapreduce.build import build_task
from support.databases import execute_sql, read_table_rows

EXCLUDED_USER = "ann.lee@example.com"


def generate_purchases():
    """Return four rows for each user, those of `EXCLUDED_USER` first."""
    generator = random.Random(3)
    users = [EXCLUDED_USER, *(f"customer{index}@example.com" for index in range(30))]
    return [(user, f'item "{item}", large') for user in users for item in generator.sample(range(12), 4)]


def write_log(rows):
    Path("log.jsonl").write_text("".join(json.dumps({"user": user, "item": item}) + "\n" for user, item in rows))
    return {"purchases": "log.jsonl"}


def load_database(rows):
    values = ", ".join(f"('{item}', '{user}')" for user, item in rows)
    execute_sql("sqlite:///shop.db", "create table sales(sku, email)", f"insert into sales values {values}")
    return {"purchases": "sqlite:///shop.db", "query": "select sku, email as user from sales"}


def find_files_containing(text):
    paths = (path for path in Path("grms-work").rglob("*") if path.is_file())
    return [str(path) for path in paths if text.encode() in path.read_bytes().lower()]


@pytest.mark.parametrize("store_purchases", [write_log, load_database])
def test_erasure_removes_user_from_every_file(store_purchases):
    source = store_purchases([(user.replace("ann.lee", "Ann.Lee"), item) for user, item in generate_purchases()])
    build_task(SaveAll(**source))
    build_task(SaveToDB(**source, top_n=3, table="other"))
    abandoned_directory = Path("grms-work/.grms-draft-" + "0" * 32)
    abandoned_directory.mkdir()
    (abandoned_directory / "part-00000").write_text(EXCLUDED_USER)
    assert len(find_files_containing(EXCLUDED_USER)) > 3

    Path("excluded.txt").write_text(EXCLUDED_USER)
    build_task(SaveAll(**source, exclude_users="excluded.txt"))
    assert find_files_containing(EXCLUDED_USER) == []
    assert find_files_containing("customer7@")
    build_task(SaveToDB(**write_log(generate_purchases()[4:]), table="expected", workdir="other-work"))
    assert read_table_rows() == read_table_rows(table="expected")


def test_erasure_removes_only_affected_outputs_with_nothing_to_build():
    source = write_log(generate_purchases())
    Path("excluded.txt").write_text(EXCLUDED_USER)
    for top_n in (2, 3):
        build_task(SaveToDB(**source, exclude_users="excluded.txt", top_n=top_n))
    assert len(list(Path("grms-work").glob("DuplicateDataForResult-*"))) == 2
    build_task(SaveToDB(**source, db="sqlite:///trial.db"))
    assert find_files_containing(EXCLUDED_USER)
    build_task(SaveToDB(**source, exclude_users="excluded.txt", top_n=3))
    assert find_files_containing(EXCLUDED_USER) == []


def test_erasure_masks_user_in_summary():
    source = write_log(generate_purchases())
    build_task(SaveToDB(**source))
    write_log([*generate_purchases(), *((EXCLUDED_USER, f"thing {index}") for index in range(20_001))])
    with pytest.raises(ResourceLimitError, match=EXCLUDED_USER):
        build_task(SaveToDB(**source))
    assert any("grms-runs" in path for path in find_files_containing(EXCLUDED_USER))
    Path("excluded.txt").write_text(EXCLUDED_USER)
    build_task(SaveToDB(**source, exclude_users="excluded.txt"))
    assert find_files_containing(EXCLUDED_USER) == []
    assert find_files_containing("[excluded] has 20,005")


@pytest.mark.parametrize("store_purchases", [write_log, load_database])
def test_exclude_users_rejects_unmatched_list_only_if_misformatted(store_purchases):
    rows = [(user.replace("customer", "00").partition("@")[0], item) for user, item in generate_purchases()]
    source = store_purchases([*rows, ("x", "y")])
    Path("excluded.txt").write_text("7\n")
    with pytest.raises(InputError, match="exclude-users matches nothing"):
        build_task(SaveToDB(**source, exclude_users="excluded.txt"))
    for valid_id in ("0099", "x"):
        Path("excluded.txt").write_text(valid_id)
        build_task(SaveToDB(**source, exclude_users="excluded.txt"))
