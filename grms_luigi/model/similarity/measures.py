"""The similarity measures and their default hyperparameters.

Of n baskets, a hold the source item, b hold the target item, and c hold both. Under a measure that weights baskets, a
basket of size s adds s^-gamma to c instead of 1.

`auto` is the score in `terms/formula.py` on a log with timestamps, and `count` on a log without.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Self


class BasketType(StrEnum):
    """The column that interactions are grouped by. Blocks store it as a plain string."""

    USER = "user"
    ORDER = "order"


def _compute_entropy(*counts: float) -> float:
    total = sum(counts)
    return total * math.log(total) - sum(count * math.log(count) for count in counts if count)


def _compute_llr(c: float, a: float, b: float, n: float) -> float:
    """Return Dunning's log-likelihood ratio, or 0 unless the pair occurs more often than under independence."""
    if c * n <= a * b:
        return 0.0
    margin_entropy = _compute_entropy(a, n - a) + _compute_entropy(b, n - b)
    cell_entropy = _compute_entropy(c, a - c, b - c, n - a - b + c)
    return max(0.0, 2 * (margin_entropy - cell_entropy))


COUNT_FORMULAS: dict[str, Callable[[float, float, float, float], float]] = {
    "count": lambda c, a, b, n: c,
    "cosine": lambda c, a, b, n: c / math.sqrt(a * b),
    "jaccard": lambda c, a, b, n: c / (a + b - c),
    "confidence": lambda c, a, b, n: c / a,
    "lift": lambda c, a, b, n: n * c / (a * b),
    "euclidean": lambda c, a, b, n: 1 / (1 + math.sqrt(a + b - 2 * c)),
    "llr": _compute_llr,
}


@dataclass(frozen=True, kw_only=True)
class SimilarityMeasure:
    """A measure's default hyperparameters."""

    gamma: float = 0.0
    max_neighbours: int = 0  # 0 keeps all
    l2_penalty: float = 0.0
    walk_share: float = 0.0  # the multiple of RP3beta that is added to the regression's weights
    neighbour_popularity_exponent: float = 0.3  # neighbours are selected by c / support^exponent

    @property
    def weights_baskets(self) -> bool:
        return self.gamma > 0

    @property
    def is_regression(self) -> bool:
        return self.l2_penalty > 0


MEASURES = dict.fromkeys(COUNT_FORMULAS, SimilarityMeasure()) | {
    "walk": SimilarityMeasure(gamma=0.8),  # RP3beta
    "ridge": SimilarityMeasure(gamma=0.5, max_neighbours=100, l2_penalty=200),
    "blend": SimilarityMeasure(gamma=0.8, max_neighbours=300, l2_penalty=70, walk_share=0.06),
    "auto": SimilarityMeasure(
        gamma=0.5, max_neighbours=100, l2_penalty=200, walk_share=0.01, neighbour_popularity_exponent=0.1
    ),
}
ORDER_NEIGHBOUR_POPULARITY_EXPONENT = 0.4  # replaces the measure's exponent when the baskets are orders
# Under `auto`, entries below this many shared buyers / l2_penalty are dropped, which keeps best sellers' rows short.
MIN_ENTRY_SHARED_BUYERS = 0.4


@dataclass(frozen=True, kw_only=True)
class ResolvedSimilarity:
    """A measure with every hyperparameter resolved for one log."""

    name: str
    alpha: float
    beta: float
    gamma: float
    l2_penalty: float
    max_neighbours: int
    min_support: int
    basket_type: BasketType

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return cls(
            name=stored["similarity"],
            alpha=stored["alpha"],
            beta=stored["beta"],
            gamma=stored["gamma"],
            l2_penalty=stored["shrink"],
            max_neighbours=stored["neighbours"],
            min_support=stored["min_support"],
            basket_type=BasketType(stored["basket"]),
        )

    def to_json(self) -> dict[str, Any]:
        """Return the values under the names of their settings."""
        return {
            "similarity": self.name,
            "alpha": self.alpha,
            "beta": self.beta,
            "gamma": self.gamma,
            "shrink": self.l2_penalty,
            "neighbours": self.max_neighbours,
            "min_support": self.min_support,
            "basket": self.basket_type.value,
        }

    @property
    def measure(self) -> SimilarityMeasure:
        return MEASURES[self.name]

    @property
    def uses_forecast(self) -> bool:
        return self.name == "auto"

    @property
    def is_regression(self) -> bool:
        return self.measure.is_regression

    @property
    def min_entry(self) -> float:
        """The value that a regression's matrix entry must exceed to be stored."""
        return MIN_ENTRY_SHARED_BUYERS / self.l2_penalty if self.uses_forecast else 0

    def compute_neighbour_scale(self, item_support: Any) -> Any:
        """Return the factor on c by which a regression ranks neighbours, for a number or an array."""
        if self.basket_type == BasketType.ORDER:
            return item_support**-ORDER_NEIGHBOUR_POPULARITY_EXPONENT
        return item_support**-self.measure.neighbour_popularity_exponent

    def compute_basket_weight(self, basket_size: Any) -> Any:
        """Return what a basket adds to c, for a number or an array."""
        return basket_size**-self.gamma if self.gamma else 1

    def compute_similarity(self, c: float, a: float, b: float, n: float) -> float:
        """Return one pair's similarity, under a measure that is not a regression."""
        if self.measure.weights_baskets:
            return c / (a**self.alpha * b**self.beta)
        return COUNT_FORMULAS[self.name](c, a, b, n)
