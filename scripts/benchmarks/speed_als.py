"""speed_als.py LOG OUTPUT: write each user's top 20 by implicit's ALS, the peer of the jobs with times."""

import os
import sys

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # implicit runs its own threads

import numpy as np
import polars as pl
import scipy.sparse as sp
from implicit.als import AlternatingLeastSquares

LIST_LENGTH = 20


def main(log_path: str, output_path: str) -> None:
    pairs = pl.read_csv(log_path, separator="\t", columns=["user", "item"]).unique()
    user_ids = pairs["user"].unique().sort()
    item_ids = pairs["item"].unique().sort()
    rows = pairs["user"].rank("dense").to_numpy() - 1
    columns = pairs["item"].rank("dense").to_numpy() - 1
    purchases = sp.csr_matrix((np.ones(len(pairs), np.float32), (rows, columns)))

    model = AlternatingLeastSquares(factors=64, regularization=30, alpha=5, iterations=10, random_state=0)
    model.fit(purchases, show_progress=False)
    users = np.arange(len(user_ids))
    items, scores = model.recommend(users, purchases, N=LIST_LENGTH)

    lists = pl.DataFrame(
        {
            "user": user_ids.gather(users.repeat(LIST_LENGTH)),
            "item": item_ids.gather(items.ravel()),
            "score": scores.ravel(),
        }
    )
    lists.write_csv(output_path, separator="\t", include_header=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
