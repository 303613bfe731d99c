"""The structure of the task graph."""

import dataclasses

import luigi
import pytest

import grms_luigi
from grms_luigi import model
from grms_luigi.compat.contrib import hadoop, mysqldb
from grms_luigi.mapreduce.build import build_task
from grms_luigi.tasks.graph import NUMBERED_STEPS, STEPS
from support.example import EXAMPLE_PATH

REQUIRED_STEP_NUMBERS = {1: [], 2: [1], 3: [2], 4: [1], 5: [3, 4], 6: [5], 7: [1, 6]}
MAX_CLASS_DEPTH = 4


@pytest.mark.parametrize("number", REQUIRED_STEP_NUMBERS)
def test_step_has_specified_types_and_edges(number):
    step = getattr(grms_luigi, NUMBERED_STEPS[number].__name__)(purchases=EXAMPLE_PATH)
    assert isinstance(step, hadoop.JobTask)
    assert isinstance(step.output(), luigi.contrib.hdfs.HdfsTarget)
    assert sorted(required.number for required in step.deps() if required.number) == REQUIRED_STEP_NUMBERS[number]


def test_save_to_db_requires_step_7_and_outputs_mysql_target():
    task = grms_luigi.SaveToDB(purchases=EXAMPLE_PATH, db="mysql://shop@127.0.0.1/shop")
    assert task.requires().number == 7
    assert isinstance(task.output(), mysqldb.MySqlTarget)


@pytest.mark.parametrize("name", STEPS)
def test_step_class_stays_within_max_depth(name):
    grms_classes = [base for base in STEPS[name].__mro__ if base.__module__.startswith("grms_luigi.")]
    assert len(grms_classes) <= MAX_CLASS_DEPTH


def test_steps_have_named_requirements_and_frozen_plans():
    steps = [step_class(purchases=EXAMPLE_PATH, workdir=f"work-{name}") for name, step_class in STEPS.items()]
    assert steps
    for step in steps:
        build_task(step)
        assert isinstance(step.requires(), dict)
        with pytest.raises(dataclasses.FrozenInstanceError, match="reducer_count"):
            step.plan.reducer_count = 0


def test_steps_5_and_7_share_one_scoring_context(monkeypatch):
    contexts = []
    build_scoring_context = model.build_scoring_context

    def record_context(*arguments, **options):
        contexts.append(build_scoring_context(*arguments, **options))
        return contexts[-1]

    monkeypatch.setattr(model, "build_scoring_context", record_context)
    build_task(grms_luigi.DuplicateDataForResult(purchases=EXAMPLE_PATH))
    assert len(contexts) == 1
