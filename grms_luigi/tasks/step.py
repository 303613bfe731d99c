"""The base class of the seven steps and of their auxiliary tasks."""

import argparse
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, cast, override

import luigi
from luigi.task import flatten

from grms_luigi import model
from grms_luigi.config.fields import SettingEffect, SettingGroup
from grms_luigi.config.settings import PERSONAL_SECTIONS, Settings
from grms_luigi.errors import JobError
from grms_luigi.mapreduce.block_job import JobPlan, MapInput
from grms_luigi.mapreduce.configured_task import ConfiguredTask
from grms_luigi.mapreduce.manifest import JobOutput
from grms_luigi.mapreduce.run_context import get_run_context, run_context
from grms_luigi.mapreduce.task import InputPendingError, MapReduceTask, get_upstream_tasks
from grms_luigi.publishing.table_spec import TableSpec
from grms_luigi.runs.recording import write_run_summary
from grms_luigi.tasks.leases import is_intermediate, lease_outputs
from grms_luigi.tasks.snapshots import SnapshotReferenceTables, get_reference_task
from grms_luigi.tasks.table_sources import get_table_sources, get_task_query_database

if TYPE_CHECKING:
    import polars as pl

type AnyStep = Step[Any, Any]
type Records = Iterator[tuple[Any, Any]]  # the (key, value) pairs that a per-record form yields
type Requirements = dict[str, Any]  # tasks by name; the steps among them have different plans and metadata

FIRST_SCORING_STEP = 5
LOG_INPUT = 0  # stands for the log in `Step.input_numbers`
_UNSET_PUBLISHING_SETTINGS = dict.fromkeys(Settings.get_names(SettingEffect.PUBLISHING))


class StepOutputs(Protocol):
    """The stored outputs of a finished run. A `RunSummary` is one."""

    def get_output(self, step_class: type[AnyStep], /) -> JobOutput: ...


class Step[PlanT: JobPlan = JobPlan, MetadataT: Mapping[str, object] = Mapping[str, object]](
    MapReduceTask[Settings, PlanT]
):
    """A cached MapReduce job. `init_local` returns its `PlanT`, and its manifest stores its `MetadataT`."""

    setting_group = Settings
    has_intermediate_output = True
    has_text_parts = False
    format_version = 3

    # The names of the publications that `exclude-recent-days` leaves out. A Save task selects them.
    recent_publications: Any = luigi.OptionalListParameter(
        default=None, positional=False, description=argparse.SUPPRESS
    )

    title: ClassVar[str]  # for progress and reports
    map_input_names: ClassVar[tuple[str, ...]] = ()  # the keys of `requires()` whose blocks `mapper` reads
    fingerprint_groups: ClassVar[tuple[type[SettingGroup], ...]] = ()  # the settings that its output depends on
    fixed_settings: ClassVar[Mapping[str, object]] = {}  # replace the user's values, in this step only
    index_steps: ClassVar[tuple[type[AnyStep], ...]] = ()  # define the user or item indices in its output
    table_spec: ClassVar[TableSpec]  # only if its output is ranked lists

    # Only the seven steps have these.
    number: ClassVar[int | None] = None
    description: ClassVar[str]  # for `grms trace`
    input_numbers: ClassVar[tuple[int, ...]]  # the steps whose records `map_record` reads
    line_format: ClassVar[str]  # of one row of `read_entries`; with a final ",...", of all the rows of one key

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.is_auxiliary = cls.number is None
        if not cls.is_auxiliary:  # the seven steps build the users' lists
            cls.shared_sections = PERSONAL_SECTIONS

    @property
    @override
    def settings(self) -> Settings:
        settings = super().settings
        return replace(settings, **self.fixed_settings) if self.fixed_settings else settings  # type: ignore[arg-type]

    def get_step[StepT: AnyStep](self, step_class: type[StepT], **overrides: object) -> StepT:
        if self.recent_publications and (step_class.number or 0) >= FIRST_SCORING_STEP:
            overrides["recent_publications"] = self.recent_publications
        return derive_step(self, step_class, **overrides)

    # Reference tables

    def get_reference_requirement(self) -> dict[str, SnapshotReferenceTables]:
        reference_task = get_reference_task(self)
        return {"reference_tables": reference_task} if reference_task else {}

    def read_table_digest(self, name: str) -> str | None:
        reference_task = get_reference_task(self)
        return reference_task.read_digests().get(name) if reference_task else None

    def read_reference_tables(self) -> model.ReferenceTables:
        reference_task = get_reference_task(self)
        return reference_task.read_tables() if reference_task else model.ReferenceTables()

    def read_parents(self) -> pl.DataFrame:
        """Return each variant's `id` and `parent`."""
        tables = self.read_reference_tables() if self.settings.products else model.ReferenceTables()
        return tables.get_parents()

    # Building

    @override
    def get_fingerprint_inputs(self) -> dict[str, object]:
        """Return the settings of `fingerprint_groups`, with each reference table's digest in place of its source."""
        settings = self.settings
        inputs: dict[str, object] = {}
        for group in self.fingerprint_groups:
            inputs |= vars(settings.extract_group(group))
        for name in get_table_sources(settings).keys() & inputs.keys():
            inputs[name] = self.read_table_digest(name)
        inputs.pop("products_query", None)
        return inputs

    @override
    def get_index_dependencies(self) -> list[AnyStep]:
        return [self.get_step(step_class) for step_class in self.index_steps]

    @override
    def prepare_workdir(self) -> None:
        lease_outputs(self)

    @override
    def get_map_inputs(self) -> Sequence[MapInput]:
        inputs = self.input()
        return [part for name in self.map_input_names for part in inputs[name].list_parts()]

    @override
    def init_hadoop(self) -> None:
        if "catalogue" in self.plan.side_data:
            self.catalogue = model.Catalogue.read(self.plan.side_data["catalogue"])
        if "recent_items" in self.plan.side_data:
            self.plan = cast(Any, self.plan).attach_recent_items()

    def collect_metadata(self) -> MetadataT:
        """Return what later tasks need to know about the output that was just written."""
        return cast(MetadataT, {})

    @override
    def build_metadata(self) -> Mapping[str, object]:
        # Erasure keeps only the outputs whose digest matches the current `exclude-users`.
        excluded_users_digest = self.read_table_digest("exclude_users") if self.settings.exclude_users else None
        return {"without_users": excluded_users_digest, **self.collect_metadata()}

    # Reading the output

    def read_metadata(self) -> MetadataT:
        """Return the metadata of this task's output. Raises `InputPendingError` until it is built."""
        manifest = self.output().read_manifest()
        if manifest is None:
            raise InputPendingError
        return cast(MetadataT, manifest.metadata)

    @classmethod
    def read_stored_metadata(cls, outputs: StepOutputs) -> MetadataT:
        return cast(MetadataT, outputs.get_output(cls).read_metadata(dict))

    @classmethod
    def read_blocks(cls, outputs: StepOutputs) -> Iterator[Any]:
        from grms_luigi.mapreduce.part_file import read_parts

        return read_parts(outputs.get_output(cls).list_parts())

    @classmethod
    def read_entries(cls, outputs: StepOutputs, key: str | None) -> Iterator[pl.DataFrame]:
        """Yield the output as frames of `key`, `id` and `value`. Keys other than `key` may be omitted."""
        raise NotImplementedError

    @classmethod
    def render_lines(cls, outputs: StepOutputs, key: str | None = None) -> Iterator[bytes]:
        """Yield the text form of the output, or of its rows with `key`, in chunks of whole lines."""
        from grms_luigi.tasks.step_text import format_entries

        for entries in cls.read_entries(outputs, key):
            if text := format_entries(entries, cls.line_format, key):
                yield text

    @override
    def render_text(self) -> Iterator[bytes]:
        if self.number is None:
            raise JobError(f"{self.task_family} is an auxiliary task, and has no text form.")
        with run_context():
            outputs = {type(task).__name__: task.output() for task in (*get_upstream_tasks(self), self)}
        return self.render_lines(_TaskOutputs(outputs))


@dataclass(frozen=True)
class _TaskOutputs:
    """The outputs of a task and of those upstream of it."""

    outputs_by_class_name: Mapping[str, JobOutput]

    def get_output(self, step_class: type[AnyStep]) -> JobOutput:
        output = self.outputs_by_class_name[step_class.__name__]
        if not output.exists():
            raise JobError(
                f"{output.path} is missing or damaged. "
                f"Run `luigi --module grms_luigi {step_class.__name__}` with the same settings."
            )
        return output


def derive_step[StepT: AnyStep](task: ConfiguredTask[Settings], step_class: type[StepT], **overrides: object) -> StepT:
    """Return the step with the settings of `task`, less those of publishing, so that all tables share their steps."""
    values: dict[str, object] = dict(_UNSET_PUBLISHING_SETTINGS)
    if get_task_query_database(task) == task.db:
        values["db"] = task.db
    return task.clone_as(step_class, **values | overrides)


def create_step[StepT: AnyStep](step_class: type[StepT], settings: Settings, **overrides: object) -> StepT:
    """Return the step with `settings`, less those of publishing, whatever the config files say."""
    return step_class(**asdict(settings) | _UNSET_PUBLISHING_SETTINGS | overrides)


def list_recorded_steps(task: luigi.Task) -> list[AnyStep]:
    """Return the steps for the run summary of `task`: one per class, each after those that it requires."""
    steps_by_class_name: dict[str, AnyStep] = {}

    def visit_task(current_task: luigi.Task) -> None:
        for required in flatten(current_task.requires()):
            if is_intermediate(required) and type(required).__name__ not in steps_by_class_name:
                visit_task(required)
        if isinstance(current_task, Step):
            steps_by_class_name[type(current_task).__name__] = current_task

    with run_context():
        visit_task(task)
    return list(steps_by_class_name.values())


@Step.event_handler(luigi.Event.SUCCESS)
@Step.event_handler(luigi.Event.DEPENDENCY_PRESENT)
def _record_success_if_root(step: AnyStep) -> None:
    if step.task_id == get_run_context().root_task_id:
        write_run_summary(step, list_recorded_steps(step))


@Step.event_handler(luigi.Event.FAILURE)
def _record_failure(step: AnyStep, error: BaseException) -> None:
    write_run_summary(step, list_recorded_steps(step), error)
