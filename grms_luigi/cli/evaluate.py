"""`grms evaluate`"""

import argparse
import json
from collections.abc import Iterator

from grms_luigi.cli.arguments import add_purchases_argument
from grms_luigi.cli.progress import show_progress_bars
from grms_luigi.evaluation.comparison import Evaluation, evaluate_split
from grms_luigi.evaluation.evaluators import EVALUATORS
from grms_luigi.evaluation.scratch import create_private_directory
from grms_luigi.evaluation.splitting import TrainTestSplit
from grms_luigi.evaluation.trials import resolve_table_settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_purchases_argument(parser)
    parser.add_argument("--test", metavar="FILE", help="the purchases to predict (default: a fifth of the log)")
    parser.add_argument("--json", action="store_true", help="print the figures as one JSON object")


def run_command(arguments: argparse.Namespace, overrides: dict[str, object]) -> None:
    table_settings = resolve_table_settings(overrides)
    with create_private_directory() as directory, show_progress_bars():
        if arguments.test:
            split = TrainTestSplit.from_test_file(arguments.test, table_settings["lists"], directory)
        else:
            split = TrainTestSplit.from_log(table_settings["lists"], directory)
        evaluation = evaluate_split(split, table_settings)
    if arguments.json:
        print(json.dumps(evaluation.to_json(), indent=2))
    else:
        print(*format_evaluation(evaluation), sep="\n")


def format_evaluation(evaluation: Evaluation) -> Iterator[str]:
    yield f"Held out {evaluation.test_description}."
    for name, table in evaluation.tables.items():
        yield ""
        if isinstance(table, str):
            yield f"{EVALUATORS[name].title}. {table}"
            continue
        yield f"{EVALUATORS[name].title}: {table.describe_queries()}"
        width = len(str(table.baseline)) + 2
        yield f"{'':<16}{'GRMS':>8}{table.baseline!s:>{width}}  difference (95% interval)"
        for row in table.list_metrics():
            yield f"{row.title:<16}{row.value:>8.4f}{row.baseline_value:>{width}.4f}  {row.gain or ''}".rstrip()
        yield table.describe_verdict()
