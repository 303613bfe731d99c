"""The contract between a job that maps and reduces blocks, and its runner."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from grms_luigi.mapreduce.manifest import JobOutput
from grms_luigi.mapreduce.resources import ResourceBudget

if TYPE_CHECKING:
    from grms_luigi.mapreduce.block import Block

type KeyedBlocks = Iterator[tuple[int, Block]]
type MapInput = str | Block  # the path of a part file, or a small block that describes the work


@dataclass(frozen=True, kw_only=True)
class JobPlan:
    """What `init_local()` decides. A subclass adds what its mappers and reducers need, as small picklable fields."""

    reducer_count: int = 1
    side_data: Mapping[str, JobOutput] = field(default_factory=dict)  # outputs that every task can read, by name
    is_skipped: bool = False  # the input leaves nothing to do, so no runner starts


class BlockJob(Protocol):
    """What a runner sees of a `MapReduceTask`. The job does not know which runner it has.

    1. `init_local()` has returned `plan`, in the process where Luigi runs.
    2. Each process that maps or reduces calls `init_hadoop()` once. It can read the directories of `plan.side_data`.
    3. `mapper(block)` gets each block of `get_map_inputs()`, and yields `(key, block)` with key < `plan.reducer_count`.
    4. `reducer(key, blocks)` iterates over one key's blocks in no fixed order, and yields the output. A job with no
       reducer is map-only, and its keys are ignored.

    Mappers and reducers run on several threads or nodes at once, and may run twice. They must not use `requires()`,
    `output()` or Luigi's config, which are not sent to the nodes.
    """

    task_family: str
    workdir: str
    is_auxiliary: bool  # with a small input, the job runs where Luigi runs, whatever the runner
    has_cheap_reducer: bool  # with a small input, one Hadoop task may reduce every key, into one part
    plan: Any
    budget: ResourceBudget
    temporary_output: JobOutput
    scratch_directory: str
    reducer: Any  # NotImplemented in a map-only job

    def get_map_inputs(self) -> Sequence[MapInput]: ...

    def init_hadoop(self) -> None: ...

    def mapper(self, block: Any) -> KeyedBlocks: ...

    def report_progress(self, status: str, fraction: float = 0.0) -> None: ...
