"""Each item's name neighbours: the sold items whose names are nearest to its own, by TF-IDF cosine.

affinity(i, k) = cosine² × (1 + PRICE_GAIN × (lower price / higher price)²)
"""

import numpy as np
import polars as pl

from grms_luigi.kernels.csr import Array, CsrMatrix, expand_row_indices
from grms_luigi.kernels.grouping import group_by_key
from grms_luigi.kernels.nearest_rows import find_nearest_rows
from grms_luigi.model.similarity.content import build_token_matrix, tokenize_names

MAX_NEIGHBOURS = 100
MAX_CANDIDATES = 500  # that are compared with one item: the best sellers that have its rarest tokens
MAX_NAME_LENGTH = 200  # in characters; some shops put a description in the name
TOKENIZER_BATCH_SIZE = 10_000  # names; the tokenizer takes about 1 KB for each
MIN_COSINE = 0.15
OTHER_CATEGORY_FACTOR = 0.5  # on the cosine of two items in different categories
PRICE_GAIN = 2
UNKNOWN_PRICE_RATIO = 0.5


def _tokenize_items(products: pl.DataFrame) -> pl.DataFrame:
    """Return the indices of the tokens that most of an item's products have, which omits a variant's size or colour.

    A token that every named item has is null.
    """
    products = products.select("item", "name").drop_nulls()
    token_type = pl.Categorical(pl.Categories.random())  # four bytes for each token
    batches = []
    for start in range(0, len(products) + 1, TOKENIZER_BATCH_SIZE):
        batch = products.slice(start, TOKENIZER_BATCH_SIZE)
        tokens = tokenize_names(batch["name"].str.head(MAX_NAME_LENGTH))
        batches.append(tokens.select(batch["item"].gather(tokens["item"]), pl.col("token").cast(token_type)))
    tokens = pl.concat(batches)
    if products["item"].is_duplicated().any():
        product_counts = pl.Series(np.bincount(products["item"].to_numpy()))
        tokens = tokens.group_by("item", "token").len()
        tokens = tokens.filter(2 * tokens["len"] > product_counts.gather(tokens["item"]))

    vocabulary = tokens["token"].value_counts().filter(pl.col("count") < tokens["item"].n_unique())
    sorted_type = pl.Enum(vocabulary["token"].cast(pl.String).sort())
    return tokens.select("item", pl.col("token").cast(sorted_type, strict=False).to_physical())


class NameIndex:
    """An inverted index of names. `products` has `item`, `name` and `price`, and the arrays are by item.

    Only an item with a positive `popularity` is a neighbour.
    """

    def __init__(self, products: pl.DataFrame, popularity: Array, item_categories: Array) -> None:
        self._categories = item_categories
        prices = products.drop_nulls("price").group_by("item").agg(pl.median("price"))
        self._prices = np.full(len(popularity), np.nan)
        self._prices[prices["item"].to_numpy()] = prices["price"].to_numpy()

        offsets, tokens, weights = build_token_matrix(_tokenize_items(products), len(popularity))
        items = expand_row_indices(offsets)
        rarest_first = np.lexsort((-weights, items))
        self._vectors = CsrMatrix(offsets, tokens[rarest_first], weights[rarest_first])
        best_sellers_first = np.argsort(-popularity[items], kind="stable")[: np.count_nonzero(popularity[items])]
        token_count = int(tokens.max(initial=0)) + 1
        offsets, items = group_by_key(tokens[best_sellers_first], token_count, items[best_sellers_first])
        self._postings = CsrMatrix(offsets, items, items)

    def find_neighbours(self, items: Array) -> CsrMatrix:
        """Return a row of affinities for each of `items`."""
        nearest = find_nearest_rows(
            self._vectors, self._postings, items, MAX_NEIGHBOURS, max_candidates=MAX_CANDIDATES, min_product=MIN_COSINE
        )
        pairs = np.stack([items.take(expand_row_indices(nearest.offsets)), nearest.columns])
        categories = self._categories.take(pairs)
        is_other_category = categories.all(axis=0) & (categories[0] != categories[1])
        cosines = np.where(is_other_category, OTHER_CATEGORY_FACTOR * nearest.values, nearest.values)
        prices = self._prices.take(pairs)
        price_ratios = np.nan_to_num(prices.min(axis=0) / prices.max(axis=0), nan=UNKNOWN_PRICE_RATIO)
        affinities = cosines**2 * (1 + PRICE_GAIN * price_ratios**2)
        return nearest._replace(values=affinities).filter_entries(cosines >= MIN_COSINE)
