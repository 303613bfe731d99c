"""What each term, and each of the user's items, contributes to a score."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from grms_luigi.kernels.csr import Array, CsrMatrix
from grms_luigi.kernels.ranked_lists import explain_tile
from grms_luigi.model.matrix import SimilarityMatrix
from grms_luigi.model.popularity_forecast import SCORE_SCALE
from grms_luigi.model.scoring_context import ScoringContext
from grms_luigi.model.stored_lists import ORIGIN_LABELS, RankedLists, ScoreOrigin
from grms_luigi.model.user_vectors import UserVectors
from grms_luigi.model.vocabulary import UNKNOWN_INDEX

# Under the default score, a reason's lift is its matrix entry over the recommended item's popularity term.
SUFFICIENT_REASON_LIFT = 140
SUFFICIENT_LIFT_PER_ITEM = 1 / 12  # a small catalogue has small lifts

type Rescorer = Callable[[CsrMatrix, UserVectors], Array]  # from the formula's scores to the reranked ones


class Contribution(NamedTuple):
    """A part of a score. It has either the row of one of the user's products, or a term's label."""

    product: int | None
    label: str | None
    value: float


def find_top_contributors(
    ranked: CsrMatrix, vectors: UserVectors, context: ScoringContext, matrix: SimilarityMatrix
) -> Array:
    """Return the user's product that adds most to each entry of `ranked`, or UNKNOWN_INDEX if its link is weak."""
    # A website displays this product, so it must be a listed one.
    is_listed = context.variants.get_chosen_values("listed", vectors)
    weights = replace(vectors, weights=vectors.weights * is_listed).to_csr()
    contributions = np.zeros(len(ranked.columns))
    source_entries = np.full(len(ranked.columns), -1)
    for tile in matrix.iter_tiles():
        workspace = np.zeros(tile.width, np.uint32)
        explain_tile(
            ranked.as_readonly(), weights, tile.rows, tile.first_item, workspace, contributions, source_entries
        )
    min_lift = min(SUFFICIENT_REASON_LIFT, SUFFICIENT_LIFT_PER_ITEM * np.count_nonzero(context.item_prior))
    min_entries = min_lift * context.item_prior / SCORE_SCALE
    source_weights = np.r_[weights.values, 0][source_entries]
    source_entries[contributions < source_weights * min_entries.take(ranked.columns)] = -1
    return np.r_[context.variants.get_chosen_products(vectors), UNKNOWN_INDEX].astype(np.uint32)[source_entries]


def _compute_contributions(
    vector: UserVectors, items: Array, context: ScoringContext, matrix: SimilarityMatrix
) -> Iterator[tuple[int, Contribution]]:
    """Yield every contribution to the scores of `items`, before boosts, each with its item."""
    products = context.variants.get_chosen_products(vector)
    entries = pl.DataFrame({"source": vector.items, "weight": vector.weights.astype(float), "product": products})
    rows = matrix.get_rows(vector.items[vector.weights > 0], items).join(entries, "source").sort("source")
    for item, product, value in rows.select("target", "product", pl.col("value") * pl.col("weight")).rows():
        yield item, Contribution(product, None, value)

    for term in context.terms:
        values = np.zeros(context.item_count) if term.item_prior is None else term.item_prior.copy()
        self_scores = replace(context, terms=(term,)).compute_self_scores(vector)
        values[self_scores.columns] += self_scores.values
        for item in items.tolist():
            yield item, Contribution(None, term.label, float(values[item]))


def _round_contributions(contributions: list[Contribution], score: float) -> list[Contribution]:
    """Round to integers that add up to the rounded total, by rounding the running sum. Zeros are dropped."""
    running_sums = np.ceil(np.cumsum([contribution.value for contribution in contributions])).clip(max=score)
    values = np.diff(running_sums, prepend=0).astype(int).tolist()
    return [part._replace(value=value) for part, value in zip(contributions, values, strict=True) if value]


def _scale_contributions(
    contributions_by_item: dict[int, list[Contribution]], vector: UserVectors, rescore: Rescorer
) -> None:
    """Multiply each item's contributions by the reranker's factor, so that they add up to its reranked score."""
    totals = {item: sum(part.value for part in parts) for item, parts in contributions_by_item.items()}
    items = np.array([item for item, total in totals.items() if total], np.uint32)
    formula_scores = CsrMatrix(np.array([0, len(items)]), items, np.ceil([totals[item] for item in items.tolist()]))
    for item, score in zip(items.tolist(), rescore(formula_scores, vector).tolist(), strict=True):
        factor = score / totals[item]
        contributions_by_item[item] = [part._replace(value=part.value * factor) for part in contributions_by_item[item]]


def explain_scores(
    vector: UserVectors,
    ranked_list: RankedLists,
    context: ScoringContext,
    matrix: SimilarityMatrix,
    rescore: Rescorer | None = None,
) -> list[tuple[Contribution, ...]]:
    """Return the contributions to each row of one user's list, largest first. `context` must be step 7's."""
    items = context.variants.products["item"].to_numpy()[ranked_list.products]
    contributions_by_item: dict[int, list[Contribution]] = {item: [] for item in items.tolist()}
    for item, contribution in _compute_contributions(vector, items, context, matrix):
        contributions_by_item[item].append(contribution._replace(value=contribution.value * context.boosts[item]))
    if rescore:
        _scale_contributions(contributions_by_item, vector, rescore)

    explanations = []
    for item, score, origin in zip(items.tolist(), ranked_list.scores.tolist(), ranked_list.get_origins(), strict=True):
        contributions = contributions_by_item[item] if origin < ScoreOrigin.LAUNCH else []  # those replace the score
        if context.terms:
            contributions = _round_contributions(contributions, score)
        if origin and (change := score - sum(contribution.value for contribution in contributions)):
            contributions.append(Contribution(None, ORIGIN_LABELS[origin], change))
        explanations.append(tuple(sorted(contributions, key=lambda contribution: -contribution.value)))
    return explanations
