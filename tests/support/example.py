"""The reference example: 17 purchases, and each step's expected text."""

from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
EXAMPLE_PATH = CHECKOUT / "data" / "matrix.txt"


def read_example_lines(step_number):
    return (CHECKOUT / "data" / "example" / f"step{step_number}.txt").read_text().splitlines()


EXAMPLE_ROWS = [(user_id, item_id, int(score)) for user_id, item_id, score in map(str.split, read_example_lines(7))]
