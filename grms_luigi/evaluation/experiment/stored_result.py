"""Keeps the latest result of `grms experiment` for each table, for the report. It holds no user's id."""

import logging

from grms_luigi.config.settings import Settings
from grms_luigi.errors import StorageError
from grms_luigi.evaluation.experiment.presentation import ExperimentText
from grms_luigi.mapreduce.inputs import compute_digest
from grms_luigi.mapreduce.workdir import Workdir
from grms_luigi.runs.recording import has_recorded_runs
from grms_luigi.runs.summary import RunSummary

logger = logging.getLogger("grms")


def _get_result_path(workdir: Workdir, table: str) -> str:
    return f"{workdir.runs_directory}/.{compute_digest(table)}.experiment"


def store_result(settings: Settings, text: ExperimentText) -> None:
    """Store nothing where no run is recorded. An analyst's account may be unable to write to the workdir."""
    workdir = Workdir(settings.workdir)
    record = text.to_json() | {"control_fraction": settings.control_fraction}
    try:
        if has_recorded_runs(workdir):
            workdir.write_run_file(_get_result_path(workdir, settings.table), record)
    except (StorageError, OSError) as error:
        logger.warning("The result is not stored for the report: %s", error)


def describe_run_experiment(summary: RunSummary) -> ExperimentText | None:
    """Return the stored result for the run's table, unless the run has another control group. None without either."""
    control_fraction = summary.settings.control_fraction
    record = summary.workdir.storage.read_json(_get_result_path(summary.workdir, summary.settings.table))
    if record and control_fraction in (0, record["control_fraction"]):
        return ExperimentText.from_json(record)
    if not control_fraction:
        return None
    verdict = f"A control group gets no personal lists (control-fraction={control_fraction:g})."
    return ExperimentText(verdict, (), [], ["To show the result here, run grms experiment --start-date DATE."])
