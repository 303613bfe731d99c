"""The reranker's training data: the candidates that users had at a past cutoff, and which of them they then bought."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from grms_luigi.kernels.csr import Array, CsrMatrix, compute_offsets, expand_row_indices, locate_row_entries
from grms_luigi.kernels.grouping import count_by_key
from grms_luigi.kernels.reranking import match_entries
from grms_luigi.mapreduce.block import Block
from grms_luigi.model.baskets import Baskets
from grms_luigi.model.candidates.reference_tables import ReferenceTables
from grms_luigi.model.catalogue import SECONDS_PER_HOUR, Catalogue
from grms_luigi.model.interactions import Interactions
from grms_luigi.model.popularity_forecast import PERIOD_QUANTILE_COUNT, PopularityForecast
from grms_luigi.model.reranking.features import split_candidates
from grms_luigi.model.reranking.item_features import ItemFeatures
from grms_luigi.model.reranking.selection import CandidateSelector
from grms_luigi.model.scorer import ScoreBlock
from grms_luigi.model.scoring_context import ScoringContext, build_scoring_context
from grms_luigi.model.setting_groups import CandidateSettings, RankingSettings
from grms_luigi.model.user_vectors import UserVectors
from grms_luigi.model.vocabulary import hash_ids, sample_ids

MAX_SPLIT_COUNT = 4
MAX_SAMPLED_USERS = 20_000  # in one split
MAX_SPLIT_LISTS = 2000


class TemporalSplit(NamedTuple):
    """The rows at least `cutoff_age_seconds` old are the history. The labels end at `min_age_seconds`."""

    min_age_seconds: int
    cutoff_age_seconds: int


def plan_splits(catalogue: Catalogue) -> list[TemporalSplit]:
    """Return consecutive splits, newest first. The labels of each hold a tenth of the log's first purchases."""
    hours, counts = catalogue.get_histogram("user hours")
    quantiles = counts.sum() * np.arange(1, MAX_SPLIT_COUNT + 1)
    cutoff_indices = np.unique(np.searchsorted(PERIOD_QUANTILE_COUNT * counts.cumsum(), quantiles) + 1)
    cutoff_ages = SECONDS_PER_HOUR * hours[cutoff_indices[cutoff_indices < len(hours)]]
    return [TemporalSplit(*ages) for ages in pairwise([0, *cutoff_ages.tolist()])]


def sample_users(interactions: Interactions, split: TemporalSplit, user_count: int) -> Interactions:
    """Keep the rows of a stable sample of the log's `user_count` users, if they have a row in the split's labels."""
    is_sampled = sample_ids(interactions.basket_ids, MAX_SAMPLED_USERS / user_count)
    sample = interactions.filter_rows(is_sampled.take(interactions.baskets))
    is_active = count_by_key(sample.select_period(*split).baskets, len(is_sampled)) > 0
    return sample.filter_rows(is_active.take(sample.baskets))


def build_training_context(
    catalogue: Catalogue, forecast: PopularityForecast | None, settings: CandidateSettings, tables: ReferenceTables
) -> ScoringContext:
    """Return a context without stock, boosts and exclusions, which are not known for a past date."""
    plain_settings = CandidateSettings(keep_fees=settings.keep_fees, repeat_items=settings.repeat_items)
    context = build_scoring_context(
        catalogue, ReferenceTables(), plain_settings, RankingSettings(), forecast, has_integer_scores=True
    )
    if settings.repeats_all or tables.repeat_items is None:
        return context
    tables = tables.normalize_ids(catalogue.ingestion_statistics)
    assert tables.repeat_items is not None
    listed = tables.repeat_items.join(tables.get_parents(), left_on="item", right_on="id", how="left")
    repeatable_ids = listed.select(pl.coalesce("parent", "item")).to_series()
    repeatable = catalogue.ids.is_in(repeatable_ids.implode()).to_numpy()
    return replace(context, candidates=replace(context.candidates, repeatable=repeatable))


@dataclass(frozen=True, eq=False)
class TrainingLists(Block):
    """Candidates in the formula's order. A list without a relevant one is omitted: no order changes its recall."""

    feature_names: list[str]
    user_hashes: Array
    relevant_counts: Array  # of all the user's next purchases that could be recommended, candidates or not
    weights: Array  # in the loss; lower for a user who bought more, so that wholesale buyers do not decide the fit
    offsets: Array
    features: Array  # float16: all the features of the first candidate, then of the second
    is_relevant: Array

    def __len__(self) -> int:
        return len(self.user_hashes)

    def get_features(self) -> Array:
        """Return a row for each feature."""
        return self.features.reshape(-1, len(self.feature_names)).T

    def select_scores(self) -> Self:
        """Return the lists with only their first feature, which takes little memory."""
        return replace(self, feature_names=self.feature_names[:1], features=self.get_features()[0])

    def take_lists(self, indices: Array) -> Self:
        offsets, entries = locate_row_entries(self.offsets, indices)
        return replace(
            self,
            user_hashes=self.user_hashes[indices],
            relevant_counts=self.relevant_counts[indices],
            weights=self.weights[indices],
            offsets=offsets,
            features=self.get_features().T[entries].ravel(),
            is_relevant=self.is_relevant[entries],
        )

    @classmethod
    def concatenate(cls, blocks: list[Self]) -> Self:
        names = ("user_hashes", "relevant_counts", "weights", "features", "is_relevant")
        arrays = {name: np.concatenate([getattr(block, name) for block in blocks]) for name in names}
        offsets = compute_offsets(np.concatenate([np.diff(block.offsets) for block in blocks]))
        return cls(feature_names=blocks[0].feature_names, offsets=offsets, **arrays)

    def select_sample(self) -> Self:
        """Return the MAX_SPLIT_LISTS lists with the lowest hashes, in an order that the buckets do not affect."""
        return self.take_lists(np.argsort(self.user_hashes)[:MAX_SPLIT_LISTS])

    @classmethod
    def merge_blocks(cls, blocks: Iterable[Self]) -> Iterator[Self]:
        """Yield one sample of all the lists, or nothing if there are none."""
        sample: list[Self] = []
        for block in blocks:
            sample = [cls.concatenate([*sample, block]).select_sample()]
        yield from sample


def _match_purchases(future: Baskets, vectors: UserVectors, catalogue: Catalogue) -> tuple[CsrMatrix, Array]:
    """Return a row of known items for each user of `vectors`, and the count of all that user's purchases."""
    purchases = future.to_entries().join(vectors.user_ids.with_row_index("user"), left_on="key", right_on="id")
    purchases = purchases.sort("user")
    offsets = compute_offsets(np.bincount(purchases["user"].to_numpy(), minlength=len(vectors)))
    items = catalogue.encode_ids(purchases.select("id"))
    return CsrMatrix(offsets, items, items).filter_entries(items < len(catalogue)), np.diff(offsets)


@dataclass(frozen=True)
class TrainingListBuilder:
    """Labels the candidates of one split. The catalogue, features and scores are those of the split's history."""

    catalogue: Catalogue
    item_features: ItemFeatures
    selector: CandidateSelector
    score_users: Callable[[UserVectors], Iterator[ScoreBlock]]

    def build_lists(self, vectors: UserVectors, future: Baskets) -> Iterator[TrainingLists]:
        for block in self.score_users(vectors):
            yield from self._label_scores(block.to_csr(), block.select_vectors(vectors), future)

    def _label_scores(self, scores: CsrMatrix, vectors: UserVectors, future: Baskets) -> Iterator[TrainingLists]:
        context = self.selector.context
        excluded = context.candidates.find_excluded_items(vectors, context.variants)
        candidates = self.selector.select_candidates(scores, excluded)
        purchases, purchase_counts = _match_purchases(future, vectors, self.catalogue)
        is_relevant = match_entries(purchases, candidates, context.item_count) > 0
        users = expand_row_indices(candidates.offsets)
        kept_users = np.unique(users[is_relevant])
        user_hashes = hash_ids(vectors.user_ids)
        kept_users = np.sort(kept_users[np.argsort(user_hashes[kept_users])[:MAX_SPLIT_LISTS]])
        if not len(kept_users):
            return

        is_kept = np.isin(users, kept_users)
        candidates = candidates.filter_entries(is_kept)
        matrices = []
        for features in split_candidates(candidates, vectors, self.item_features):
            matrices.append(features.compute_matrix(features.names).T.astype(np.float16, order="C"))
        is_excluded = match_entries(excluded, purchases, context.item_count) > 0
        excluded_counts = np.diff(purchases.filter_entries(is_excluded).offsets)
        relevant_counts = (purchase_counts - excluded_counts)[kept_users]
        yield TrainingLists(
            feature_names=features.names,
            user_hashes=user_hashes[kept_users],
            relevant_counts=relevant_counts,
            weights=1 / np.sqrt(relevant_counts),
            offsets=compute_offsets(np.diff(candidates.offsets)[kept_users]),
            features=np.concatenate(matrices).ravel(),
            is_relevant=is_relevant[is_kept],
        )
