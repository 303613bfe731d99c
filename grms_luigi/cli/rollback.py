"""`grms rollback`"""

import argparse
import sys
from collections.abc import Mapping

from grms_luigi.publishing.table_spec import ASSIGNMENT_SPEC
from grms_luigi.tasks.save import TABLE_TASKS, SaveAll, SaveTable, SaveToDB


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--all", action="store_true", help="restore every table that the latest publication changed")
    parser.epilog = "Without --all it restores one table: name another, such as results_similar, with --table."


def run_command(arguments: argparse.Namespace, overrides: Mapping[str, object]) -> None:
    task = SaveAll(**overrides) if arguments.all else _find_table_task(overrides)
    print(*task.roll_back(), sep="\n", file=sys.stderr)


def _find_table_task(overrides: Mapping[str, object]) -> SaveTable:
    """Return the task that publishes the table of `--table`, which may end in a table's suffix."""
    task = SaveToDB(**overrides)
    task_classes = {task_class.source_step.table_spec.suffix: task_class for task_class in TABLE_TASKS}
    for suffix, task_class in (task_classes | {ASSIGNMENT_SPEC.suffix: SaveToDB}).items():
        base_name = task.table.removesuffix(suffix)
        if base_name and base_name != task.table:
            return task_class(db=task.db, table=base_name, workdir=task.workdir)
    return task
