"""Word count.

Input:    text               to be or not to be
Output:   word TAB count     be  2

Pattern: in-mapper combining. A mapper sums the counts of its own words, and emits each word once, after it has read
all its input. The shuffle then carries one vocabulary per mapper instead of one record per word of the text.
"""

import polars as pl

from grms_luigi.classics.frame_job import Combiner, Frames, WordJob


def sum_counts(counts: pl.DataFrame) -> pl.DataFrame:
    return counts.group_by("word").agg(pl.sum("count"))


class WordCountJob(WordJob):
    STEP_DESCRIPTIONS = ("A mapper counts its own words, and the reducer adds up each word's counts.",)
    REDUCER_SCHEMAS = ({"word": str, "count": int},)

    def mapper_init(self) -> None:
        self.partial_counts = Combiner(sum_counts)

    def mapper(self, _: None, words: pl.LazyFrame) -> None:
        counts = words.group_by("word").agg(count=pl.len().cast(pl.Int64))
        self.partial_counts.add(counts.collect())

    def mapper_final(self) -> Frames:
        return self.partial_counts.emit()

    def reducer(self, _: None, counts: pl.DataFrame) -> Frames:
        yield None, sum_counts(counts).sort("word")


if __name__ == "__main__":
    WordCountJob.run()
