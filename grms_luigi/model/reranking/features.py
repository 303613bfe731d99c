"""The features of a candidate: those of its item, of its user, and of the pair.

A feature depends on no other candidate, so neither does a score. Ages are in the forecast's periods.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial

import numpy as np

from grms_luigi.kernels.csr import Array, CsrMatrix, expand_row_indices, split_by_size
from grms_luigi.kernels.grouping import sum_by_key
from grms_luigi.kernels.reranking import match_entries, sum_token_lifts
from grms_luigi.model.popularity_forecast import SCORE_SCALE
from grms_luigi.model.reranking.embeddings import BROWSE_WEIGHT
from grms_luigi.model.reranking.item_features import (
    MAX_AGE_PERIODS,
    MEAN_PRIOR_COUNT,
    TOKEN_ATTRIBUTES,
    ItemFeatures,
    compute_log_age,
)
from grms_luigi.model.user_vectors import InteractionState, UserVectors, compute_power_decay

MAX_SLICE_ENTRIES = 65_536
LASTING_TASTE_HALF_LIFE = 8
RECENT_TASTE_HALF_LIFE = 1
TASTE_PRIOR_PURCHASES = 20  # a user's taste is smoothed with this many average purchases
BROWSE_HALF_WEIGHT_AGE = 1 / 3
SPAN_UNIT_PERIODS = 0.1
INTERVAL_PRIOR_PERIODS = 2  # the usual interval is smoothed with one of this length


class CandidateFeatures:
    """Computes features for each entry of `candidates`, which has a row of unboosted scores for each of `vectors`."""

    def __init__(self, candidates: CsrMatrix, vectors: UserVectors, item_features: ItemFeatures) -> None:
        assert vectors.min_ages is not None and vectors.max_ages is not None and vectors.event_counts is not None
        self._candidates = candidates
        self._vectors = vectors
        self._item_columns = item_features.columns
        self._item_tokens = item_features.tokens
        self._embeddings = item_features.embeddings
        self._item_count = len(item_features.columns["buyers"])
        self._min_ages = vectors.min_ages.clip(max=MAX_AGE_PERIODS)
        self._max_ages = vectors.max_ages.clip(self._min_ages, MAX_AGE_PERIODS)  # a return alone has no ages
        self._event_counts = vectors.event_counts.astype(np.float32)
        self._users = expand_row_indices(vectors.offsets)
        self._is_purchased = vectors.has_state(InteractionState.PURCHASED)
        self._is_browsed = vectors.has_state(InteractionState.BROWSED)

    def _build_functions(self) -> dict[str, Callable[[], Array]]:
        """Return each feature's function. Stored on `self`, they would form a cycle, which is freed late."""
        prices = self._item_columns["price"]
        return {
            "score": self._compute_log_scores,  # must be first
            **{name: partial(self._take_candidates, column) for name, column in self._item_columns.items()},
            "user_size": lambda: self._expand_users(np.log1p(self._purchase_counts)),
            "user_recency": lambda: self._expand_users(compute_log_age(self._inactive_ages)),
            "user_popularity": lambda: self._expand_users(self._average_purchases(self._take_entries("buyers"))),
            "user_repeat_rate": self._compute_repeat_rate,
            "user_item_age": self._compute_age_when_purchased,
            "user_browsing": self._compute_browsing_activity,
            "price_agreement": lambda: self._take_candidates(prices) * self._user_prices,
            "price_distance": lambda: np.abs(self._take_candidates(prices) - self._user_prices),
            **{f"{name}_affinity": partial(self._compute_lift, name) for name in TOKEN_ATTRIBUTES},
            "recent_name_affinity": partial(self._compute_lift, "name", is_recent=True),
            "item_similarity": self._compute_item_similarity,
            "buyer_similarity": self._compute_buyer_similarity,
            "purchase_count": lambda: self._take_own(np.log1p(self._event_counts), self._is_purchased),
            "purchase_recency": lambda: self._take_own(compute_log_age(self._min_ages), self._is_purchased),
            "purchase_age": lambda: self._take_own(compute_log_age(self._max_ages), self._is_purchased),
            "purchase_due": lambda: self._take_own(self._compute_due_ratios(), self._is_purchased),
            "purchase_gap": lambda: self._take_own(self._compute_gaps(), self._is_purchased),
            "later_visits": lambda: self._take_own(np.log(self._visit_ranks[0]), self._is_purchased),
            "purchase_rate": lambda: self._take_own(self._compute_purchase_rates(), self._is_purchased),
            "browse_count": lambda: self._take_own(np.log1p(self._event_counts), self._is_browsed),
            "browse_recency": lambda: self._take_own(
                1 / (1 + self._min_ages / BROWSE_HALF_WEIGHT_AGE), self._is_browsed
            ),
            "browse_span": lambda: self._take_own(self._compute_log_spans(), self._is_browsed),
        }

    @property
    def names(self) -> list[str]:
        return list(self._build_functions())

    def compute_matrix(self, names: Sequence[str]) -> Array:
        """Return a float32 row for each of `names`, with a column for each candidate."""
        matrix = np.empty((len(names), len(self._candidates.columns)), np.float32)
        functions = self._build_functions()
        for row, name in zip(matrix, names, strict=True):
            row[:] = functions[name]()
        return matrix

    @cached_property
    def _candidate_items(self) -> Array:
        return self._candidates.columns.astype(np.intp)  # `take` would convert them on every call

    def _take_candidates(self, item_values: Array) -> Array:
        return item_values.take(self._candidate_items)

    def _compute_log_scores(self) -> Array:
        """Return the score relative to an even share of the catalogue."""
        return np.log(self._candidates.values.astype(np.float32) * (self._item_count / SCORE_SCALE))

    # The user

    def _expand_users(self, user_values: Array) -> Array:
        return user_values.astype(np.float32).repeat(np.diff(self._candidates.offsets))

    def _take_entries(self, item_feature: str) -> Array:
        return self._item_columns[item_feature].take(self._vectors.items)

    def _sum_by_user(self, entry_values: Array) -> Array:
        return sum_by_key(self._users, len(self._vectors), entry_values.astype(np.float64))

    @cached_property
    def _purchase_counts(self) -> Array:
        return self._sum_by_user(self._is_purchased)

    def _average_purchases(self, entry_values: Array, prior_count: float = 0) -> Array:
        return self._sum_by_user(entry_values * self._is_purchased) / (self._purchase_counts + prior_count).clip(1)

    @cached_property
    def _inactive_ages(self) -> Array:
        """The age of each user's last purchase."""
        minima = np.full(len(self._vectors), MAX_AGE_PERIODS, np.float32)
        np.minimum.at(minima, self._users[self._is_purchased], self._min_ages[self._is_purchased])
        return minima

    def _compute_repeat_rate(self) -> Array:
        return self._expand_users(self._average_purchases(self._event_counts > 1, MEAN_PRIOR_COUNT))

    def _compute_age_when_purchased(self) -> Array:
        """Return the mean age that the user's items had when the user first purchased them: a taste for new items."""
        item_ages = np.exp(self._take_entries("item_age")) - self._max_ages
        return self._expand_users(self._average_purchases(compute_log_age(item_ages.clip(0))))

    def _compute_browsing_activity(self) -> Array:
        return self._expand_users(np.log1p(self._sum_by_user(self._is_browsed / (1 + self._min_ages))))

    @cached_property
    def _user_prices(self) -> Array:
        return self._expand_users(self._average_purchases(self._take_entries("price"), MEAN_PRIOR_COUNT))

    # The pair

    def _weight_entries(self, weights: Array) -> CsrMatrix:
        return CsrMatrix(self._vectors.offsets, self._vectors.items, weights.astype(np.float32))

    @cached_property
    def _lasting_taste(self) -> CsrMatrix:
        """The purchases, with weights that decay slowly, and average 1 for each user."""
        weights = np.exp2(-self._min_ages / LASTING_TASTE_HALF_LIFE) * self._is_purchased
        mean_weights = self._average_purchases(weights)
        return self._weight_entries(weights / np.where(mean_weights > 0, mean_weights, 1).take(self._users))

    @cached_property
    def _recent_taste(self) -> CsrMatrix:
        return self._weight_entries(np.exp2(-self._min_ages / RECENT_TASTE_HALF_LIFE) * self._is_purchased)

    def _compute_lift(self, attribute: str, *, is_recent: bool = False) -> Array:
        """Return the mean, over the candidate's tokens, of the log of the user's share of it over the shop's."""
        tokens = self._item_tokens.get(attribute)
        if tokens is None:
            return np.zeros(len(self._candidates.columns))
        taste = self._recent_taste if is_recent else self._lasting_taste
        prior_counts = TASTE_PRIOR_PURCHASES * tokens.token_rates
        lifts = sum_token_lifts(taste, self._candidates, tokens.to_csr(), prior_counts)
        lifts *= self._take_candidates(tokens.inverse_totals)
        return lifts - self._expand_users(np.log1p(self._sum_by_user(taste.values) / TASTE_PRIOR_PURCHASES))

    @cached_property
    def _state_weights(self) -> Array:
        return self._is_purchased + np.float32(BROWSE_WEIGHT) * self._is_browsed

    def _compute_item_similarity(self) -> Array:
        recent_items = self._weight_entries(self._state_weights * compute_power_decay(self._min_ages))
        return self._embeddings.compare_with_items(recent_items, self._candidates)

    def _compute_buyer_similarity(self) -> Array:
        return self._embeddings.compare_with_buyers(self._weight_entries(self._state_weights), self._candidates)

    @cached_property
    def _own_entries(self) -> Array:
        entries = CsrMatrix(self._vectors.offsets, self._vectors.items, self._vectors.items)
        return match_entries(entries, self._candidates, self._item_count)

    def _take_own(self, entry_values: Array, mask: Array) -> Array:
        """Return the value of the user's entry for the candidate's item if it is in `mask`, or else 0."""
        return np.r_[np.float32(0), entry_values * mask].take(self._own_entries)

    def _compute_due_ratios(self) -> Array:
        """Return the log of the time since the last purchase over the usual interval between purchases."""
        intervals = (self._max_ages - self._min_ages + INTERVAL_PRIOR_PERIODS) / self._event_counts.clip(1)
        return compute_log_age(self._min_ages) - compute_log_age(intervals)

    def _compute_log_spans(self) -> Array:
        return np.log1p((self._max_ages - self._min_ages) / SPAN_UNIT_PERIODS)

    def _compute_gaps(self) -> Array:
        """Return the log of the time between the entry's last purchase and the user's."""
        return compute_log_age((self._min_ages - self._inactive_ages.take(self._users)).clip(0))

    @cached_property
    def _visit_ranks(self) -> Array:
        """A row for each entry's last purchase and a row for its first: the rank among the user's times, from 1."""
        ages = np.where(self._is_purchased, [self._min_ages, self._max_ages], np.float32(np.inf))
        keys = self._users.astype(np.uint64) << 32 | ages.view(np.uint32)  # the bits of an age sort as the age does
        visits, visit_indices = np.unique(keys, return_inverse=True)
        first_visits = np.searchsorted(visits >> 32, np.arange(len(self._vectors), dtype=np.uint64))
        return visit_indices - first_visits.take(self._users) + 1

    def _compute_purchase_rates(self) -> Array:
        """Return the log of the share of the user's visits that held the item, since its first purchase."""
        return np.log1p(self._event_counts) - np.log(self._visit_ranks[1] + 2)


def split_candidates(
    candidates: CsrMatrix, vectors: UserVectors, item_features: ItemFeatures
) -> Iterator[CandidateFeatures]:
    """Yield the features of consecutive slices of users, each small enough for the processor's cache."""
    sizes = np.diff(candidates.offsets) + np.diff(vectors.offsets)
    for start, stop in split_by_size(sizes, MAX_SLICE_ENTRIES):
        offsets = candidates.offsets[start : stop + 1]
        entries = slice(offsets[0], offsets[-1])
        rows = CsrMatrix(offsets - offsets[0], candidates.columns[entries], candidates.values[entries])
        yield CandidateFeatures(rows, vectors.slice_users(start, stop), item_features)
