"""Launches and pins in plain Python, as docs/products.md defines them. It imports nothing from `grms_luigi`."""

import math
import zlib
from collections import Counter, defaultdict

import polars as pl

from support.reference import SECONDS_PER_DAY, round_to_float32


def write_pins(rows, path="pins.csv"):
    """Write rows of item and position, and perhaps source_item, start_time and end_time. Return the setting."""
    names = ["item", "position", "source_item", "start_time", "end_time"]
    padded_rows = [[*row, *[None] * (len(names) - len(row))] for row in rows]
    pl.DataFrame(padded_rows, dict.fromkeys(names, pl.String), orient="row").write_csv(path)
    return {"pinned_items": path}


def insert_pins(skus, pins, shop):
    """Return `skus` with `pins`, which are the (position, sku) pairs that the list may show, and the pinned skus."""
    top_n = shop.settings.get("top_n", 20) or math.inf
    category_counts = Counter()
    parents = set()

    def try_admit(sku):
        category = shop.get_category(sku)
        is_full = category and category_counts[category] == shop.settings.get("per_category")
        if is_full or shop.get_parent(sku) in parents:
            return False
        category_counts[category] += 1
        parents.add(shop.get_parent(sku))
        return True

    sku_by_position = {}
    for position, sku in sorted(pins):
        free_position = max(position, max(sku_by_position, default=0) + 1)
        if free_position <= top_n and try_admit(sku):
            sku_by_position[free_position] = sku
    result = list(filter(try_admit, skus))
    for position, sku in sku_by_position.items():
        result.insert(position - 1, sku)
    return result[: shop.settings.get("top_n", 20) or None], set(sku_by_position.values())


def compute_novelty(reference):
    """Return each item's novelty. An item that the log lacks has 1."""
    ages = Counter()
    for basket in [*reference.user_purchases.values(), *reference.order_purchases.values()]:
        for item, entry in basket.items():
            ages[item] = max(ages[item], *entry.ages)
    buyers = reference.buyers
    mature_count = min(50, max(10, buyers.total() / len(buyers)))
    duration = min(90 * SECONDS_PER_DAY, max(ages.values()) / 2)
    novelty = {item: max(0, 1 - buyers[item] / mature_count) * max(0, 1 - ages[item] / duration) for item in ages}
    return defaultdict(lambda: 1, novelty)


def draw_fraction(list_id, item):
    mixed = (zlib.crc32(list_id.encode()) * 2**32 + zlib.crc32(item.encode())) * 0x9E3779B97F4A7C15 % 2**64
    return (mixed ^ mixed // 2**32) * 0x9E3779B97F4A7C15 % 2**64 // 2**32 / 2**32


def borrow_scores(list_id, rows, products, novelty, *, is_integer):
    """Return the scores that launched items borrow from `rows`. `products` maps an id to its category and boost."""
    launched = [item for item, (_, boost) in products.items() if boost > 1 and novelty[item]]

    def build_queue(weights):
        items = sorted(filter(weights.get, weights), key=lambda item: (-weights[item] * products[item][1], item))
        start = zlib.crc32(list_id.encode()) % max(1, len(items))
        return [
            (item, products[item][1] / 2 * weights[item])
            for item in items[start:] + items[:start]
            if not list_id or draw_fraction(list_id, item) < weights[item] * (1 - products[item][1] ** -2) / 2
        ]

    members = defaultdict(list)
    for item, (category, _) in products.items():
        members[category].append(item)
    queues = {
        category: build_queue({item: novelty[item] for item in launched if item in items})
        for category, items in members.items()
    }
    any_category = build_queue({item: min(novelty[peer] for peer in members[products[item][0]]) for item in launched})
    scores = {}
    for anchor, anchor_score in rows:
        if anchor not in launched and (queue := queues[products[anchor][0]] or any_category):
            item, share = queue.pop(0)
            score = math.ceil(anchor_score * share) if is_integer else round_to_float32(anchor_score * share)
            scores[item] = max(score, scores.get(item, 0))
    return scores
