"""The default score, which `similarity = auto` computes on a log with timestamps.

    score(user, j) = trend(j) × Σ weight(user, i) × neighbours(i, j)
                     + browse(user, j) + repurchase(user, j) + popularity(j)

The result is multiplied by the product's boost and rounded up. `user_vectors.py` defines `weight`.

To add a term, subclass `ScoreTerm` in a module of its own, list it in `SCORE_TERMS`, and raise the steps'
`format_version`. The kernels, the explanations and the per-record forms take it from here.
"""

import operator
from collections.abc import Iterable
from functools import reduce
from typing import Any

from grms_luigi.kernels.csr import Array
from grms_luigi.model.catalogue import Catalogue
from grms_luigi.model.popularity_forecast import PopularityForecast
from grms_luigi.model.similarity.measures import ResolvedSimilarity
from grms_luigi.model.terms.browse import BrowseTerm
from grms_luigi.model.terms.neighbours import NeighbourTerm
from grms_luigi.model.terms.popularity import PopularityTerm
from grms_luigi.model.terms.repurchase import RepurchaseTerm
from grms_luigi.model.terms.score_term import NeighbourPairs, ScoreTerm, TermArrays
from grms_luigi.model.terms.trend import TrendTerm

SCORE_TERMS: tuple[ScoreTerm, ...] = (TrendTerm(), NeighbourTerm(), BrowseTerm(), RepurchaseTerm(), PopularityTerm())


def _drop_none[T](values: Iterable[T | None]) -> list[T]:
    return [value for value in values if value is not None]


def compute_matrix_entries(pairs: NeighbourPairs, similarity: ResolvedSimilarity) -> Any:
    return reduce(operator.add, _drop_none(term.compute_matrix_entries(pairs, similarity) for term in SCORE_TERMS))


def compute_column_scale(catalogue: Catalogue, forecast: PopularityForecast) -> Array:
    """Return the product of the terms' column scales. `forecast` is that of `catalogue.trend_basket_type`."""
    return reduce(operator.mul, _drop_none(term.compute_column_scale(catalogue, forecast) for term in SCORE_TERMS))


def build_term_arrays(catalogue: Catalogue, forecast: PopularityForecast) -> list[TermArrays]:
    return _drop_none(term.build_arrays(catalogue, forecast) for term in SCORE_TERMS)
