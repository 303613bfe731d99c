"""The columns of the product table that the setting `product-columns` adds to an output file."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from grms_luigi import ingestion
from grms_luigi.errors import InputError, SettingError
from grms_luigi.mapreduce.task import InputPendingError
from grms_luigi.publishing.table_spec import ColumnRole, ColumnSpec, ResultSet, TableSpec
from grms_luigi.tasks.list_output import ListStep, get_table_spec, read_ingestion_statistics

if TYPE_CHECKING:
    import polars as pl

_MAX_JOINED_ROWS = 20_000  # bounds the memory of long cells, such as descriptions


@dataclass(frozen=True)
class ProductColumnJoin:
    """Describes the recommended item of each row of `step`. No step depends on these columns."""

    step: ListStep
    setting_value: str

    @property
    def _names(self) -> list[str]:
        return list(dict.fromkeys(filter(None, map(str.strip, self.setting_value.split(",")))))

    def get_table_spec(self) -> TableSpec:
        """Return the step's columns, then the products'. A name that is taken gets the prefix `product_`."""
        table_spec = get_table_spec(self.step)
        for name in self._names:
            column_name = name
            while column_name.casefold() in map(str.casefold, table_spec.column_names):
                column_name = f"product_{column_name}"
            table_spec = replace(table_spec, columns=(*table_spec.columns, ColumnSpec(column_name, ColumnRole.PRODUCT)))
        return table_spec

    def extend_fingerprint(self, fingerprint: str) -> str:
        with suppress(InputPendingError):
            fingerprint += f"-{self.step.read_table_digest('product_cells')}"
        return fingerprint

    def check_columns(self) -> None:
        """Raise `SettingError` for a missing column. The table's other errors are for the task that stores it."""
        with suppress(InputError, InputPendingError):
            self._read_cells()

    def _read_cells(self) -> pl.DataFrame:
        if not self.step.settings.products or not self._names:
            raise SettingError(f"product-columns={self.setting_value!r} must name columns of a table. Set products.")
        reference_task = self.step.get_reference_requirement()["reference_tables"]
        return ingestion.read_product_cells(reference_task.settings, reference_task.sample_items(), self._names)

    def extend_result_set(self, result_set: ResultSet) -> ResultSet:
        table_spec = self.get_table_spec()
        cells = self._read_cells()
        cells = cells.with_columns(ingestion.normalize_ids(cells["id"], "item", read_ingestion_statistics(self.step)))
        cells = cells.unique("id", keep="first")
        cells.columns = [table_spec.item_column, *table_spec.get_column_names(ColumnRole.PRODUCT)]

        def read_frames() -> Iterator[pl.DataFrame]:
            for frame in result_set.read_frames():
                for rows in frame.iter_slices(_MAX_JOINED_ROWS):
                    yield rows.join(cells, table_spec.item_column, "left", maintain_order="left")

        return replace(result_set, table_spec=table_spec, read_frames=read_frames)
