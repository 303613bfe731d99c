"""Steps 5 and 6: user vectors times the matrix, plus the terms' priors and self scores."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import polars as pl

from grms_luigi.kernels.csr import Array, CsrMatrix, expand_row_indices, make_readonly, split_by_size
from grms_luigi.kernels.grouping import merge_duplicate_entries
from grms_luigi.kernels.scoring import ScoringWorkspace, TileTerms, TopKBuffer, score_tile
from grms_luigi.mapreduce.block import Block, release_mapped_pages
from grms_luigi.mapreduce.resources import ResourceBudget
from grms_luigi.model.catalogue import Catalogue
from grms_luigi.model.matrix import SimilarityMatrix
from grms_luigi.model.scoring_context import ScoringContext, downcast_scores
from grms_luigi.model.similarity.measures import ResolvedSimilarity
from grms_luigi.model.user_vectors import UserVectors

BYTES_PER_SCORE = 48  # while a slice of users is scored, summed or ranked
MAX_SLICE_BYTES = 128 << 20


@dataclass(frozen=True, eq=False)
class ScoreBlock(Block):
    """Scores or partial scores for a slice of a bucket's users, unordered within a user."""

    bucket: int
    first_user: int
    offsets: Array
    items: Array
    scores: Array
    reranked_scores: Array | None = None  # if set, they replace `scores`, and no other item may enter a list

    @classmethod
    def from_unboosted(cls, scores: CsrMatrix, context: ScoringContext, bucket: int = 0, first_user: int = 0) -> Self:
        """Boost and round scores that do not come from the matrix."""
        boosted = context.scaling.apply_boosts(scores.values, scores.columns)
        values = downcast_scores(boosted, has_integer_scores=context.has_integer_scores)
        return cls(bucket, first_user, scores.offsets, scores.columns, values)

    @classmethod
    def sum_blocks(cls, blocks: Iterable[Self]) -> Iterator[Self]:
        """Yield one block for each slice of users, with one score for each user and item."""
        blocks_by_slice = defaultdict(list)
        for block in blocks:
            blocks_by_slice[block.first_user].append(block)
        for first_user in sorted(blocks_by_slice):
            parts = blocks_by_slice.pop(first_user)
            if len(parts) == 1:
                yield parts[0]
                release_mapped_pages(parts)
                continue
            users = np.concatenate([expand_row_indices(part.offsets) for part in parts])
            items = np.concatenate([part.items for part in parts])
            shape = (len(parts[0]), int(items.max(initial=0)) + 1)
            offsets, items, entry_indices = merge_duplicate_entries(users, items, shape)
            sums = np.bincount(entry_indices, np.concatenate([part.scores for part in parts]))
            yield parts[0]._replace_scores(offsets, items, sums)

    def compute_diagonal_scores(self, vectors: UserVectors, item_support: Array) -> Self:
        """Return what the diagonal of a matrix of counts adds for these users: each item's weight times its support."""
        vectors = self.select_vectors(vectors)
        scores = vectors.weights * item_support[vectors.items].astype(np.float64)
        return self._replace_scores(vectors.offsets, vectors.items, scores)

    def select_vectors(self, bucket_vectors: UserVectors) -> UserVectors:
        """Return the vectors of this block's users."""
        return bucket_vectors.slice_users(self.first_user, self.first_user + len(self))

    def _replace_scores(self, offsets: Array, items: Array, scores: Array) -> Self:
        scores = downcast_scores(scores, has_integer_scores=self.scores.dtype.kind == "u")
        return replace(self, offsets=offsets, items=items, scores=scores)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def to_csr(self) -> CsrMatrix:
        scores = self.scores if self.reranked_scores is None else self.reranked_scores
        return CsrMatrix(self.offsets, self.items, make_readonly(scores.astype(np.float64)))

    def to_entries(self, user_ids: pl.Series, catalogue: Catalogue) -> pl.DataFrame:
        """Return the positive scores as `key`, `id` and `value`. `user_ids` are the whole bucket's."""
        keys = user_ids.gather(expand_row_indices(self.offsets) + np.uint32(self.first_user))
        entries = pl.DataFrame({"key": keys, "id": catalogue.ids.gather(self.items), "value": self.scores})
        return entries.filter(self.scores > 0)


def split_users(vectors: UserVectors, score_counts: Array, budget: ResourceBudget) -> Iterator[tuple[int, UserVectors]]:
    """Yield slices of users whose scores fit in memory, each with the index of its first user."""
    user_bytes = BYTES_PER_SCORE * (score_counts + np.diff(vectors.offsets) // 2)
    for start, stop in split_by_size(user_bytes, budget.get_partition_bytes(user_bytes.sum(), MAX_SLICE_BYTES)):
        yield start, vectors.slice_users(start, stop)


@dataclass
class Scorer:
    """Keeps each user's `top-n` best candidates. With `top-n` 0 it keeps every score, and step 7 filters them."""

    matrix: SimilarityMatrix
    context: ScoringContext
    budget: ResourceBudget
    max_row_length: int | None = None  # None if rows are not limited
    max_count: int | None = None  # bounds the matrix's values, if they and the weights are integers
    _terms_by_tile: dict[int, TileTerms] = field(default_factory=dict, init=False)

    @classmethod
    def from_similarity(
        cls,
        matrix: SimilarityMatrix,
        context: ScoringContext,
        catalogue: Catalogue,
        similarity: ResolvedSimilarity,
        budget: ResourceBudget,
    ) -> Self:
        scorer = cls(matrix, context, budget)
        if similarity.max_neighbours and not similarity.is_regression:
            scorer.max_row_length = similarity.max_neighbours
        if context.has_integer_scores and similarity.name == "count":
            scorer.max_count = int(catalogue.get_support(similarity.basket_type).max(initial=0))
        return scorer

    def score_users(self, vectors: UserVectors) -> Iterator[ScoreBlock]:
        context = self.context
        max_length = max(1, context.max_list_length) if context.top_n else context.item_count
        max_row_length = self.max_row_length or context.item_count
        capacities = np.minimum(np.diff(vectors.offsets) * (max_row_length + 1), max_length)
        # Step 7 takes these same slices, and fills a list to top-n however few its scores.
        score_counts = np.full_like(capacities, max_length) if context.top_n else capacities
        for start, user_slice in split_users(vectors, score_counts, self.budget):
            offsets, items, scores = self._select_top_scores(user_slice, capacities[start : start + len(user_slice)])
            scores = downcast_scores(scores, has_integer_scores=context.has_integer_scores)
            yield ScoreBlock(vectors.bucket, start, offsets, items, scores)

    def _select_top_scores(self, vectors: UserVectors, capacities: Array) -> CsrMatrix:
        context = self.context
        allowed = context.candidates.allowed
        excluded = context.candidates.find_excluded_items(vectors, context.variants).as_readonly()
        quota = context.candidates.create_quota()
        if not context.top_n:
            allowed = make_readonly(np.ones(context.item_count, bool))
            excluded = excluded._replace(offsets=np.zeros_like(excluded.offsets)).as_readonly()
            quota = quota._replace(max_per_category=0)
        sum_type = self._choose_sum_type(vectors)
        weights = vectors.to_csr(sum_type)
        self_scores = context.compute_self_scores(vectors).as_readonly()
        top_k = TopKBuffer.allocate(capacities)
        workspace = ScoringWorkspace.allocate(
            sum_type, context.item_count, int(capacities.max()), has_integer_scores=context.has_integer_scores
        )
        for tile in self.matrix.iter_tiles():
            columns = slice(tile.first_item, tile.first_item + tile.width)
            if not allowed[columns].any():
                continue
            terms = self._terms_by_tile.get(tile.first_item)
            if terms is None:
                terms = TileTerms.from_tile(
                    tile.rows, tile.first_item, allowed[columns], context.item_prior[columns], context.boosts[columns]
                )
                if self.matrix.is_resident:
                    self._terms_by_tile[tile.first_item] = terms
            score_tile(weights, self_scores, excluded, tile.rows, terms, quota, workspace, top_k)
        return top_k.to_csr()

    def _choose_sum_type(self, vectors: UserVectors) -> type:
        """Return int32, which adds twice as fast, if no score can overflow it. float64 is exact for larger sums."""
        if self.max_count is None:
            return np.float64
        cumulative_weights = np.r_[0, np.cumsum(vectors.weights, dtype=np.float64)]
        max_total_weight = np.diff(cumulative_weights[vectors.offsets]).max()
        return np.int32 if max_total_weight * self.max_count < 2**31 else np.float64
