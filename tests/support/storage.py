"""Whole-file reads and writes on any storage backend."""

from grms_luigi.storage import get_storage

SPECIAL_CHARACTERS_NAME = "a b,c#d?e%20f+g&h=[i]{j,k}*\\'\"$(l)商品"


def write_bytes(path, data=b""):
    with get_storage(path).open_writer(path) as file:
        assert file.write(data) == len(data)


def read_bytes(path, offset=0):
    with get_storage(path).open_reader(path, offset) as file:
        return file.read()
