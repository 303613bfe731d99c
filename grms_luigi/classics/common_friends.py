"""Common friends: for each two people, the friends that both have listed.

Input:    person:friend,friend,...     A:B,C,E     B:C,D,E     (or another format of `friendships.py`)
Output:   pair TAB friends             A-B  C E

Pattern: invert, then pair up in stripes. Step 1 groups by friend: any two people who list a friend share that friend.
Step 2 groups by a pair's first person. One record, a stripe, carries all the second people, so a friend of k people
costs k records where a record per pair would cost k(k - 1)/2.
"""

from collections.abc import Iterator
from functools import cached_property

import polars as pl
from mrjob.compat import jobconf_from_env
from mrjob.step import MRStep

from grms_luigi.classics.frame_job import FrameJob, Frames
from grms_luigi.classics.friendships import FORMAT_JOBCONF, FriendsFormat, detect_format, parse_friendships


class CommonFriendsJob(FrameJob):
    STEP_DESCRIPTIONS = (
        "Group by friend. Each person who lists that friend shares it with the later ones who do.",
        "Group by a pair's first person, and list the friends shared with each second person.",
    )
    REDUCER_SCHEMAS = ({"friend": str, "person": str}, {"first": str, "friend": str, "second": str})
    REDUCER_BATCH_BYTES = 1 << 17

    def steps(self) -> list[MRStep]:
        return [
            MRStep(mapper=self.invert_friendships, reducer=self.build_stripes),
            MRStep(reducer=self.list_common_friends),
        ]

    def invert_friendships(self, path: str, text: str) -> Iterator[tuple[str, str]]:
        for person, friend in parse_friendships(path, text, self.input_format):
            yield friend, person

    def build_stripes(self, _: None, friendships: pl.DataFrame) -> Iterator[tuple[str, str]]:
        friendships = friendships.unique().sort("person")  # so that a pair is always A-B, never B-A
        for friend, people in friendships.group_by("friend").agg("person").iter_rows():
            for index, first_person in enumerate(people[:-1]):
                second_people = ",".join(people[index + 1 :])
                yield first_person, f"{friend}\t{second_people}"

    def list_common_friends(self, _: None, stripes: pl.DataFrame) -> Frames:
        stripes = stripes.with_columns(pl.col("second").str.split(",")).sort("friend")
        pairs = stripes.explode("second")
        pairs = pairs.select("friend", pair=pl.format("{}\t{}", "first", "second"))  # a name has no tab, but may have -
        friend_lists = pairs.sort("pair", maintain_order=True).group_by("pair", maintain_order=True).agg("friend")
        pair_label = pl.col("pair").str.replace("\t", "-", literal=True)
        yield None, friend_lists.select(pair_label, pl.col("friend").list.join(" "))

    @cached_property
    def input_format(self) -> FriendsFormat:
        """A mapper sees only part of the input, so the process that starts the job detects this and passes it on."""
        if format_name := jobconf_from_env(FORMAT_JOBCONF):
            return FriendsFormat(format_name)
        paths, _ = self.resolve_input_arguments()
        return detect_format(paths)

    def jobconf(self) -> dict[str, str]:
        return {FORMAT_JOBCONF: self.input_format.value} | super().jobconf()


if __name__ == "__main__":
    CommonFriendsJob.run()
