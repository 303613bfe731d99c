"""A bounded heap for each group, implemented on whole frames."""

from decimal import Decimal

import polars as pl


def _get_exact_sort_key(amount: str) -> tuple[Decimal, str]:
    """Order by value, and break a tie such as 10 and 10.0 by the text, so that the input order never matters."""
    return Decimal(amount), amount


def _sort_by_descending_amount(rows: pl.DataFrame) -> pl.DataFrame:
    """Sort by float, and compare exactly only the different amounts that round to the same float."""
    rows = rows.sort("number", descending=True)
    is_tied = (pl.col("number") == pl.col("number").shift()) & (pl.col("amount") != pl.col("amount").shift())
    tied_numbers = rows.filter(is_tied)["number"]
    if tied_numbers.is_empty():
        return rows
    tied_rows = rows.filter(pl.col("number").is_in(tied_numbers.implode()))
    tied_amounts = sorted(tied_rows["amount"].unique(), key=_get_exact_sort_key)
    exact_rank = pl.col("amount").replace_strict(tied_amounts, range(len(tied_amounts)), default=0)
    return rows.sort("number", exact_rank, descending=True)


class GroupTopK:
    """The `k` largest amounts of each group, among all the rows added so far."""

    def __init__(self, k: int) -> None:
        self._k = k
        self._group_type = pl.Categorical(pl.Categories.random())
        self._top_rows = pl.DataFrame(schema={"group": self._group_type, "amount": str, "number": float})
        self._pending_rows = self._top_rows
        self._thresholds = pl.Series(dtype=pl.Float64)  # by group code: the k-th amount, or null if it has fewer

    def add(self, rows: pl.DataFrame) -> None:
        rows = rows.select(pl.col("group").cast(self._group_type), "amount", number=pl.col("amount").cast(float))
        thresholds = self._thresholds.gather(rows["group"].to_physical(), null_on_oob=True)
        self._pending_rows = pl.concat([self._pending_rows, rows.remove(pl.col("number") < thresholds)])
        # Sorting after every batch would take time proportional to batches × groups.
        if self._pending_rows.height > self._top_rows.height:
            self._merge_pending_rows()

    def _merge_pending_rows(self) -> None:
        group_code = pl.col("group").to_physical()
        rows = _sort_by_descending_amount(pl.concat([self._top_rows, self._pending_rows]))
        rows = rows.sort(group_code, maintain_order=True)
        self._top_rows = rows.remove(group_code == group_code.shift(self._k))
        self._pending_rows = self._pending_rows.clear()

        kth_rows = self._top_rows.filter(group_code == group_code.shift(self._k - 1))
        codes = kth_rows["group"].to_physical()
        code_count = codes[-1] + 1 if len(codes) else 0
        self._thresholds = pl.Series(dtype=pl.Float64).extend_constant(None, code_count)
        self._thresholds.scatter(codes, kth_rows["number"])

    def get_rows(self) -> pl.DataFrame:
        """Return `group` and `amount`, sorted by group and then by descending amount."""
        if not self._pending_rows.is_empty():
            self._merge_pending_rows()
        return self._top_rows.select(pl.col("group").cast(str), "amount").sort("group", maintain_order=True)
