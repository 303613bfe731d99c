"""speed_python_api.py LOG SETTINGS_JSON OUTPUT: read a log of logs.py, call `recommend(frame)`, and write the lists."""

import json
import sys

import polars as pl

import grms_luigi


def main(log_path: str, settings_json: str, output_path: str) -> None:
    schema = {"user": pl.String, "item": pl.String, "count": pl.Int64}
    has_timestamps = log_path.endswith("-timed.tsv")
    if has_timestamps:
        schema["timestamp"] = pl.Datetime
    log = pl.read_csv(log_path, separator="\t", has_header=has_timestamps, schema=schema)
    lists = grms_luigi.recommend(log, **json.loads(settings_json))
    lists.drop("pos").write_csv(output_path, separator="\t", include_header=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
