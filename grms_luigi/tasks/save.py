"""The tasks that publish a step's result. A new table needs a `SaveTable` subclass here, listed in `TABLE_TASKS`."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import luigi

from grms_luigi.config.settings import PERSONAL_SECTIONS, Settings
from grms_luigi.databases.registry import create_backend, get_database_file
from grms_luigi.errors import GrmsError, InputError, SettingError
from grms_luigi.mapreduce.configured_task import TaskGroup
from grms_luigi.mapreduce.run_context import cache_per_run, get_run_context, run_context
from grms_luigi.mapreduce.workdir import Workdir
from grms_luigi.publishing.destination import PublishRequest
from grms_luigi.publishing.file_destination import FileDestination
from grms_luigi.publishing.guards import Comparison
from grms_luigi.publishing.table_destination import TableDestination, publish_tables, roll_back_tables
from grms_luigi.publishing.table_spec import ASSIGNMENT_SPEC, USER_KEY
from grms_luigi.runs.destination_id import DestinationId
from grms_luigi.runs.destinations import register_table
from grms_luigi.storage import resolve_real_path
from grms_luigi.tasks import item_lists
from grms_luigi.tasks.assignment_table import build_assignment_result
from grms_luigi.tasks.excluded_items import check_sibling_table, describe_restored_rows
from grms_luigi.tasks.list_output import get_table_spec, read_not_applicable_reason
from grms_luigi.tasks.product_columns import ProductColumnJoin
from grms_luigi.tasks.save_task import SaveTask
from grms_luigi.tasks.steps.duplicate_data_for_result import DuplicateDataForResult


class SaveToFile(SaveTask):
    """The lists as a .tsv, .csv or .parquet file."""

    path = luigi.Parameter(description="the file to write: .tsv, .csv or .parquet, local, hdfs:// or s3://")
    source_step = DuplicateDataForResult
    shared_sections = PERSONAL_SECTIONS

    def build_destination(self, fingerprint: str) -> FileDestination:
        if join := self._get_product_join():
            return FileDestination(self.path, join.get_table_spec(), join.extend_fingerprint(fingerprint), self.workdir)
        return FileDestination(self.path, get_table_spec(self.requires()), fingerprint, self.workdir)

    def _get_product_join(self) -> ProductColumnJoin | None:
        return ProductColumnJoin(self.requires(), self.product_columns) if self.product_columns else None

    def check_destinations(self) -> None:
        with run_context():
            super().check_destinations()
            if join := self._get_product_join():
                join.check_columns()

    def build_request(self, violations: tuple[str, ...] = ()) -> PublishRequest:
        request = super().build_request(violations)
        join = self._get_product_join()
        return replace(request, result_set=join.extend_result_set(request.result_set)) if join else request

    def get_destination_id(self) -> DestinationId:
        return DestinationId(resolve_real_path(self.path))

    def get_output_file(self) -> str:
        return self.path

    def is_published(self) -> bool:
        return self.get_destination().exists()

    def publish_results(self) -> dict[SaveTask, Comparison]:
        return {self: self.get_destination().publish_result(self.build_request(), self.report_progress)}


class SaveTable(SaveTask):
    """Publishes its members' tables in one swap. A subclass sets `source_step`, which has the `table_spec`."""

    @property
    def table_name(self) -> str:
        return self.table + self.source_step.table_spec.suffix

    def build_destination(self, fingerprint: str = "") -> TableDestination:
        """Return the table. Unlike `get_destination`, this reads no input."""
        return TableDestination(self.db, self.table_name, get_table_spec(self.requires()), fingerprint)

    def get_destination_id(self) -> DestinationId:
        return DestinationId(self.table_name, create_backend(self.db).absolute_url)

    def get_output_file(self) -> str | None:
        return get_database_file(self.db)

    def register_destination(self) -> None:
        register_table(Workdir(self.workdir), self.get_destination_id())

    def get_members(self) -> Sequence[SaveTable]:
        return [self]

    def list_related_tasks(self) -> Sequence[SaveTable]:
        """Return a task for every table: as configured if this table is, and otherwise with its `db` and `table`."""
        configured_tasks = [task_class() for task_class in TABLE_TASKS]
        configured_tables = {(task.db, task.table, task.table_name) for task in configured_tasks}
        if (self.db, self.table, self.table_name) in configured_tables:
            return configured_tasks
        return [task_class(db=self.db, table=self.table) for task_class in TABLE_TASKS]

    def list_sibling_violations(self) -> tuple[str, ...]:
        """Skip a table that another task of this run publishes."""
        tasks = [task for task in (self, *get_run_context().scheduled_tasks.values()) if isinstance(task, SaveTable)]
        published_tables = {(member.db, member.table_name) for task in tasks for member in task.get_members()}
        violations: list[str] = []
        for sibling in self.list_related_tasks():
            if (sibling.db, sibling.table_name) not in published_tables:
                violations += check_sibling_table(self, sibling, sibling.build_destination())
        return tuple(violations)

    def list_applicable_members(self) -> Sequence[SaveTable]:
        """Skip a table that does not apply to this log, unless it would go on showing an earlier run."""
        members = []
        for member in self.get_members():
            reason = read_not_applicable_reason(member.requires())
            if reason and member is self:
                raise InputError(f"There is no table {member.table_name} for this log. {reason}")
            if not reason or member.build_destination().read_marker().was_published:
                members.append(member)
        return members

    def is_published(self) -> bool:
        members = self.list_applicable_members()
        destinations = [*(member.get_destination() for member in members), *_find_assignments(members)]
        if not all(destination.exists() for destination in destinations) or self._find_tables_with_control_users():
            return False
        fingerprints = {member.get_fingerprint() for member in members}
        markers = (destination.read_marker() for destination in self._list_erasure_destinations())
        return all(fingerprints.issubset(marker.erased_fingerprints) for marker in markers if marker.was_published)

    def publish_results(self) -> dict[SaveTask, Comparison]:
        members = {
            member.build_destination(member.get_fingerprint()): member for member in self.list_applicable_members()
        }
        violations = self.list_sibling_violations()
        requests = {destination: member.build_request(violations) for destination, member in members.items()}
        user_ids = sorted({user_id for request in requests.values() for user_id in request.result_set.excluded_users})
        for assignment, member in _find_assignments(members.values()).items():
            register_table(Workdir(member.workdir), member.get_assignment_id())
            request = member.build_request()
            result_set = build_assignment_result(member.requires(), request.result_set)
            requests[assignment] = replace(request, result_set=result_set)
        comparisons = publish_tables(requests, self.report_progress, user_ids, self._list_erasure_destinations())
        for destination, control_fraction in self._find_tables_with_control_users().items():
            destination.delete_control_users(control_fraction)
        return {member: comparisons[destination] for destination, member in members.items()}

    def roll_back(self) -> list[str]:
        """Restore the members' previous tables. Return messages that say which tables were restored or skipped."""
        with run_context():
            destinations = [member.build_destination() for member in self.get_members()]
            messages = roll_back_tables([*destinations, *_build_assignments(self.get_members())])
            messages += describe_restored_rows(self.settings, destinations)
            messages += self._restore_control_group()
            member_names = {member.table_name for member in self.get_members()}
            other_tasks = [task for task in self.list_related_tasks() if task.table_name not in member_names]
            names = [task.table_name for task in other_tasks if task.build_destination().read_marker().was_published]
        if names:
            messages.append(f"Left as they were: {', '.join(names)}. `grms rollback --all` restores a run's tables.")
        return messages

    def check_destinations(self) -> None:
        super().check_destinations()
        with run_context():
            fractions = {task.table_name: task.control_fraction for task in _select_personal(self.get_members())}
            if len(set(fractions.values())) > 1:
                values = ", ".join(f"control-fraction={value:g} for {name}" for name, value in fractions.items())
                raise SettingError(f"The personal tables need one control group, but have {values}. Set it in [grms].")
            for assignment in _find_assignments(self.get_members()):
                assignment.check_writable()
            for destination in self._find_tables_with_control_users():
                destination.check_erasable()

    def _find_tables_with_control_users(self) -> dict[TableDestination, float]:
        """Return the personal tables that are not members and may show rows to control users, with the fraction."""
        members = self.get_members()
        fraction = max((member.control_fraction for member in members if isinstance(member, SaveToDB)), default=0)
        if not fraction:
            return {}
        member_names = {member.table_name for member in members}
        siblings = (task for task in _select_personal(self.list_related_tasks()) if task.table_name not in member_names)
        return dict.fromkeys(_find_tables_below(siblings, fraction), fraction)

    def _restore_control_group(self) -> Iterator[str]:
        """Delete the live lists' control users from the other personal tables. A failure must not fail a rollback."""
        tasks = _select_personal(self.list_related_tasks())
        lists_task = next(task for task in tasks if isinstance(task, SaveToDB))
        try:
            fraction = lists_task.build_destination().read_control_fraction() or 0
            for destination in _find_tables_below(tasks, fraction) if fraction else ():
                destination.delete_control_users(fraction)
                yield f"Deleted the users of control-fraction={fraction:g} from {destination.name}."
        except GrmsError as error:
            yield f"The other personal tables may have rows for control users. {error}"

    def check_erasure(self, *, only_privileges: bool) -> None:
        member_names = {member.table_name for member in self.get_members()}
        for destination in self._list_erasure_destinations():
            if destination.name in member_names or destination.read_marker().was_published:
                destination.check_erasable()
        super().check_erasure(only_privileges=only_privileges)

    def _list_erasure_destinations(self) -> list[TableDestination]:
        """Return the tables from which the users of `exclude-users` must be deleted, be they members or not."""
        if not any(member.exclude_users for member in self.get_members()):
            return []
        tasks = _select_personal(self.list_related_tasks())
        return [*(task.build_destination() for task in tasks), *_build_assignments(tasks)]


class SaveToDB(SaveTable):
    """Step 8. The personal lists, as `<table>`. On MySQL the output is a `MySqlTarget`.

    With `control-fraction` it swaps in `<table>_assignment` too.
    """

    source_step = DuplicateDataForResult
    shared_sections = PERSONAL_SECTIONS

    def build_assignment(self, fingerprint: str = "") -> TableDestination:
        return TableDestination(self.db, self.get_assignment_id().name, ASSIGNMENT_SPEC, fingerprint)

    def get_assignment_id(self) -> DestinationId:
        return replace(self.get_destination_id(), name=self.table + ASSIGNMENT_SPEC.suffix)


def _select_personal(tasks: Iterable[SaveTable]) -> list[SaveTable]:
    return [task for task in tasks if USER_KEY in task.source_step.table_spec.columns]


def _find_tables_below(tasks: Iterable[SaveTable], control_fraction: float) -> Iterator[TableDestination]:
    """Yield the tables of `tasks` whose live rows were published with a lower `control_fraction`."""
    for task in tasks:
        destination = task.build_destination()
        live_fraction = destination.read_control_fraction()
        if live_fraction is not None and live_fraction < control_fraction:
            yield destination


def _build_assignments(tasks: Iterable[SaveTable]) -> list[TableDestination]:
    return [task.build_assignment() for task in tasks if isinstance(task, SaveToDB)]


def _find_assignments(tasks: Iterable[SaveTable]) -> dict[TableDestination, SaveToDB]:
    """Return the assignment tables to publish. One that an ended experiment left is published with no rows."""
    return {
        task.build_assignment(task.get_fingerprint()): task
        for task in tasks
        if isinstance(task, SaveToDB) and (task.control_fraction or task.build_assignment().read_marker().was_published)
    }


class SaveSimilarItems(SaveTable):
    """Each item's similar items, for the product page, as `<table>_similar`."""

    source_step = item_lists.SimilarGoodsList


class SaveBestSellers(SaveTable):
    """The best sellers, for visitors with no history, as `<table>_popular`."""

    source_step = item_lists.BestSellerList


class SaveBuyAgain(SaveTable):
    """What each user is likely to buy again, as `<table>_again`. It needs timestamps."""

    source_step = item_lists.BuyAgainList


class SaveCategories(SaveTable):
    """Each category's best sellers, as `<table>_category`. It needs `products`."""

    source_step = item_lists.CategoryList


TABLE_TASKS: tuple[type[SaveTable], ...] = (SaveToDB, SaveSimilarItems, SaveBestSellers, SaveBuyAgain, SaveCategories)


class SaveAll(TaskGroup[Settings], SaveTable):
    """Every table that applies to the log, swapped in together."""

    @cache_per_run
    def get_members(self) -> Sequence[SaveTable]:
        return [self.build_member(task_class) for task_class in TABLE_TASKS]

    def list_related_tasks(self) -> Sequence[SaveTable]:
        return self.get_members()

    def requires(self) -> list[Any]:
        return [member.requires() for member in self.get_members()]

    def output(self) -> list[Any]:
        return [member.output() for member in self.get_members()]
