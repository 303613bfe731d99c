"""On how many lists of each table a run put its boosted and pinned products."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import polars as pl

from grms_luigi.inspection.recommendations import RecommendationReader, ScoredItem
from grms_luigi.report.quality import find_table_summary

MAX_SHOWN_PRODUCTS = 500  # a product table may boost a whole catalogue
DESCRIPTION_FORMATS = {  # by Save task
    "SaveToDB": "{count:,} of {total:,} personal lists",
    "SaveSimilarItems": "{count:,} of {total:,} product pages",
    "SaveBestSellers": "the best sellers",
    "SaveBuyAgain": "{count:,} of {total:,} buy-again lists",
    "SaveCategories": "{count:,} of {total:,} category lists",
}


class Exposure(NamedTuple):
    item: ScoredItem
    descriptions: list[str]  # one for each table that holds the product


def list_exposures(reader: RecommendationReader) -> tuple[list[Exposure], int]:
    """Return the products that are on the most lists, and the number of those omitted."""
    total_counts = Counter[str]()
    descriptions = defaultdict[str, list[str]](list)
    for task_name, description_format in DESCRIPTION_FORMATS.items():
        summary = reader.summary if task_name == "SaveToDB" else find_table_summary(reader.summary, task_name)
        statistics: Mapping[str, Any] = summary.list_statistics if summary else {}
        for item_id, count in statistics.get("exposure", {}).items():
            total_counts[item_id] += count
            if count:
                descriptions[item_id].append(description_format.format(count=count, total=statistics["lists"]))
    shown_ids = [item_id for item_id, _ in total_counts.most_common(MAX_SHOWN_PRODUCTS)]
    names = dict(reader.context.variants.products.filter(pl.col("id").is_in(shown_ids)).select("id", "name").rows())
    exposures = [Exposure(ScoredItem(item_id, names.get(item_id), 0), descriptions[item_id]) for item_id in shown_ids]
    return exposures, len(total_counts) - len(shown_ids)
