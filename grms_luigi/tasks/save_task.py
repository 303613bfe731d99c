"""The life cycle that every Save task shares: preflight, publishing, erasure and the run summary."""

import time
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, ClassVar

import luigi

from grms_luigi.config.settings import Settings
from grms_luigi.errors import GrmsError, GuardError
from grms_luigi.mapreduce.configured_task import ConfiguredTask
from grms_luigi.mapreduce.run_context import cache_per_run, get_run_context, run_context
from grms_luigi.mapreduce.task import InputPendingError
from grms_luigi.mapreduce.workdir import Workdir
from grms_luigi.publishing.destination import Destination, PublishRequest
from grms_luigi.publishing.guards import Comparison
from grms_luigi.publishing.table_destination import TableDestination
from grms_luigi.publishing.table_spec import ITEM, USER_KEY
from grms_luigi.runs.destination_id import DestinationId
from grms_luigi.runs.erasure import Erasure
from grms_luigi.runs.history import History
from grms_luigi.runs.recording import (
    RunMarker,
    build_run_summary,
    get_run_time,
    has_recorded_runs,
    write_run_summary,
)
from grms_luigi.runs.summary import PublicationOutcome, read_summaries_of_run
from grms_luigi.tasks.leases import lease_outputs
from grms_luigi.tasks.list_output import read_not_applicable_reason, read_result_set
from grms_luigi.tasks.preflight import (
    TaskInstanceParameter,
    check_output_is_not_input,
    describe_max_age_violation,
    schedule_preflight_check,
)
from grms_luigi.tasks.provenance import build_provenance
from grms_luigi.tasks.snapshots import get_purchases_task
from grms_luigi.tasks.step import derive_step, list_recorded_steps
from grms_luigi.tasks.table_sources import read_excluded_users

PENDING_FINGERPRINT = "pending"


class SaveTask(ConfiguredTask[Settings]):
    """Publishes the results of its members, all or none. Every Save task but `SaveAll` is its own only member."""

    setting_group = Settings
    source_step: ClassVar[Any]

    @abstractmethod
    def build_destination(self, fingerprint: str) -> Destination: ...

    @abstractmethod
    def get_destination_id(self) -> DestinationId: ...

    @abstractmethod
    def get_output_file(self) -> str | None:
        """Return the path of the file that publishing writes, if it writes one."""

    @abstractmethod
    def is_published(self) -> bool:
        """Return whether the results are live, given that the steps are complete. It must only read."""

    @abstractmethod
    def publish_results(self) -> dict[SaveTask, Comparison]: ...

    def register_destination(self) -> None:
        """Record the destination in the workdir before it is written. A file's note already does that."""

    def get_members(self) -> Sequence[SaveTask]:
        return [self]

    def list_applicable_members(self) -> Sequence[SaveTask]:
        return self.get_members()

    def list_destination_ids(self) -> list[DestinationId]:
        """Return none if a setting is invalid, since that failure must be recorded too."""
        with suppress(GrmsError):
            return [member.get_destination_id() for member in self.get_members()]
        return []

    def requires(self) -> Any:
        if self.keeps_history and (names := self.select_recent_publications()):
            return derive_step(self, self.source_step, recent_publications=names)
        return derive_step(self, self.source_step)

    def deps(self) -> list[luigi.Task]:
        return [schedule_preflight_check(self), *super().deps()]

    def output(self) -> Any:
        return self.get_destination().create_target()

    def complete(self) -> bool:
        with run_context():
            step_states = [member.requires().complete() for member in self.get_members()]  # each one may raise
            if not all(step_states):
                return False
            try:
                if self.find_max_age_violation() or self.needs_reload():
                    return False
                return self.is_published() and self.is_history_complete() and self.is_erasure_complete()
            except GrmsError:  # the preflight check raises it again, and reports it
                return False

    def run(self) -> None:
        with run_context():
            start_time = time.perf_counter()
            if violation := self.find_max_age_violation():
                raise GuardError(f"{violation} Nothing was published.")
            lease_outputs(self)
            for member in self.list_applicable_members():
                member.register_destination()
            # A query or an upstream task may have produced the same purchases as in the last run.
            comparisons = self.publish_results() if self.needs_reload() or not self.is_published() else {}
            self.record_history()
            self.erase_users()
            self.report_progress("done", 1)
            self.record_success(comparisons, round(time.perf_counter() - start_time, 3))

    def get_fingerprint(self) -> str:
        try:
            return self.requires().compute_fingerprint()
        except InputPendingError:
            return PENDING_FINGERPRINT

    def get_destination(self) -> Destination:
        return self.build_destination(self.get_fingerprint())

    def check_destinations(self) -> None:
        """Raise any error that can be detected before a step runs."""
        with run_context():
            for member in self.get_members():
                get_purchases_task(member)  # raises if no input is configured
                if output_file := member.get_output_file():
                    check_output_is_not_input(output_file, member.settings)
                member.get_destination().check_writable()
            self.check_erasure(only_privileges=True)

    @property
    def keeps_history(self) -> bool:
        return bool(self.exclude_recent_days) and {USER_KEY, ITEM} <= set(self.source_step.table_spec.columns)

    @cache_per_run
    def select_recent_publications(self) -> tuple[str, ...]:
        """Return the names of the publications that `exclude-recent-days` leaves out. A rollback withdraws one."""
        destination_id = self.get_destination_id()
        history = History(Workdir(self.workdir))
        publications = history.select_recent(destination_id, self.exclude_recent_days, get_run_time())
        withdrawn: list[str] = []
        if publications and destination_id.database_url:
            with suppress(GrmsError):  # the preflight check reports an unreachable database
                withdrawn = TableDestination(self.db, destination_id.name).read_marker().rolled_back_fingerprints
        return tuple(publication.name for publication in publications if publication.fingerprint not in withdrawn)

    def _list_history_members(self) -> list[SaveTask]:
        return [member for member in self.list_applicable_members() if member.keeps_history]

    def is_history_complete(self) -> bool:
        """Return whether today's results are recorded. Rows that are still live from an earlier day are not."""
        return all(
            History(Workdir(member.workdir)).has_publication(
                member.get_destination_id(), member.get_fingerprint(), get_run_time()
            )
            for member in self._list_history_members()
        )

    def record_history(self) -> None:
        for member in self._list_history_members():
            history = History(Workdir(member.workdir))
            result_set = read_result_set(member.requires())
            history.add_publication(member.get_destination_id(), result_set, member.exclude_recent_days, get_run_time())

    def list_erasures(self) -> list[Erasure]:
        workdirs = {member.workdir for member in self.get_members() if member.exclude_users}
        return [Erasure(Workdir(workdir), self.list_destination_ids()) for workdir in sorted(workdirs)]

    def check_erasure(self, *, only_privileges: bool) -> None:
        """With `only_privileges`, an unreachable destination of another job does not keep this one from publishing."""
        for erasure in self.list_erasures():
            erasure.check_destinations(only_privileges=only_privileges)

    def is_erasure_complete(self) -> bool:
        fingerprints = [member.get_fingerprint() for member in self.get_members()]
        if all(erasure.is_complete(fingerprints) for erasure in self.list_erasures()):
            return True
        # Another Save task of this run may have published since this one succeeded.
        member = self.get_members()[0]
        summaries = read_summaries_of_run(Workdir(member.workdir), get_run_context().id)
        return any(summary.publication and member.get_destination_id() in summary.destinations for summary in summaries)

    def erase_users(self) -> None:
        """Erase the ids as listed too, since another job's log may spell them so."""
        fingerprints = [member.get_fingerprint() for member in self.get_members()]
        for erasure in self.list_erasures():
            user_ids: set[str] = set()
            for member in self.list_applicable_members():
                user_ids.update(read_excluded_users(member.settings), read_result_set(member.requires()).excluded_users)
            erasure.erase_users(sorted(user_ids), fingerprints)

    def find_max_age_violation(self) -> str | None:
        for member in self.get_members():
            if member.max_age:
                summary = build_run_summary(member, list_recorded_steps(member))
                if violation := describe_max_age_violation(summary.newest_purchase, member.max_age):
                    return violation
        return None

    def list_sibling_violations(self) -> tuple[str, ...]:
        """Return why the tables that this task does not publish must not be left as they are."""
        return ()

    def build_request(self, violations: tuple[str, ...] = ()) -> PublishRequest:
        summary = build_run_summary(self, list_recorded_steps(self))
        provenance = build_provenance(self.settings, self.requires(), summary)
        return PublishRequest(
            read_result_set(self.requires()),
            provenance,
            force=self.force,
            max_drop=self.max_drop,
            violations=violations,
        )

    def needs_reload(self) -> bool:
        """Return whether a member has `force`, and has not yet published in this run. False outside a run."""
        for member in self.get_members():
            if member.force and get_run_context().root_task_id:
                own_summary = build_run_summary(member, [])
                summaries = read_summaries_of_run(own_summary.workdir, own_summary.run_id)
                if not any(summary.path == own_summary.path and summary.publication for summary in summaries):
                    return True
        return False

    def record_success(self, comparisons: dict[SaveTask, Comparison], seconds: float = 0) -> None:
        with run_context():
            for member in self.get_members():
                comparison = comparisons.get(member)
                outcome = member.build_outcome()
                if comparison and not comparison.is_live:
                    outcome = replace(outcome, is_changed=True, row_count=comparison.new.row_count, seconds=seconds)
                steps = list_recorded_steps(member)
                write_run_summary(member, steps, is_publishing=True, publication=outcome, comparison=comparison)
            RunMarker(self).remove()

    def build_outcome(self) -> PublicationOutcome:
        """Return the outcome of a run that changed nothing."""
        destination = self.get_destination()
        reason = read_not_applicable_reason(self.requires()) or None
        outcome = PublicationOutcome(destination_name=destination.name, not_applicable_reason=reason)
        if isinstance(destination, TableDestination):
            return replace(outcome, database_url=destination.backend.absolute_url, fingerprint=destination.fingerprint)
        return outcome

    def record_early_failure(self, error: BaseException) -> None:
        """Record an error that preceded every step, so that the newest summary is not an earlier success."""
        with run_context():
            with suppress(GrmsError, OSError):  # the workdir itself may be the cause
                if has_recorded_runs(Workdir(self.workdir)):
                    destinations = self.list_destination_ids()
                    write_run_summary(self, [], error, is_publishing=True, unpublished_destinations=destinations)
            with suppress(GrmsError, OSError):
                RunMarker(self).remove()


SaveTask.event_handler(luigi.Event.BROKEN_TASK)(SaveTask.record_early_failure)


@SaveTask.event_handler(luigi.Event.DEPENDENCY_PRESENT)
def _record_unchanged(task: SaveTask) -> None:
    task.record_success({})


@SaveTask.event_handler(luigi.Event.DEPENDENCY_MISSING)
def _record_scheduling_error(task: SaveTask) -> None:
    """Call `complete()` again: Luigi reports an error in it with this event, but does not pass the error."""
    try:
        task.complete()
    except Exception as error:
        task.record_early_failure(error)


@SaveTask.event_handler(luigi.Event.FAILURE)
def _record_failure(task: SaveTask, error: BaseException) -> None:
    with run_context():
        steps = list_recorded_steps(task)
        write_run_summary(task, steps, error, is_publishing=True, unpublished_destinations=task.list_destination_ids())
        RunMarker(task).remove()


class DryRun(luigi.Task):
    """Builds the steps of a Save task, and writes each member's comparison with what is live to its summary."""

    task_namespace = "grms"

    publisher: Any = TaskInstanceParameter()

    def requires(self) -> Any:
        return self.publisher.requires()

    def complete(self) -> bool:
        return self.task_id in get_run_context().completed_task_ids

    def run(self) -> None:
        with run_context() as context:
            violation = self.publisher.find_max_age_violation()
            members = self.publisher.list_applicable_members()
            requests = {member: member.build_request(self.publisher.list_sibling_violations()) for member in members}
            comparisons = [member.get_destination().compare_result(requests[member]) for member in members]
            for member, comparison in zip(members, comparisons, strict=True):
                write_run_summary(
                    member,
                    list_recorded_steps(member),
                    is_publishing=False,
                    unpublished_destinations=[member.get_destination_id()],
                    comparison=comparison,
                    is_forced=member.force,
                    max_age_violation=violation,
                )
            context.completed_task_ids.add(self.task_id)
