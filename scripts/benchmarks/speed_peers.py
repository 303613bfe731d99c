"""Write each user's top 20 new items with a library that a user would otherwise choose.

The input is `user TAB item TAB count`, and the output `user TAB item TAB score`. The job `exact` scores by raw
co-occurrence counts with every neighbour, and `knn` by cosine with each item's 100 nearest neighbours. Each library
breaks ties in its own way.
"""

import argparse
import os

import numpy as np
import polars as pl
import scipy.sparse as sp

THREAD_COUNT = os.process_cpu_count()
LIST_LENGTH = 20
NEIGHBOUR_COUNT = 100
ROW_LENGTH = NEIGHBOUR_COUNT + 1  # An item is its own nearest neighbour.


def recommend_with_sparse_dot_topn(purchases: sp.csr_matrix, job: str) -> sp.coo_matrix:
    from sparse_dot_topn import sp_matmul, sp_matmul_topn

    if job == "exact":
        similarity = sp_matmul(purchases.T.tocsr(), purchases, n_threads=THREAD_COUNT)
    else:
        item_support = np.asarray(purchases.sum(axis=0)).ravel()
        unit_columns = (purchases @ sp.diags(item_support**-0.5)).astype(np.float32).tocsr()
        similarity = sp_matmul_topn(unit_columns.T.tocsr(), unit_columns, ROW_LENGTH, n_threads=THREAD_COUNT)
    similarity.setdiag(-1e18)  # puts a user's own items below the threshold
    return sp_matmul_topn(purchases, similarity, LIST_LENGTH, threshold=0, n_threads=THREAD_COUNT).tocoo()


def recommend_with_similaripy(purchases: sp.csr_matrix, job: str) -> sp.coo_matrix:
    import similaripy

    options = {"verbose": False, "num_threads": THREAD_COUNT}
    if job == "exact":
        similarity = (purchases.T @ purchases).tocsr()
    else:
        similarity = similaripy.cosine(purchases.T.tocsr(), k=ROW_LENGTH, format_output="csr", **options)
    return similaripy.dot_product(purchases, similarity, k=LIST_LENGTH, filter_cols=purchases, **options).tocoo()


def recommend_with_implicit(purchases: sp.csr_matrix, job: str) -> sp.coo_matrix:
    from implicit.nearest_neighbours import CosineRecommender, ItemItemRecommender

    user_count, item_count = purchases.shape
    if job == "exact":
        model = ItemItemRecommender(K=item_count, num_threads=THREAD_COUNT)
    else:
        model = CosineRecommender(K=ROW_LENGTH, num_threads=THREAD_COUNT)
    purchases = purchases.astype(np.float64)
    model.fit(purchases, show_progress=False)
    items, scores = model.recommend(np.arange(user_count), purchases, N=LIST_LENGTH)
    is_filled = items >= 0
    users, _ = np.nonzero(is_filled)
    return sp.coo_matrix((scores[is_filled], (users, items[is_filled])), shape=purchases.shape)


def recommend_with_duckdb(purchases: sp.csr_matrix, job: str) -> sp.coo_matrix:
    import duckdb

    entries = purchases.tocoo()
    connection = duckdb.connect()
    connection.register("purchases", pl.DataFrame({"user_index": entries.row, "item": entries.col}))
    connection.execute("""
        CREATE TABLE similarity AS
        SELECT source.item, target.item AS neighbour, count(*) AS score
        FROM purchases source JOIN purchases target USING (user_index) GROUP BY ALL""")
    if job == "knn":
        connection.execute(f"""
            CREATE OR REPLACE TABLE similarity AS
            WITH supports AS (SELECT item, score AS support FROM similarity WHERE item = neighbour),
            cosines AS (
                SELECT similarity.item, neighbour, score / sqrt(source.support * target.support) AS score
                FROM similarity
                JOIN supports source ON source.item = similarity.item
                JOIN supports target ON target.item = neighbour)
            SELECT * FROM cosines QUALIFY row_number() OVER (PARTITION BY item ORDER BY score DESC) <= {ROW_LENGTH}""")
    lists = connection.execute(f"""
        WITH scores AS (
            SELECT user_index, neighbour AS item, sum(score)::DOUBLE AS score
            FROM purchases JOIN similarity USING (item) GROUP BY ALL)
        SELECT * FROM scores ANTI JOIN purchases USING (user_index, item)
        QUALIFY row_number() OVER (PARTITION BY user_index ORDER BY score DESC) <= {LIST_LENGTH}""").fetchnumpy()
    return sp.coo_matrix((lists["score"], (lists["user_index"], lists["item"])), shape=purchases.shape)


PEERS = {
    "sparse_dot_topn": recommend_with_sparse_dot_topn,
    "similaripy": recommend_with_similaripy,
    "implicit": recommend_with_implicit,
    "duckdb": recommend_with_duckdb,
}


def read_triples(path: str, value_type: type[pl.DataType]) -> pl.DataFrame:
    """Return the rows of a log or of a result, as `user`, `item` and `value`."""
    schema = {"user": pl.String, "item": pl.String, "value": value_type}
    return pl.read_csv(path, separator="\t", has_header=False, schema=schema)


def build_purchase_matrix(log: pl.DataFrame, user_ids: pl.Series, item_ids: pl.Series) -> sp.csr_matrix:
    """Return the binary user-item matrix of `log`, with rows in the order of `user_ids` and columns of `item_ids`."""
    rows = log["user"].cast(pl.Enum(user_ids)).to_physical().to_numpy()
    columns = log["item"].cast(pl.Enum(item_ids)).to_physical().to_numpy()
    purchases = sp.csr_matrix((np.ones(len(log), np.float32), (rows, columns)))
    purchases.data[:] = 1
    return purchases


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("job", choices=["exact", "knn"])
    parser.add_argument("log_path")
    parser.add_argument("output_path")
    options = parser.parse_args()

    log = read_triples(options.log_path, pl.Float32)
    user_ids = log["user"].unique()
    item_ids = log["item"].unique()
    scores = PEERS[options.peer](build_purchase_matrix(log, user_ids, item_ids), options.job)
    lists = pl.DataFrame(
        {"user": user_ids.gather(scores.row), "item": item_ids.gather(scores.col), "score": scores.data}
    )
    lists.filter(pl.col("score") > 0).write_csv(options.output_path, separator="\t", include_header=False)


if __name__ == "__main__":
    main()
