"""The five jobs as Luigi tasks. They name their jobs instead of importing them, since mrjob is slow to import."""

import logging
from dataclasses import dataclass

import luigi

from grms_luigi.classics.friendships import FORMAT_JOBCONF, detect_format
from grms_luigi.classics.text_input import select_utf8_copier
from grms_luigi.errors import SettingError
from grms_luigi.ingestion.settings import EncodingSettings
from grms_luigi.mapreduce.resources import RunnerSettings
from grms_luigi.mapreduce.streaming.adapter import MRJobTask, PathsParameter, snapshot_path
from grms_luigi.mapreduce.streaming.job_spec import JobSpec
from grms_luigi.mapreduce.streaming.staging import Copier, StagedFiles, copy_file
from grms_luigi.storage import FileEntry, get_storage

logger = logging.getLogger("grms")

UNKNOWN_PRODUCT_COUNTER = "orders of an unknown product"


@dataclass(frozen=True)
class TextJobSettings(RunnerSettings, EncodingSettings):
    pass


class ClassicTask(MRJobTask):
    """`job` is `module.Class`, in this package."""

    setting_group = TextJobSettings

    def get_cache_paths(self) -> dict[str, str]:
        return {}

    def build_job_spec(self) -> JobSpec:
        module_name, class_name = self.job.split(".")
        return JobSpec(f"{__package__}.{module_name}", class_name, self.job_args(), self.get_cache_paths())

    def find_source_paths(self) -> dict[str, str]:
        return {}  # as for the recommender's steps, `format_version` identifies the code

    def get_fingerprint_inputs(self) -> object:
        return [super().get_fingerprint_inputs(), self.encoding]

    def select_copier(self, file: FileEntry) -> Copier:
        if self.runner == "hadoop" and get_storage(file.path).is_on_cluster and not self.encoding:
            return copy_file  # detecting the encoding would read the cluster's data on one machine
        return select_utf8_copier(file, self.encoding)


class WordCount(ClassicTask):
    """How often each word occurs."""

    job = "word_count.WordCountJob"


class InvertedIndex(ClassicTask):
    """Which files contain each word, and how often."""

    job = "inverted_index.InvertedIndexJob"


class CommonFriends(ClassicTask):
    """The friends that each two people share."""

    job = "common_friends.CommonFriendsJob"

    def build_jobconf(self, files: StagedFiles) -> dict[str, str]:
        return {FORMAT_JOBCONF: detect_format(files.input_paths).value}


class MapSideJoin(ClassicTask):
    """Each order with the name of its product."""

    job = "join.MapSideJoinJob"
    products = PathsParameter(default=(), description="a file of product,name, local, hdfs:// or s3://")

    def job_args(self) -> list[str]:
        return ["--products", "products"]

    def get_cache_paths(self) -> dict[str, str]:
        files = snapshot_path(self.products[0]).files if len(self.products) == 1 else []
        if len(files) != 1:
            raise SettingError("The join needs --products, one file of product,name.")
        return {"products": files[0].path}

    def validate_output(self) -> None:
        if self.counters and UNKNOWN_PRODUCT_COUNTER in self.counters:
            order_count = self.counters[UNKNOWN_PRODUCT_COUNTER]
            logger.warning("Orders of an unknown product, kept with an empty name: %d", order_count)
        super().validate_output()


class GroupTopN(ClassicTask):
    """The n largest amounts of each group."""

    job = "top_n.GroupTopNJob"
    n = luigi.IntParameter(default=2, description="how many amounts to keep per group")

    def job_args(self) -> list[str]:
        if self.n < 1:
            raise SettingError(f"--n must be at least 1, not {self.n}.")
        return ["--n", str(self.n)]
