"""Small logs whose users have preferences that a model can learn."""

import csv
import json
import random

from support.in_process import dispatch_command
from support.reference import SECONDS_PER_DAY, Row

UNTIMED_COLUMNS = ("user", "item", "count")
START_TIME = 1_600_000_000


def generate_rows(seed=1, user_count=80):
    """Each user favours one of four categories, and all buy from a fifth. Some rows are returns, or guests'."""
    generator = random.Random(seed)
    rows = []
    for user_index in range(user_count):
        for _ in range(generator.randint(3, 16)):
            category = generator.choice([user_index % 4] * 3 + ["all"])
            item_id = f"{category}-{int(generator.triangular(0, 15, 0))}"
            time = START_TIME + generator.randrange(100) * SECONDS_PER_DAY
            user_id = f"u{user_index}" if generator.random() > 0.05 else None
            count = generator.choice([1, 1, 1, 2, 3, -1])
            order_id = f"{user_index}-{time // (30 * SECONDS_PER_DAY)}"
            if user_id is None:  # in the user's order, the line would be read as that user's
                order_id = f"guest-{order_id}"
            rows.append(Row(user_id, item_id, count, time, order_id))
    return rows


def write_rows(path, rows, columns=Row._fields):
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([columns, *(Row(*row)[: len(columns)] for row in rows)])
    return str(path)


def run_evaluate(capsys, *arguments):
    """Return the object that `grms evaluate --json` prints."""
    capsys.readouterr()
    dispatch_command("evaluate", *arguments, "--json")
    return json.loads(capsys.readouterr().out)
