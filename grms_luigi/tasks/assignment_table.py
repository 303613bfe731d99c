"""The rows of `<table>_assignment`. They come from the keys of step 7's lists, so the two tables always agree."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from grms_luigi import model
from grms_luigi.publishing.table_spec import ASSIGNMENT_SPEC, USER_KEY, VARIANT, ResultSet
from grms_luigi.tasks.list_output import ListStep

if TYPE_CHECKING:
    import polars as pl

VARIANT_NAMES = {True: "control", False: "treatment"}


def build_assignment_result(step: ListStep, lists: ResultSet) -> ResultSet:
    """Return a row for every user of `step`, whose result is `lists`. With no control group there are no rows."""
    import polars as pl

    control_fraction = step.settings.control_fraction
    blocks = model.RankedLists.read(step.output()) if control_fraction else ()
    user_ids = pl.concat([pl.Series(USER_KEY.name, dtype=pl.String), *(block.keys["id"] for block in blocks)]).sort()

    def read_frames() -> Iterator[pl.DataFrame]:
        variants = model.is_in_control(user_ids, control_fraction).replace_strict(VARIANT_NAMES, return_dtype=pl.String)
        yield pl.DataFrame({USER_KEY.name: user_ids, VARIANT.name: variants})

    return replace(
        lists,
        table_spec=ASSIGNMENT_SPEC,
        row_count=len(user_ids),
        list_count=len(user_ids),
        item_count=len(VARIANT_NAMES),
        max_id_lengths={USER_KEY.name: lists.max_id_lengths[USER_KEY.name]},
        read_frames=read_frames,
        read_list_keys=user_ids.clone,
    )
