"""Top N per group: the n largest amounts of each group, largest first.

Input:    group,anything,amount     o1,p1,9.5     o1,p2,10     o1,p3,-4
Output:   group TAB amount          o1  10        o1  9.5

Pattern: a bounded heap instead of a secondary sort. A group's n largest amounts are among the n largest that each
mapper saw, so mappers and reducers both hold n amounts per group, and the rest are never shuffled or sorted.
"""

import polars as pl

from grms_luigi.classics.frame_job import Frames
from grms_luigi.classics.group_top_k import GroupTopK
from grms_luigi.classics.row_job import RowJob


class GroupTopNJob(RowJob):
    STEP_DESCRIPTIONS = (
        "A mapper emits the n largest amounts that it saw of each group, and the reducer keeps n of those.",
    )
    COLUMNS = ("group", "anything", "amount")
    REDUCER_SCHEMAS = ({"group": str, "amount": str},)
    BATCH_BYTES = 1 << 23

    def configure_args(self) -> None:
        super().configure_args()
        self.add_passthru_arg("--n", type=int, default=2, help="how many amounts to keep per group (default: 2)")

    def load_args(self, args: list[str]) -> None:
        super().load_args(args)
        if self.options.n < 1:
            self.arg_parser.error("--n must be at least 1")

    def mapper_init(self) -> None:
        self.top_amounts = GroupTopK(self.options.n)

    def mapper(self, _: None, rows: pl.DataFrame) -> None:
        self.top_amounts.add(rows)

    def mapper_final(self) -> Frames:
        yield None, self.top_amounts.get_rows()

    def reducer(self, _: None, candidates: pl.DataFrame) -> Frames:
        top_amounts = GroupTopK(self.options.n)
        top_amounts.add(candidates)
        yield None, top_amounts.get_rows()


if __name__ == "__main__":
    GroupTopNJob.run()
