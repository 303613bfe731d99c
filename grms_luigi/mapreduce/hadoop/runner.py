"""The runner that maps and reduces blocks on Hadoop."""

from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import version

from grms_luigi.mapreduce.block_job import BlockJob, MapInput
from grms_luigi.mapreduce.embedded_runner import EmbeddedRunner
from grms_luigi.mapreduce.hadoop.node import BlockProgram, get_side_directory
from grms_luigi.mapreduce.hadoop.submission import StreamingRunner, check_workdir, detach_from_worker
from grms_luigi.mapreduce.hadoop.tracking import AttemptsExhaustedError
from grms_luigi.mapreduce.part_file import write_part
from grms_luigi.mapreduce.resources import ResourceBudget
from grms_luigi.storage import get_storage

# The part format depends on these, whatever the cluster's defaults.
PART_PROPERTIES = {
    "mapreduce.input.fileinputformat.split.minsize": 2**62,
    "mapreduce.output.fileoutputformat.compress": "false",
    "mapred.partitioner.class": "org.apache.hadoop.mapred.lib.HashPartitioner",
}
SINGLE_CORE_ARGUMENTS = ("-cmdenv", "POLARS_MAX_THREADS=1", "-cmdenv", "OPENBLAS_NUM_THREADS=1")
UBER_PROPERTY = "mapreduce.job.ubertask.enable"  # runs a job's tasks in its application master

# A job takes seconds to start, and so does each of its tasks. This much is partitioned or summed in about one second.
SMALL_INPUT_BYTES = 32 << 20
MIN_PYTHON_MB = 512
BASE_HEAP_MB = 1024
JVM_OVERHEAD_MB = 256


def _build_container_properties(budget: ResourceBudget) -> dict[str, object]:
    """Give Python the budget's memory, and the JVM beside it enough for several copies of the block in transit."""
    python_mb = max(budget.memory_bytes >> 20, MIN_PYTHON_MB)
    heap_mb = BASE_HEAP_MB + python_mb // 4
    properties: dict[str, object] = {"mapreduce.task.io.sort.mb": 64}
    for phase in ("map", "reduce"):
        properties[f"mapreduce.{phase}.memory.mb"] = python_mb + heap_mb + JVM_OVERHEAD_MB
        properties[f"mapreduce.{phase}.java.opts"] = f"-Xmx{heap_mb}m -XX:NewRatio=7"  # blocks go to the old generation
    return properties


def _get_input_bytes(map_input: MapInput) -> int:
    if isinstance(map_input, str):
        return get_storage(map_input).require_entry(map_input).size
    return map_input.get_resident_bytes()


def _store_input(job: BlockJob, index: int, map_input: MapInput) -> str:
    """Return the path of `map_input`, after writing it to a part file if it is a block."""
    if isinstance(map_input, str):
        return map_input
    path = f"{job.scratch_directory}/inputs/part-{index:05}"
    write_part(path, [map_input])
    return path


class HadoopRunner(StreamingRunner):
    def __init__(self) -> None:
        super().__init__(
            input_format="org.apache.hadoop.mapred.SequenceFileInputFormat",
            output_format="org.apache.hadoop.mapred.SequenceFileOutputFormat",
            # Without -lazyOutput, each empty part would cost the next job a mapper.
            streaming_args=["-io", "rawbytes", "-lazyOutput", *SINGLE_CORE_ARGUMENTS],
            jobconfs=PART_PROPERTIES,
        )
        self.required_versions = {"polars": version("polars")}  # its hash function assigns users to buckets

    def run_job(self, job: BlockJob) -> None:
        check_workdir(job.workdir)
        map_inputs = job.get_map_inputs()
        input_sizes = [_get_input_bytes(map_input) for map_input in map_inputs]
        side_sizes = (output.get_size() for output in job.plan.side_data.values())
        if job.is_auxiliary and sum(input_sizes) + sum(side_sizes) < SMALL_INPUT_BYTES:
            EmbeddedRunner().run_job(job)
        elif map_inputs:
            self._run_on_nodes(job, map_inputs, input_sizes)

    def _run_on_nodes(self, job: BlockJob, map_inputs: Sequence[MapInput], input_sizes: list[int]) -> None:
        input_paths = [_store_input(job, index, map_input) for index, map_input in enumerate(map_inputs)]
        self.default_properties = _build_container_properties(job.budget)
        self.side_files = {get_side_directory(name): output.path for name, output in job.plan.side_data.items()}
        mapper_count = len(input_paths)
        reducer_count = 0 if job.reducer is NotImplemented else job.plan.reducer_count

        # In a map-only job, or for a block that describes its work, the input size does not predict a mapper's time.
        is_size_predictive = reducer_count > 0 and all(isinstance(map_input, str) for map_input in map_inputs)
        if is_size_predictive and max(input_sizes) < SMALL_INPUT_BYTES:
            self.input_format = "org.apache.hadoop.mapred.lib.CombineSequenceFileInputFormat"
            self.jobconfs = PART_PROPERTIES | {"mapreduce.input.fileinputformat.split.maxsize": SMALL_INPUT_BYTES}
            mapper_count = 1 + sum(input_sizes) // SMALL_INPUT_BYTES
            if job.has_cheap_reducer and mapper_count == 1:
                reducer_count = 1
                self.jobconfs["mapred.reduce.tasks"] = reducer_count

        program = BlockProgram(detach_from_worker(job), reducer_count)
        if mapper_count == 1 and reducer_count <= 1:
            self._submit_uber_job(job, program, input_paths)
        else:
            self.submit(job, program, input_paths)

    def _submit_uber_job(self, job: BlockJob, program: BlockProgram, input_paths: list[str]) -> None:
        """Run sequential tasks in the application master, which saves starting their JVMs."""
        container_properties = self.default_properties
        self.default_properties = container_properties | {
            UBER_PROPERTY: "true",
            "yarn.app.mapreduce.am.resource.mb": container_properties["mapreduce.map.memory.mb"],
            "yarn.app.mapreduce.am.command-opts": container_properties["mapreduce.map.java.opts"],
        }
        with suppress(AttemptsExhaustedError):
            self.submit(job, program, input_paths)
            return
        # Hadoop attempts an uber task only once, so retry as an ordinary job.
        job.temporary_output.remove()
        self.default_properties = container_properties
        self.user_properties[UBER_PROPERTY] = "false"
        self.submit(job, program, input_paths)
