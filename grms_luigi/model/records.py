"""The keys and values of the steps' per-record forms."""

import math
from collections import defaultdict
from typing import NamedTuple, Self

import numpy as np

type Basket = dict[str, UserItemAggregate]


class InteractionRecord(NamedTuple):
    user: str | None
    item: str
    count: float = 1  # type: ignore[assignment]
    age_seconds: int = 0
    order: str | None = None
    browse_weight: int = 0  # 0 for a purchase
    variant: str | None = None  # the log's id, once `item` is its parent


class OrderKey(NamedTuple):
    """Step 1's key for an order. A user's key is their id, and their rows reach one reducer for all their orders."""

    id: str


class UserItemAggregate(NamedTuple):
    """The sum of one user's, or one order's, records of one item."""

    count: float  # type: ignore[assignment]
    age_seconds: list[int]
    browse_weight: int = 0
    variant: str | None = None  # the one that was chosen last

    @classmethod
    def from_records(cls, records: list[InteractionRecord]) -> Self:
        """Aggregate `records`. A return counts only against its own variant."""
        records_by_variant = defaultdict(list)
        for record in records:
            records_by_variant[record.variant or ""].append(record)
        variants = [cls._from_variant(name, records_by_variant[name]) for name in sorted(records_by_variant)]
        traded = [variant for variant in variants if not variant.browse_weight] or variants
        kept = [variant for variant in traded if variant.count] or traded
        latest = max(kept, key=lambda variant: (-min(variant.age_seconds, default=math.inf), variant.variant))
        return cls(
            count=sum(variant.count for variant in kept),
            age_seconds=[age for variant in kept for age in variant.age_seconds],
            browse_weight=sum(variant.browse_weight for variant in kept),
            variant=latest.variant or None,
        )

    @classmethod
    def _from_variant(cls, variant: str, records: list[InteractionRecord]) -> Self:
        trades = [record for record in records if not record.browse_weight]
        if not trades:
            browse_weight = sum(record.browse_weight for record in records)
            return cls(0, [record.age_seconds for record in records], browse_weight, variant)
        count = max(0, round(sum(record.count for record in trades), 9))
        return cls(count, [record.age_seconds for record in trades if record.count > 0], 0, variant)


class UserWeight(NamedTuple):
    user: str
    weight: float
    self_score: float = 0


def round_to_float32(value: float) -> float:
    """Round a fraction to float32, so that the order of additions cannot decide a tie."""
    return value if value == int(value) else float(np.float32(value))


def format_number(value: float) -> str:
    """Format `value` with six significant digits or more. An integer has no decimal point."""
    if value == int(value):
        return str(int(value))
    return f"{value:.1f}" if abs(value) >= 1e5 else f"{value:.6g}"


class DerivedNumber(float):
    """A number with the arithmetic that produced it, which the trace prints."""

    __slots__ = ("derivation",)
    derivation: str

    def __new__(cls, value: float, derivation: str = "") -> Self:
        number = super().__new__(cls, value)
        number.derivation = derivation
        return number

    @classmethod
    def from_factors(cls, factors: dict[str, float]) -> Self:
        """Multiply `factors`, which are keyed by name. Factors of 1 after the first are not printed."""
        shown = [(name, value) for index, (name, value) in enumerate(factors.items()) if not index or value != 1]
        derivation = " × ".join(f"{format_number(value)} ({name})" for name, value in shown)
        return cls(math.prod(factors.values()), derivation)
