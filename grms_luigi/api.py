"""`grms_luigi.recommend`: the steps, from a frame to a frame."""

import re
import sys
import threading
from functools import cached_property
from typing import Any

import polars as pl

from grms_luigi import ingestion
from grms_luigi.config.fields import SettingEffect
from grms_luigi.config.settings import Settings, resolve_settings
from grms_luigi.errors import InputError, SettingError
from grms_luigi.evaluation.scratch import create_private_directory, create_scratch_workdir
from grms_luigi.ingestion.cells import format_sample_rows
from grms_luigi.ingestion.parsing.ids import parse_ids
from grms_luigi.ingestion.schema.table_schema import SAMPLE_ROW_COUNT
from grms_luigi.mapreduce.build import build_task
from grms_luigi.mapreduce.run_context import run_context
from grms_luigi.tasks.list_output import read_result_set
from grms_luigi.tasks.step import create_step
from grms_luigi.tasks.steps.duplicate_data_for_result import DuplicateDataForResult

_INAPPLICABLE_SETTINGS = ("purchases", "query", *Settings.get_names(SettingEffect.PUBLISHING))
_ROLE_BY_ID_COLUMN = {"uid": "user", "gid": "item", "because": "item"}
_call_lock = threading.Lock()  # Luigi's event handlers and logger are global


def recommend[Frame](frame: Frame, **settings: Any) -> Frame:
    """Return each user's list, as uid, gid, exp and pos, from a pandas or polars frame of purchases.

    The columns are inferred as a file's are, and the ids are returned in the frame's own types. Settings are as in
    luigi.cfg, with underscores: `recommend(orders, similarity="cosine", top_n=5)`.
    """
    adapter = _create_adapter(frame)
    resolved = _parse_settings(settings)
    rows = _convert_used_columns(adapter, resolved)
    with _call_lock, create_private_directory() as directory, create_scratch_workdir(resolved, directory) as workdir:
        source = ingestion.FrameSource.from_frame(rows, directory, resolved, resolved.required_columns)
        step = create_step(DuplicateDataForResult, resolved, purchases=source.path, workdir=workdir)
        build_task(step)
        with run_context():
            lists = pl.concat(read_result_set(step).read_frames())
        column_indices = source.schema.columns

    restorers = {role: _IdRestorer(adapter, rows, column_indices[role], role) for role in ("user", "item")}
    columns = lists.to_dict()
    for name in columns.keys() & _ROLE_BY_ID_COLUMN.keys():
        columns[name] = restorers[_ROLE_BY_ID_COLUMN[name]].restore_ids(columns[name])
    return adapter.build_frame(columns)


class _PolarsAdapter:
    def __init__(self, frame: pl.DataFrame) -> None:
        self.frame = frame

    def convert_column(self, column_index: int) -> pl.Series:
        return self.frame.to_series(column_index)

    def gather_cells(self, column_index: int, row_indices: pl.Series) -> pl.Series:
        return self.frame.to_series(column_index).rechunk().gather(row_indices)

    def cast_ids(self, column_index: int, ids: pl.Series) -> pl.Series | None:
        """Return `ids` in the column's type, or None if a cast cannot convert them."""
        return ids.cast(self.frame.dtypes[column_index])

    def build_frame(self, columns: dict[str, pl.Series]) -> Any:
        return pl.DataFrame(columns)


class _PandasAdapter:
    """Converts through NumPy, because `polars.from_pandas` needs pyarrow."""

    def __init__(self, frame: Any) -> None:
        self.frame = frame.reset_index(drop=True)

    def convert_column(self, column_index: int) -> pl.Series:
        cells = self.frame.iloc[:, column_index]
        if cells.dtype.kind == "M":
            return pl.Series(cells.to_numpy("datetime64[ms]"))
        if cells.dtype.kind in "iuf" and (values := cells.to_numpy()).dtype.kind == cells.dtype.kind:
            return pl.Series(values, nan_to_null=True)
        return pl.Series(cells.astype("string").to_numpy(object, na_value=None).tolist(), dtype=pl.String)

    def gather_cells(self, column_index: int, row_indices: pl.Series) -> Any:
        cells = self.frame.iloc[:, column_index]
        if row_indices.has_nulls() and cells.dtype.kind in "iu":
            cells = cells.convert_dtypes()  # otherwise they become floats, and long ids lose digits
        return cells.reindex(row_indices.fill_null(-1).to_numpy()).reset_index(drop=True)

    def cast_ids(self, column_index: int, ids: pl.Series) -> Any:
        dtype = self.frame.dtypes.iloc[column_index]
        if dtype.kind not in "iu" or ids.has_nulls():
            return None
        integers = ids.cast(pl.Int64 if dtype.kind == "i" else pl.UInt64)
        return sys.modules["pandas"].Series(integers.to_numpy(), dtype=dtype)

    def build_frame(self, columns: dict[str, pl.Series]) -> Any:
        arrays = {name: cells.to_numpy() if isinstance(cells, pl.Series) else cells for name, cells in columns.items()}
        return sys.modules["pandas"].DataFrame(arrays)


type _Adapter = _PolarsAdapter | _PandasAdapter


class _IdRestorer:
    """Maps the steps' normalized text ids back to the values of one of the frame's columns."""

    def __init__(self, adapter: _Adapter, rows: pl.DataFrame, column_index: int, role: str) -> None:
        self.adapter = adapter
        self.column_index = column_index
        self.role = role
        self.cells = rows.to_series(column_index)
        self.is_castable = self.cells.dtype.is_integer() or ingestion.are_ids_normalized(self.cells, role)

    def restore_ids(self, ids: pl.Series) -> Any:
        if self.is_castable and (cast_ids := self.adapter.cast_ids(self.column_index, ids)) is not None:
            return cast_ids
        matches = ids.to_frame("id").join(self._first_rows, "id", "left", maintain_order="left")
        return self.adapter.gather_cells(self.column_index, matches["row_index"])

    @cached_property
    def _first_rows(self) -> pl.DataFrame:
        """The first row of each id, under both forms that the steps may give it."""
        row_indices = self.cells.arg_unique()
        ids = parse_ids(self.cells.gather(row_indices), self.role).values
        forms = [ids, ingestion.strip_float_suffix(ids)]
        rows = pl.concat(pl.DataFrame({"id": form, "row_index": row_indices.cast(pl.Int64)}) for form in forms)
        return rows.unique("id", keep="first")


def _create_adapter(frame: object) -> _Adapter:
    if isinstance(frame, pl.DataFrame):
        return _PolarsAdapter(frame)
    if "pandas" in sys.modules and isinstance(frame, sys.modules["pandas"].DataFrame):
        return _PandasAdapter(frame)
    raise InputError(f"recommend takes a pandas or polars DataFrame, not a {type(frame).__name__}.")


def _parse_settings(values: dict[str, object]) -> Settings:
    for name in _INAPPLICABLE_SETTINGS:
        if name in values:
            raise SettingError(f"The setting {name} does not apply to recommend, which takes a frame and returns one.")
    overrides = {name: Settings.parse_value(name, value) for name, value in values.items()}
    return resolve_settings(overrides | dict.fromkeys(_INAPPLICABLE_SETTINGS))


def _convert_used_columns(adapter: _Adapter, settings: Settings) -> pl.DataFrame:
    """Convert the columns that ingestion may use to polars. The others are null, to keep the column indices."""
    header = _get_header(adapter, settings)
    sample_adapter = _create_adapter(adapter.frame.head(SAMPLE_ROW_COUNT))
    sample = pl.DataFrame({name: sample_adapter.convert_column(index) for index, name in enumerate(header)})
    used_indices = ingestion.find_used_columns(header, format_sample_rows(sample), settings, include_email=True)
    columns = dict.fromkeys(header, pl.repeat(None, len(adapter.frame), dtype=pl.Boolean, eager=True))
    return pl.DataFrame(columns | {header[index]: adapter.convert_column(index) for index in used_indices})


def _get_header(adapter: _Adapter, settings: Settings) -> list[str]:
    """Return the column names. Numbered columns are user, item and count, as in a file with no header."""
    header = list(map(str, adapter.frame.columns))
    if len(set(header)) < len(header):
        raise InputError(f"The frame has more than one column named {max(header, key=header.count)!r}.")
    is_numbered = all(re.fullmatch(r"(column_)?\d", name) for name in header)
    has_column_settings = settings.user_column or settings.item_column or settings.count_column
    if is_numbered and len(header) <= 3 and not has_column_settings:
        return ["user", "item", "count"][: len(header)]
    return header
