"""Jobs as a user might write them. Together they use most features of mrjob."""

import os
import signal
import time
from pathlib import Path

import luigi
from mrjob.job import MRJob
from mrjob.step import MRStep

from grms_luigi import MRJobTask


class LengthsJob(MRJob):
    SORT_VALUES = True
    DIRS = (f"{Path(__file__).parents[2]}/data/classics/texts#samples",)

    def configure_args(self):
        super().configure_args()
        self.add_file_arg("--stop")

    def steps(self):
        return [
            MRStep(
                mapper_pre_filter="grep -v '^#'",
                mapper=self.map_lengths,
                combiner=self.sum_counts,
                reducer=self.sum_counts,
            ),
            MRStep(mapper_cmd="sed 's/^2/\"TWO\"/'"),
        ]

    def map_lengths(self, _, line):
        assert Path("samples/b.txt").read_text().startswith("to do")
        for word in line.split():
            if word in Path(self.options.stop).read_text().split():
                self.increment_counter("words", "stopped")
            else:
                yield len(word), 1

    def sum_counts(self, length, counts):
        yield length, sum(counts)


class Lengths(MRJobTask):
    job = LengthsJob
    stop = luigi.Parameter()

    def job_args(self):
        return ["--stop", self.stop]


class SizesJob(MRJob):
    def mapper_raw(self, path, uri):
        yield os.path.basename(uri), os.path.getsize(path)


class Sizes(MRJobTask):
    job = SizesJob


class LinesJob(MRJob):
    TAKES_MANY_FILES = True

    def mapper_init(self):
        self.lines = []

    def mapper(self, _, line):
        self.lines.append(line)

    def mapper_final(self):
        yield "lines", "".join(self.lines)


class Lines(MRJobTask):
    job = LinesJob


class FaultyJob(MRJob):
    def mapper(self, _, line):
        if line == "wait":
            time.sleep(300)
        if line == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        yield line, 1 / 0


class Faulty(MRJobTask):
    job = FaultyJob
