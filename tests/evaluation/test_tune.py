import json
import os
import random
import re
import stat
from configparser import RawConfigParser
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from luigi.configuration import get_config

from grms_luigi.config.editor import ConfigFile
from grms_luigi.config.settings import Settings, resolve_settings
from grms_luigi.errors import SettingError
from grms_luigi.evaluation import trials, tuning
from grms_luigi.evaluation.evaluators import TopNEvaluator
from grms_luigi.evaluation.metrics import MetricScores
from grms_luigi.evaluation.splitting import TrainTestSplit
from grms_luigi.mapreduce.workdir import Workdir
from support.commands import run_grms, run_luigi
from support.example import CHECKOUT
from support.in_process import dispatch_command
from support.learnable_logs import UNTIMED_COLUMNS, generate_rows, run_evaluate, write_rows


@pytest.fixture
def trial_limit(monkeypatch):
    monkeypatch.setattr(tuning, "MAX_TRIALS", 4)


def build_scores(recall, ndcg=0.5, seed=0):
    """Return the scores of 2,000 users, whose noise differs from seed to seed."""
    noise = np.random.default_rng(seed).normal(0, 0.05, 2000)
    return MetricScores({"recall": recall + noise, "ndcg": ndcg + noise})


def run_search(compute_metrics, initial=None, seed=0, has_timestamps=True):
    seeds = count(1000 * seed)

    def run_trial(settings):
        return build_scores(*compute_metrics(settings), seed=next(seeds))

    search = tuning.CoordinateSearch(run_trial, lambda *_: None, has_timestamps=has_timestamps)
    return search.find_best_settings(initial or Settings())


def test_search_finds_optimum():
    def compute_metrics(settings):
        distance = (
            abs((settings.gamma or 0.8) - 1.2)
            + abs(settings.beta)
            + abs(settings.alpha - 0.6)
            + abs(settings.neighbours - 200) / 1000
        )
        return 2 * [9 - distance + (settings.half_life == 30) if settings.similarity == "walk" else 0.1]

    initial = Settings(top_n=7)
    assert run_search(compute_metrics, initial) == replace(
        initial, similarity="walk", beta=0, gamma=1.2, neighbours=200, half_life=30
    )


@pytest.mark.parametrize(
    ("has_timestamps", "gain", "beta"), [(True, 0.01, 0.4), (False, 0.01, 0.3), (False, 0.05, 0.4)]
)
def test_search_ignores_small_gain_on_random_split(has_timestamps, gain, beta):
    def compute_metrics(settings):
        return 2 * [0.9 + gain * (settings.beta == 0.4) if settings.similarity == "walk" else 0.1]

    assert run_search(compute_metrics, has_timestamps=has_timestamps).beta == beta


def test_search_rarely_follows_noise():
    assert sum(run_search(lambda _: (0.5,), seed=seed) != Settings() for seed in range(60)) <= 3


def test_search_rejects_loss_in_one_metric():
    assert run_search(lambda settings: (0.5, 0.5) if settings == Settings() else (0.9, 0.48)) == Settings()


def test_search_tries_default_against_saved_settings():
    initial = Settings(similarity="llr", neighbours=20, half_life=90)
    assert run_search(lambda settings: 2 * [0.6 if settings == Settings() else 0.5], initial) == Settings()


def test_trials_share_and_prune_steps(monkeypatch):
    output_names = []
    build_task = trials.build_task

    def record_and_build(task):
        build_task(task)
        output_names.append([output.name for output in Workdir(task.workdir).list_outputs()])

    monkeypatch.setattr(trials, "build_task", record_and_build)
    initial = Settings(purchases=write_rows("log.csv", generate_rows()), similarity="cosine")
    with trials.open_trial_runner(TrainTestSplit.from_log(initial, "."), initial) as runner:
        for neighbours in range(1, 9):
            runner.run_trial(TopNEvaluator(runner.truth, 20), replace(initial, neighbours=neighbours))
    assert len({name for names in output_names for name in names if name.startswith("UserBuyGoodsList")}) == 1
    assert len(output_names[-1]) == len(output_names[-4])


def test_tune_samples_long_log_and_checks_all_rows(monkeypatch, trial_limit, capsys):
    monkeypatch.setattr(tuning, "MAX_SEARCH_ROWS", 300)
    recall = run_evaluate(capsys, write_rows("log.csv", generate_rows()), "--top-n", 5)["recall"]
    dispatch_command("tune", "log.csv", "--top-n", 5, "--save", "tuned.cfg")
    output = capsys.readouterr().err
    first_trial, full_log_trial = re.findall(r"(?:^  |Starting settings: )Recall@5 (\S+)", output, re.M)[::4]
    assert first_trial != full_log_trial == f"{recall:.4f}"


def test_tune_improves_lists_and_keeps_product_page(capsys):
    """Raw counts offer everyone the staples, where the rest of a user's own niche is more likely."""
    generator = random.Random(0)
    rows = [(f"u{user}", f"staple-{item}", 1) for user in range(400) for item in generator.sample(range(12), 3)]
    rows += [(f"u{user}", f"niche-{user % 50}-{item}", 1) for user in range(400) for item in range(5)]
    before = run_evaluate(capsys, write_rows("100% log #a.csv", rows, UNTIMED_COLUMNS), "--top-n", 3)
    dispatch_command("tune", "100% log #a.csv", "--top-n", 3, "--save", "tuned.cfg")

    env = {"LUIGI_CONFIG_PATH": "tuned.cfg"}
    after = json.loads(run_grms("evaluate", "--json", env=env).stdout)
    assert after["top_n"] == 3
    assert after["recall"] > before["recall"]
    assert after["product_page"] == before["product_page"]
    run_luigi("SaveToFile", "--path", "lists.tsv", env=env)
    assert "Already up to date" in run_grms("run", "--output", "lists.tsv", env=env).stderr


@pytest.mark.parametrize("section", ["grms", "SaveToDB"])
def test_tune_replaces_settings_in_any_section(trial_limit, capsys, section):
    """An earlier release saved under [grms]."""
    Path("old.cfg").write_text(f"[{section}]\nsimilarity = euclidean\nneighbours = 1\ngamma = 2\nhalf-life = off\n")
    dispatch_command("tune", write_rows("log.csv", generate_rows(user_count=300)), "--save", "old.cfg")
    output = capsys.readouterr()
    assert output.err.splitlines()[1].endswith("similarity euclidean, gamma 2, neighbours 1")
    get_config().read("old.cfg")
    assert f"similarity = {resolve_settings({}).similarity}\n" in output.out
    assert (resolve_settings({}).neighbours != 1, resolve_settings({}).gamma) == (True, None)
    assert ("product page still follows" in output.err) == (section == "grms")


def test_tune_preserves_existing_config(trial_limit, capsys):
    original_lines = [
        "# ours",
        "[grms]",
        "purchases = live.csv",
        "db = mysql://shop:secret@127.0.0.1/shop",
        "top_n = 4",
        "[x]",
    ]
    real = Path("real.cfg")
    real.write_text("\n".join([*original_lines[:-1], "half_life: 3", original_lines[-1]]))
    real.chmod(0o600)
    os.symlink(real, "shop.cfg")
    dispatch_command("tune", write_rows("extract.csv", generate_rows()), "--save", "shop.cfg")
    assert [line for line in real.read_text().splitlines() if line in original_lines] == original_lines
    assert stat.S_IMODE(real.stat().st_mode) == 0o600
    # The search began at 3 days, which lost. So the users' lists must say that they have none.
    assert "half_life: 3\n" in real.read_text()
    assert ConfigFile.read("shop.cfg").get_values("PersonalLists")["half_life"] == ""
    output = "".join(capsys.readouterr())
    assert "Recall@4" in output
    assert "secret" not in output


def test_tune_copies_active_config_without_password(trial_limit, monkeypatch, capsys):
    Path("old.cfg").write_text("[grms]\ndb = mysql://shop:secret@127.0.0.1/shop\ntable = ${SHOP}\nfill = popular\n")
    monkeypatch.setenv("SHOP", "north")
    monkeypatch.setenv("LUIGI_CONFIG_PATH", "old.cfg")
    get_config().read("old.cfg")
    dispatch_command("tune", write_rows("log.csv", generate_rows()), "--save", "new.cfg")
    saved = ConfigFile.read("new.cfg").get_values("grms")
    assert (saved["table"], saved["fill"], "db" in saved) == ("${SHOP}", "popular", False)
    assert "Not copied from old.cfg: db" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["logs", "--save", "logs/log.csv"], "not a Luigi config"),
        (["logs", "--save", "logs/new.cfg"], "part of, the input"),
        (["logs", "--save", "new.toml"], r"\.cfg"),
        (["logs", "--save", "new.cfg", "--table", "${HOME}"], "table cannot be saved"),
    ],
)
def test_tune_rejects_unsavable_config_before_search(arguments, message, capsys):
    os.mkdir("logs")
    content = Path(write_rows("logs/log.csv", generate_rows())).read_bytes()
    with pytest.raises(SettingError, match=message):
        dispatch_command("tune", *arguments)
    assert "Recall" not in capsys.readouterr().err
    assert [(path.name, path.read_bytes()) for path in Path().rglob("*.*")] == [("log.csv", content)]


ENTRIES = ["top_n = 1", "alpha: 2", "query = a\n\n      [grms]\n      alpha = 3", "# alpha = 4", "", "beta ="]
SECTIONS = st.tuples(st.sampled_from(["", "  "]), st.lists(st.sampled_from(ENTRIES), unique=True))


@given(
    st.dictionaries(st.sampled_from(["grms", "core", "DEFAULT"]), SECTIONS),
    st.dictionaries(st.sampled_from(["alpha", "query", "gamma"]), st.sampled_from(["5", "b\n[c]\nd = e"]), min_size=1),
    st.sampled_from(["\n", "\r\n"]),
)
def test_config_editor_changes_only_given_keys(sections, values, newline):
    lines = [
        line
        for name, (indent, entries) in sections.items()
        for line in (f"[{name}]", *(indent + entry for entry in entries))
    ]
    text = "\n".join(lines).replace("\n", newline)
    expected = RawConfigParser()
    expected.read_string(text)
    expected.read_dict({"grms": values})
    changed = ConfigFile("any.cfg", text).replace_values("grms", values).text
    actual = RawConfigParser()
    actual.read_string(changed)
    assert actual == expected
    assert changed.count("#") == text.count("#")


def test_shop_config_fills_lists_and_keeps_measure(capsys):
    plain = run_evaluate(capsys, write_rows("log.csv", generate_rows(), UNTIMED_COLUMNS), "--min-support", 4)
    get_config().read(CHECKOUT / "data" / "shop.cfg")
    configured = run_evaluate(capsys, "log.csv", "--min-support", 4)
    assert configured["recall"] > plain["recall"]
    assert configured["product_page"] == plain["product_page"]
