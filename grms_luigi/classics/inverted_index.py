"""Inverted index: which files contain each word, and how often.

Input:    text files                    a.txt: to be or not to be     b.txt: to do
Output:   word TAB file-->count ...     to  a.txt-->2 b.txt-->1

Pattern: the value says where the key was found. A mapper emits a word with its file and count, and the shuffle brings
a word's files together. One file may go to several mappers, so the reducer sums the counts before it lists them.
"""

import polars as pl

from grms_luigi.classics.frame_job import Combiner, Frames, WordJob


def sum_counts(counts: pl.DataFrame) -> pl.DataFrame:
    return counts.group_by("word", "file").agg(pl.sum("count"))


class InvertedIndexJob(WordJob):
    STEP_DESCRIPTIONS = ("A mapper emits each word with its file and count, and the reducer lists a word's files.",)
    HAS_FILE_COLUMN = True
    REDUCER_SCHEMAS = ({"word": str, "file": str, "count": int},)

    def mapper_init(self) -> None:
        self.partial_counts = Combiner(sum_counts)

    def mapper(self, _: None, words: pl.LazyFrame) -> None:
        counts = words.group_by("word", "file").agg(count=pl.len().cast(pl.Int64))
        self.partial_counts.add(counts.collect())

    def mapper_final(self) -> Frames:
        return self.partial_counts.emit()

    def reducer(self, _: None, counts: pl.DataFrame) -> Frames:
        totals = sum_counts(counts).sort("word", "file")
        postings = totals.select("word", posting=pl.format("{}-->{}", "file", "count"))
        posting_lists = postings.group_by("word", maintain_order=True).agg("posting")
        yield None, posting_lists.with_columns(pl.col("posting").list.join(" "))


if __name__ == "__main__":
    InvertedIndexJob.run()
