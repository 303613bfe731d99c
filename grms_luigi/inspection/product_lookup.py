"""Finds a product of a finished run by its name."""

import polars as pl

from grms_luigi import model
from grms_luigi.errors import InputError
from grms_luigi.inspection.recommendations import RecommendationReader

MAX_LISTED_MATCHES = 20


def _fold_name(name: pl.Expr) -> pl.Expr:
    return name.str.normalize("NFC").str.to_lowercase().str.replace_all(r"\s+", " ").str.strip_chars()


def _match_names(products: pl.DataFrame, text: str) -> pl.DataFrame:
    """Return the products whose name is `text`, or else those whose name has all its words."""
    matches = products.filter(_fold_name(pl.col("name")) == _fold_name(pl.lit(text)))
    if len(matches) or not any(map(str.isalpha, text)):  # a number is an unknown id, and not a part of "Set of 12"
        return matches
    words = model.tokenize_names(pl.Series([text]))
    word_counts = model.tokenize_names(products["name"]).join(words, "token", "semi").group_by("item").len()
    return products[word_counts.filter(len=len(words))["item"].sort()]


def find_product_by_name(reader: RecommendationReader, text: str) -> tuple[str, str] | None:
    """Return the id and name of the product that `text` names. The variants of one item count as one match.

    Raises:
        InputError: `text` matches the names of several items.
    """
    variants = reader.context.variants
    matches = _match_names(variants.products.select("id", "name", "item"), text)
    if matches["item"].n_unique() > 1:
        lines = [f"  {item_id}\t{name!r}" for item_id, name, _ in matches.sort("id")[:MAX_LISTED_MATCHES].rows()]
        if len(matches) > MAX_LISTED_MATCHES:
            lines.append(f"  and {len(matches) - MAX_LISTED_MATCHES:,} more")
        raise InputError("\n".join([f"{text!r} matches {len(matches):,} products. Name one by its id:", *lines]))
    if len(matches) > 1:
        matches = variants.products[int(variants.representatives[matches["item"][0]])]
    return (matches["id"].item(), matches["name"].item()) if len(matches) else None
