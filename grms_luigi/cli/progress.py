"""Progress bars, on a terminal."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import luigi

from grms_luigi.mapreduce.configured_task import ConfiguredTask


def format_task_label(task: object) -> str:
    return f"{getattr(task, 'number', None) or ' '} {getattr(task, 'title', 'publishing')}"


@contextmanager
def show_progress_bars() -> Iterator[None]:
    """Show a bar for each task that runs inside the block, unless standard error is redirected."""
    if not sys.stderr.isatty():
        yield
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = (
        TextColumn("{task.description}"),
        BarColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.fields[status]}", markup=False),
    )
    display = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    bars = {}

    def update_bar(task: ConfiguredTask, status: str, fraction: float) -> None:
        if task.task_id not in bars:
            bars[task.task_id] = display.add_task(format_task_label(task), total=1, status=status)
        display.update(bars[task.task_id], completed=fraction, status=status)

    ConfiguredTask.event_handler(luigi.Event.PROGRESS)(update_bar)
    try:
        with display:
            yield
    finally:
        ConfiguredTask.remove_event_handler(luigi.Event.PROGRESS, update_bar)
