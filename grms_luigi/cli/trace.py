"""`grms trace`: show the map, shuffle and reduce phases of a step or of a classic job."""

import argparse
import sys
from collections.abc import Mapping
from contextlib import chdir
from pathlib import Path

from grms_luigi.cli.classic import TASK_CLASS_BY_JOB, add_job_flags, get_job_flags
from grms_luigi.errors import SettingError, StorageError
from grms_luigi.ingestion.discovery import is_part_of_input
from grms_luigi.inspection.selection import select_runs
from grms_luigi.inspection.trace.rendering import render_page, render_text
from grms_luigi.inspection.trace.step_jobs import choose_page_key, resolve_variant, trace_steps
from grms_luigi.inspection.trace.tracer import Trace
from grms_luigi.mapreduce.run_context import run_context
from grms_luigi.runs.summary import find_latest_summary
from grms_luigi.storage import get_storage, to_absolute_path
from grms_luigi.tasks.graph import NUMBERED_STEPS
from grms_luigi.tasks.preflight import check_output_is_not_input
from grms_luigi.tasks.steps.duplicate_data_for_result import DuplicateDataForResult


def add_arguments(parser: argparse.ArgumentParser) -> None:
    job_help = f"a step of the latest run, from 1 to 7, or a classic job: {', '.join(TASK_CLASS_BY_JOB)}"
    job_choices = [*map(str, NUMBERED_STEPS), *TASK_CLASS_BY_JOB]
    parser.add_argument("job", nargs="?", choices=job_choices, metavar="N|JOB", help=job_help)
    parser.add_argument("paths", nargs="*", metavar="PATH", help="a classic job's input")
    parser.add_argument("--key", metavar="ID", help="only the records with this user, item or other id in their key")
    parser.add_argument("--output", metavar="FILE", help="write an .html page instead: of all seven steps, if no N")
    add_job_flags(parser)


def run_command(arguments: argparse.Namespace, overrides: Mapping[str, object]) -> None:
    page_path = to_absolute_path(arguments.output) if arguments.output else None
    key_id = None if arguments.key is None else arguments.key.strip()
    if not arguments.job and not page_path:
        raise SettingError("Name a step, as in `grms trace 2`, or write all seven with --output trace.html.")
    # The extension keeps a mistyped path from overwriting a log or a database.
    if page_path and not page_path.lower().endswith((".html", ".htm")):
        raise SettingError(f"output={arguments.output} must end in .html, since the trace is a web page.")

    if arguments.job in TASK_CLASS_BY_JOB:
        traces = _trace_classic_job(arguments, overrides, page_path)
        title = f"A trace of {arguments.job}"
        printed_traces = traces
    else:
        traces = _trace_latest_run(arguments, overrides, page_path)
        if key_id is not None:
            key_id = resolve_variant(traces, key_id)
        title = "From purchases to recommendations"
        printed_traces = traces[-1:]

    if page_path and key_id is None and arguments.job not in TASK_CLASS_BY_JOB:
        key_id = choose_page_key(traces)
        if key_id is not None:
            print(f"The run is too large for one page, so it shows {key_id}. Use --key for another.", file=sys.stderr)
    searched_traces = traces if page_path else printed_traces
    if key_id is not None and not any(trace.filter_by_id(key_id).inputs for trace in searched_traces):
        if page_path:
            raise SettingError(f"No record has key={key_id}. Name a user or an item of the log.")
        print(f"No record there has {key_id} in its key.", file=sys.stderr)
    elif page_path:
        _write_page(page_path, render_page(title, traces, key_id))
    else:
        text = "\n\n".join("\n".join(render_text(trace, key_id)) for trace in printed_traces)
        sys.stdout.buffer.write(f"{text}\n".encode())


def _trace_latest_run(
    arguments: argparse.Namespace, overrides: Mapping[str, object], page_path: str | None
) -> list[Trace]:
    get_job_flags(arguments)  # rejects the flags of the classic jobs
    if arguments.paths or "encoding" in overrides:
        raise SettingError(
            "A step is traced on the latest run's log, as it was read. For another, do `grms run` on it."
        )
    summary = find_latest_summary(select_runs(overrides), DuplicateDataForResult)
    step_number = int(arguments.job) if arguments.job else None
    run_directory = summary.working_directory
    with chdir(run_directory if run_directory and Path(run_directory).is_dir() else "."):
        if page_path:
            check_output_is_not_input(page_path, summary.settings)
        return trace_steps(summary, step_number, is_keyed=bool(arguments.key or page_path))


def _trace_classic_job(
    arguments: argparse.Namespace, overrides: Mapping[str, object], page_path: str | None
) -> list[Trace]:
    from grms_luigi.inspection.trace.classic_jobs import trace_classic_job  # mrjob is slow to import

    if not arguments.paths:
        raise SettingError(f"Name the input too: grms trace {arguments.job} PATH")
    if overrides.keys() & {"db", "table"}:
        raise SettingError(f"--db and --table select a run of the steps, and do not apply to {arguments.job}.")
    input_paths = filter(None, [*arguments.paths, arguments.products])
    if page_path and any(is_part_of_input(path, page_path) for path in input_paths):
        raise SettingError(f"output={page_path} is, or would become, part of the input. Write the page elsewhere.")
    task_class = TASK_CLASS_BY_JOB[arguments.job]
    with run_context():
        return trace_classic_job(task_class(paths=arguments.paths, **get_job_flags(arguments), **overrides))


def _write_page(path: str, html: str) -> None:
    try:
        with get_storage(path).open_atomic_writer(path) as file:
            file.write(html.encode())
    except OSError as error:
        raise StorageError(f"Cannot write output={path}: {error}") from None
    print(f"Wrote {path}.", file=sys.stderr)
