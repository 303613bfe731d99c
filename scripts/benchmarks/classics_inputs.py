"""classics_inputs.py MEGABYTES: write the inputs of the classic jobs into the current directory."""

import string
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

VOCABULARY_SIZE = 100_000
TEXT_COUNT = 8
WORDS_PER_LINE = 12
LINES_PER_BATCH = 2000
PRODUCT_COUNT = 10_000
GROUP_COUNT = 100_000
SALES_PER_BATCH = 20_000
FRIENDS_PER_PERSON = 50
EDGES_PER_MEGABYTE = 500


def write_batches(
    path: str, min_bytes: float, generate_batch: Callable[[], pl.DataFrame], separator: str = ","
) -> None:
    """Write batches of rows to `path` until it has `min_bytes`."""
    with open(path, "wb") as file:
        while file.tell() < min_bytes:
            text = generate_batch().write_csv(include_header=False, separator=separator, float_precision=2)
            file.write(text.encode())


def generate_vocabulary(generator: np.random.Generator) -> pl.Series:
    """Return random words in order of frequency, of which the most frequent are the shortest."""
    letters = np.array(list(string.ascii_lowercase))
    lengths = [2 + int(np.log(rank + 1) * 0.6) for rank in range(VOCABULARY_SIZE)]
    return pl.Series(["".join(generator.choice(letters, length)) for length in lengths])


def generate_lines(generator: np.random.Generator, vocabulary: pl.Series) -> pl.DataFrame:
    """Return a batch of lines, with one word in each column, whose frequencies follow Zipf's law."""
    ranks = (VOCABULARY_SIZE ** generator.random((WORDS_PER_LINE, LINES_PER_BATCH))).astype(int) - 1
    return pl.DataFrame({str(index): vocabulary[column_ranks] for index, column_ranks in enumerate(ranks)})


def generate_sales(generator: np.random.Generator, key_prefix: str, key_count: int) -> pl.DataFrame:
    """Return a batch of rows of key, product and amount. One product in a hundred is not in products.csv."""
    amounts = generator.integers(1, 100_000, size=SALES_PER_BATCH) / 100
    keys = pl.Series(generator.integers(key_count, size=SALES_PER_BATCH)).cast(pl.String)
    products = pl.Series(generator.integers(PRODUCT_COUNT * 101 // 100, size=SALES_PER_BATCH)).cast(pl.String)
    return pl.DataFrame({"key": key_prefix + keys, "product": "product" + products, "amount": amounts})


def write_friends(generator: np.random.Generator, edge_count: float) -> None:
    person_count = max(FRIENDS_PER_PERSON, int(edge_count / FRIENDS_PER_PERSON))
    with open("friends.txt", "w") as file:
        for person in range(person_count):
            friends = generator.choice(person_count, FRIENDS_PER_PERSON, replace=False)
            file.write(f"u{person}:{','.join(f'u{friend}' for friend in friends)}\n")


def main(megabytes: float) -> None:
    generator = np.random.default_rng(1)
    size_bytes = megabytes * 1e6
    vocabulary = generate_vocabulary(generator)
    Path("texts").mkdir()
    generate_batch = partial(generate_lines, generator, vocabulary)
    for index in range(TEXT_COUNT):
        write_batches(f"texts/{index}.txt", size_bytes / TEXT_COUNT, generate_batch, separator=" ")
    write_friends(generator, edge_count=megabytes * EDGES_PER_MEGABYTE)
    with open("products.csv", "w") as file:
        for index in range(PRODUCT_COUNT):
            file.write(f"product{index},{vocabulary[5000 + index]} {vocabulary[index]}\n")
    write_batches("orders.csv", size_bytes, partial(generate_sales, generator, "", 10**9))
    write_batches("amounts.csv", size_bytes, partial(generate_sales, generator, "group", GROUP_COUNT))


if __name__ == "__main__":
    main(float(sys.argv[1]))
