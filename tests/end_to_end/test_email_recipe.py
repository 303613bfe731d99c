"""The commands of docs/email.md, on the sample shop."""

import re
import shlex
import shutil
from datetime import UTC, datetime, timedelta
from pathlib import Path

import polars as pl

from grms_luigi.tasks import save_task
from support.example import CHECKOUT
from support.in_process import run_cli


def test_recipes_write_new_emails_and_audience(monkeypatch):
    blocks = re.findall(r"```sh\ngrms (.*?)```", (CHECKOUT / "docs/email.md").read_text(), re.S)
    email_command, audience_command = (block.replace("\\\n", "") for block in blocks)
    shutil.copy(CHECKOUT / "data/shop/orders.csv", ".")
    products = pl.read_csv(CHECKOUT / "data/shop/products.csv", infer_schema=False)
    products.with_columns(price=pl.lit("9.50"), url="/p/" + pl.col("sku")).write_csv("products.csv")
    Path("unsubscribed.txt").write_text("1001\n")
    emails = []
    for week in range(2):
        run_time = datetime(2026, 7, 6, 6, tzinfo=UTC) + timedelta(weeks=week)
        monkeypatch.setattr(save_task, "get_run_time", lambda run_time=run_time: run_time)
        run_cli(*shlex.split(email_command.replace("$(date +%F)", f"{run_time:%F}")), "--rerank", "off")
        emails.append(pl.read_csv(f"email-{run_time:%F}.csv", infer_schema=False))
    assert emails[1].columns == ["uid", "gid", "exp", "pos", "name", "price", "url"]
    assert set(emails[1]["uid"].unique_counts()) == {4}
    assert emails[0].join(emails[1], ["uid", "gid"]).is_empty()

    run_cli(*shlex.split(audience_command))
    audience = pl.read_csv("audience.csv", infer_schema=False)
    assert audience.columns == ["uid", "score"]
    assert set() < set(audience["uid"]) < set(emails[1]["uid"]) - {"1001"}
