"""The interface of a term of the default score."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from grms_luigi.kernels.csr import Array
from grms_luigi.mapreduce.block import Block
from grms_luigi.model.catalogue import Catalogue
from grms_luigi.model.popularity_forecast import PopularityForecast
from grms_luigi.model.similarity.measures import ResolvedSimilarity
from grms_luigi.model.user_vectors import InteractionState


class NeighbourPairs(NamedTuple):
    """The features of pairs of an item j and its neighbour i: arrays for a block, or numbers for one pair."""

    ridge_weights: Any
    shared_weights: Any  # the weighted co-occurrence
    walk_denominators: Any  # support(i)^alpha × support(j)^beta


@dataclass(frozen=True, eq=False)
class TermArrays(Block):
    """What a term adds to scores, for each item. Block-max pruning requires non-negative values."""

    label: str  # names the term in explanations
    item_prior: Array | None = None  # added for every user
    item_to_item_factor: float = 1.0  # scales `item_prior` on the lists of similar items
    self_weights: Array | None = None  # times the strength of the user's own interaction with the item,
    self_state: int = InteractionState.PURCHASED  # if it has this state


class ScoreTerm(Protocol):
    """A part of the score. A term subclasses this, and overrides the methods that apply to it."""

    def compute_matrix_entries(self, pairs: NeighbourPairs, similarity: ResolvedSimilarity) -> Any | None:
        """Return what the term adds to each pair's entry in step 3, under every measure that is a regression."""
        return None

    def compute_column_scale(self, catalogue: Catalogue, forecast: PopularityForecast) -> Array | None:
        """Return the factor on each item's column of the matrix in step 3."""
        return None

    def build_arrays(self, catalogue: Catalogue, forecast: PopularityForecast) -> TermArrays | None:
        """Return what the term adds to the scores in step 5."""
        return None
