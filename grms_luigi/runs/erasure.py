"""Erase the users of `exclude-users` from the tables and files that a workdir's other runs have published."""

from collections.abc import Collection

from grms_luigi.databases.publish_session import DeleteDeniedError
from grms_luigi.errors import GrmsError, JobError
from grms_luigi.mapreduce.workdir import Workdir
from grms_luigi.publishing.file_destination import FileDestination
from grms_luigi.publishing.table_destination import UNKNOWN_SPEC, TableDestination
from grms_luigi.runs.destination_id import DestinationId
from grms_luigi.runs.destinations import list_known_destinations
from grms_luigi.runs.history import History
from grms_luigi.runs.summary import read_run_summaries


class Erasure:
    """Covers every known destination but `own_destinations`, which the run itself replaces, and the history.

    Each destination records the `fingerprints` of the results whose excluded users it no longer holds.
    """

    def __init__(self, workdir: Workdir, own_destinations: Collection[DestinationId]) -> None:
        self.workdir = workdir
        self.history = History(workdir)
        known = list_known_destinations(workdir, read_run_summaries(workdir))
        self.destination_ids = [destination_id for destination_id in known if destination_id not in own_destinations]

    def _build_destination(self, destination_id: DestinationId) -> TableDestination | FileDestination:
        if destination_id.database_url:
            return TableDestination(destination_id.database_url, destination_id.name)
        return FileDestination(destination_id.name, UNKNOWN_SPEC, "", self.workdir.path)

    def is_complete(self, fingerprints: list[str]) -> bool:
        destinations = map(self._build_destination, self.destination_ids)
        return not any(store.needs_erasure(fingerprints) for store in (self.history, *destinations))

    def check_destinations(self, *, only_privileges: bool) -> None:
        """Raise unless rows could be deleted. With `only_privileges`, an unreachable destination passes."""
        for destination_id in self.destination_ids:
            try:
                destination = self._build_destination(destination_id)
                if destination.needs_erasure([""]):
                    destination.check_erasable()
            except GrmsError as error:
                if isinstance(error, DeleteDeniedError) or not only_privileges:
                    raise JobError(_describe_failures({destination_id: error})) from error

    def erase_users(self, user_ids: list[str], fingerprints: list[str]) -> None:
        """Erase from every destination that allows it, and then raise `JobError` that names the others."""
        errors = {}
        for destination_id in self.destination_ids:
            try:
                destination = self._build_destination(destination_id)
                if destination.needs_erasure(fingerprints):
                    destination.erase_users(user_ids, fingerprints)
            except GrmsError as error:
                errors[destination_id] = error
        if self.history.needs_erasure(fingerprints):
            self.history.erase_users(user_ids, fingerprints)
        if errors:
            raise JobError(f"{_describe_failures(errors)}\nThe result was published. Run again to erase the rest.")


def _describe_failures(errors: dict[DestinationId, GrmsError]) -> str:
    lines = [
        f"  {destination}: {error} {destination.format_unregister_hint()}" for destination, error in errors.items()
    ]
    return "\n".join(["The users of exclude-users cannot be erased from:", *lines])
