"""Per-record implementations of the five classic jobs on mrjob. The environment variable JOB selects one."""

import os
from itertools import combinations

from mrjob.compat import jobconf_from_env
from mrjob.job import MRJob
from mrjob.protocol import TextProtocol
from mrjob.step import MRStep


class WordCount(MRJob):
    OUTPUT_PROTOCOL = TextProtocol

    def mapper(self, _, line):
        for word in line.split():
            yield word, 1

    def combiner(self, word, counts):
        yield word, sum(counts)

    def reducer(self, word, counts):
        yield word, str(sum(counts))


class InvertedIndex(MRJob):
    OUTPUT_PROTOCOL = TextProtocol

    def steps(self):
        return [
            MRStep(mapper=self.map_words, combiner=self.sum_counts, reducer=self.emit_posting),
            MRStep(reducer=self.join_postings),
        ]

    def map_words(self, _, line):
        file_name = os.path.basename(jobconf_from_env("mapreduce.map.input.file"))
        for word in line.split():
            yield f"{word} {file_name}", 1

    def sum_counts(self, key, counts):
        yield key, sum(counts)

    def emit_posting(self, key, counts):
        word, file_name = key.split(" ", 1)
        yield word, (file_name, sum(counts))

    def join_postings(self, word, postings):
        yield word, " ".join(f"{file_name}-->{count}" for file_name, count in sorted(postings))


class CommonFriends(MRJob):
    OUTPUT_PROTOCOL = TextProtocol

    def steps(self):
        return [MRStep(mapper=self.invert_edges, reducer=self.emit_pairs), MRStep(reducer=self.join_friends)]

    def invert_edges(self, _, line):
        person, friends = line.split(":")
        for friend in friends.split(","):
            yield friend, person

    def emit_pairs(self, friend, people):
        for first, second in combinations(sorted(set(people)), 2):
            yield f"{first}-{second}", friend

    def join_friends(self, pair, friends):
        yield pair, " ".join(sorted(friends))


class Join(MRJob):
    OUTPUT_PROTOCOL = TextProtocol

    def configure_args(self):
        super().configure_args()
        self.add_file_arg("--products")

    def mapper_init(self):
        with open(self.options.products) as file:
            self.product_names = dict(line.rstrip("\n").split(",") for line in file)

    def mapper(self, _, line):
        order, product, amount = line.split(",")
        yield order, f"{self.product_names.get(product, '')}\t{product}\t{amount}"


class TopN(MRJob):
    OUTPUT_PROTOCOL = TextProtocol

    def mapper(self, _, line):
        group, _, amount = line.split(",")
        yield group, amount

    def reducer(self, group, amounts):
        for amount in sorted(amounts, key=float, reverse=True)[:2]:
            yield group, amount


JOBS = {
    "word-count": WordCount,
    "inverted-index": InvertedIndex,
    "common-friends": CommonFriends,
    "join": Join,
    "top-n": TopN,
}

if __name__ == "__main__":
    JOBS[os.environ["JOB"]].run()
