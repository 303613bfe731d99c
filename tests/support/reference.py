"""The recommender in plain Python, as docs/algorithm.md defines it: slow, and simple enough to trust.

It imports nothing from `grms_luigi`, and repeats every constant, so that a fault there cannot cancel out.
"""

import math
import struct
from collections import Counter, defaultdict
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from itertools import permutations
from typing import NamedTuple

SECONDS_PER_DAY = 86_400
WINDOW_SECONDS = 30 * SECONDS_PER_DAY
HALF_LIFE_PERIODS = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 4, math.inf)
EVENT_WEIGHTS = {"view": 1, "cart": 3, "favourite": 3}


class Row(NamedTuple):
    user: str | None
    item: str
    count: float = 1
    time: int = 0
    order: str | None = None


class Event(NamedTuple):
    user: str | None
    item: str
    count: float
    time: int
    order: str | None
    event: str


class Product(NamedTuple):
    """A row of a product table. The name is ASCII words between spaces."""

    sku: str
    name: str | None = None
    category: str | None = None
    price: float | None = None


class Entry(NamedTuple):
    """The sum of a basket's events of one item. Both numbers are 0 for a returned item."""

    count: float
    browse_weight: int
    ages: list[int]


class Regression(NamedTuple):
    gamma: float
    neighbours: int
    l2_penalty: float
    walk_share: float
    popularity_exponent: float


REGRESSIONS = {
    "ridge": Regression(gamma=0.5, neighbours=100, l2_penalty=200, walk_share=0, popularity_exponent=0.3),
    "blend": Regression(gamma=0.8, neighbours=300, l2_penalty=70, walk_share=0.06, popularity_exponent=0.3),
    "auto": Regression(gamma=0.5, neighbours=100, l2_penalty=200, walk_share=0.01, popularity_exponent=0.1),
}


def compute_llr(c, a, b, n):
    """Return the G statistic of the contingency table, for a positive association."""
    if c * n <= a * b:
        return 0
    cells = [(c, a * b), (a - c, a * (n - b)), (b - c, (n - a) * b), (n - a - b + c, (n - a) * (n - b))]
    return 2 * sum(observed * math.log(observed * n / margins) for observed, margins in cells if observed)


MEASURES = {
    "count": lambda c, a, b, n: c,
    "cosine": lambda c, a, b, n: c / math.sqrt(a * b),
    "jaccard": lambda c, a, b, n: c / (a + b - c),
    "confidence": lambda c, a, b, n: c / a,
    "lift": lambda c, a, b, n: n * c / (a * b),
    "euclidean": lambda c, a, b, n: 1 / (1 + math.sqrt(a + b - 2 * c)),
    "llr": compute_llr,
    "walk": lambda c, a, b, n: c / (a**0.6 * b**0.3),
}


def round_to_float32(value):
    return value if value == int(value) else struct.unpack("f", struct.pack("f", value))[0]


def aggregate_events(events, end_time):
    trades = [event for event in events if event.event == "purchase"]
    if not trades:
        browse_weight = sum(EVENT_WEIGHTS[event.event] for event in events)
        return Entry(0, browse_weight, [max(0, end_time - event.time) for event in events])
    count = max(0, round(sum(event.count for event in trades), 9))
    return Entry(count, 0, [max(0, end_time - event.time) for event in trades if event.count > 0])


def compute_end_time(trades):
    """Return the last time, or the last before a long gap that at most 100 customers follow."""
    last_times = {}
    for event in sorted(trades, key=lambda event: event.time):
        last_times[event.user or ("guest", event.order or event.time)] = event.time
    times = sorted(last_times.values(), reverse=True)
    end_times = times[:1] or [0]
    for late_count, (later, time, earlier) in enumerate(zip(times[:100], times[1:], times[13:], strict=False), 1):
        if later - time > max(SECONDS_PER_DAY, late_count * (time - earlier)):
            end_times.append(time)
    return min(end_times)


def limit_orders(orders):
    """Keep a user's newest 30 orders in each 30 days of age, and of those the newest 5 lines of each item."""
    order_ages = {key: max(max(entry.ages) for entry in basket.values()) for key, basket in orders.items()}
    counts = Counter()
    lines = []
    for (order, user), age in sorted(order_ages.items(), key=lambda pair: (pair[1], pair[0][0])):
        customer = user or ("guest", order)
        counts[customer, age // WINDOW_SECONDS] += 1
        if counts[customer, age // WINDOW_SECONDS] <= 30:
            lines += [(max(entry.ages), order, item, user, customer) for item, entry in orders[order, user].items()]
    kept = defaultdict(dict)
    for age, order, item, user, customer in sorted(lines, key=lambda line: line[:2]):
        counts[customer, item, age // WINDOW_SECONDS] += 1
        if counts[customer, item, age // WINDOW_SECONDS] <= 5:
            kept[customer, order][item] = orders[order, user][item]
    return dict(kept)


def select_purchases(baskets):
    """Return the purchased entries of each basket that has any."""
    purchases = {key: {item: entry for item, entry in baskets[key].items() if entry.count} for key in baskets}
    return {key: basket for key, basket in purchases.items() if basket}


def count_support(purchases):
    return Counter(item for basket in purchases.values() for item in basket)


def compute_name_affinities(products, sold_items):
    """Return each product's affinity to every sold item with a similar name. It ignores the limit of 100."""
    words = {product: set((product.name or "").lower().split()) for product in products}
    named = [word_set for word_set in words.values() if word_set]
    words = {product: word_set - set.intersection(*named) for product, word_set in words.items()}
    frequencies = Counter(word for word_set in words.values() for word in word_set)
    named_count = sum(map(bool, words.values()))
    squares = {word: (1 + math.log(named_count / frequency)) ** 2 for word, frequency in frequencies.items()}
    affinities = {product: {} for product in products}
    for product, other in permutations(products, 2):
        if other.sku in sold_items and (shared_words := words[product] & words[other]):
            norms = math.sqrt(sum(map(squares.get, words[product])) * sum(map(squares.get, words[other])))
            cosine = sum(map(squares.get, shared_words)) / norms
            if product.category and other.category and product.category != other.category:
                cosine /= 2
            prices = (product.price, other.price)
            price_ratio = min(prices) / max(prices) if all(prices) else 0.5
            if cosine >= 0.15:
                affinities[product][other.sku] = cosine**2 * (1 + 2 * price_ratio**2)
    return affinities


class Forecast:
    """`future` and `past` are each item's forecast and all-time share, with a mean of 1 over the sold items."""

    def __init__(self, purchases):
        """The first element of each key of `purchases` is the customer."""
        first_ages = [(key[0], item, max(entry.ages)) for key in purchases for item, entry in purchases[key].items()]
        ages_by_window = defaultdict(list)
        for customer, _, age in first_ages:
            ages_by_window[customer, age // (30 * SECONDS_PER_DAY)].append(age)
        sorted_ages = sorted(age for window_ages in ages_by_window.values() for age in sorted(window_ages)[:200])
        self.period = (sorted_ages[math.ceil(len(sorted_ages) / 10) - 1] // 3600 + 1) * 3600
        ages = [(customer, item, min(64 * age // self.period, 4095) / 64) for customer, item, age in first_ages]
        pair_counts = Counter((customer, int(age)) for customer, _, age in ages)
        max_pair_count = max(50, 0.005 * (len(ages) / 10))
        self.ages = [
            (item, age, min(1, math.ceil(256 * max_pair_count / pair_counts[customer, int(age)]) / 256))
            for customer, item, age in ages
        ]
        self.support = count_support(purchases)
        self.mean_support = self.support.total() / len(self.support)
        self.past = Counter({item: count / self.mean_support for item, count in self.support.items()})
        self.future = Counter()
        shares = Counter()
        for proportion, half_life in reversed(list(zip(self.fit_mixture(), HALF_LIFE_PERIODS, strict=True))):
            evidence = self.compute_evidence(half_life)
            own_shares = self.compute_shares(half_life, periods_ago=0)
            for item in self.support:
                shares[item] = evidence * own_shares[item] + (1 - evidence) * shares[item]
                self.future[item] += proportion * shares[item] * len(self.support)

    def compute_evidence(self, half_life):
        """Return the decayed count over half of what the last period's pairs would give at a steady rate, up to 1."""
        if half_life == math.inf:
            return 1
        mean_decay = half_life / math.log(2) * (1 - 0.5 ** (1 / half_life))
        steady_count = mean_decay * sum(weight for _, age, weight in self.ages if age < 1)
        return min(1, sum(weight * 0.5 ** (age / half_life) for _, age, weight in self.ages) / (steady_count / 2))

    def compute_shares(self, half_life, periods_ago):
        sums = Counter()
        for item, age, weight in self.ages:
            if age >= periods_ago:
                sums[item] += weight * round(2**30 * 0.5 ** ((age - periods_ago) / half_life))
        total = sums.total() or 1
        return Counter({item: value / total for item, value in sums.items()})

    def fit_mixture(self):
        predictions = [self.compute_shares(half_life, periods_ago=1) for half_life in HALF_LIFE_PERIODS]
        observed = Counter()
        for item, age, weight in self.ages:
            if age < 1 and predictions[-1][item]:
                observed[item] += weight
        if not observed:
            return [0] * 7 + [1]
        mixture = [1 / 8] * 8
        for _ in range(50):
            components = list(zip(mixture, predictions, strict=True))
            mixed = {item: sum(proportion * shares[item] for proportion, shares in components) for item in observed}
            mixture = [
                proportion * sum(shares[item] * observed[item] / mixed[item] for item in observed) / observed.total()
                for proportion, shares in components
            ]
        return mixture

    def compute_trend(self, item):
        future = self.future[item]
        exponent = min(1.2 + 5 / self.mean_support, 1.9)
        return ((future + 0.7) / (self.past[item] + 0.5)) ** exponent * future / (future + 0.015)

    def compute_decayed_count(self, count, ages):
        """Return `count` times the mean of 1 / √(1 + 2 × age in periods), between the two extreme ages."""
        return 2 * count / (math.sqrt(1 + 2 * min(ages) / self.period) + math.sqrt(1 + 2 * max(ages) / self.period))


@dataclass
class ReferenceRecommender:
    """The keyword fields are GRMS's settings, with lists of ids in place of files."""

    rows: list
    _: KW_ONLY
    item_to_item: bool = False
    similarity: str = "count"
    top_n: int = 20
    fill: str = "none"
    weight: str = "binary"
    half_life: float | None = None
    neighbours: int = 0
    shrink: float | None = None
    min_support: int = 1
    basket: str | None = None
    max_basket: int | None = None
    history: float | None = None
    sold_within: float | None = None
    only_items: list | None = None
    exclude_items: list | tuple = ()
    repeat_items: list | tuple | str = ()

    def __post_init__(self):
        events = [row if isinstance(row, Event) else Event(*Row(*row), "purchase") for row in self.rows]
        self.events = [event for event in events if event.count]
        trades = [event for event in self.events if event.event == "purchase"]
        self.end_time = compute_end_time(trades)
        self.is_auto = self.similarity == "auto"
        requested_basket = self.basket or ("order" if self.item_to_item else "user")
        self.group_by_order = requested_basket == "order" and any(event.order for event in trades)

        self.user_baskets = self.build_baskets(self.events, ["user"])
        self.user_purchases = select_purchases(self.user_baskets)
        self.order_purchases = limit_orders(select_purchases(self.build_baskets(trades, ["order", "user"])))
        self.basket_purchases = self.order_purchases if self.group_by_order else self.user_purchases
        self.buyers = count_support(self.user_purchases)
        self.support = count_support(self.basket_purchases)

        self.allowed = {event.item for event in self.events}.difference(self.exclude_items)
        if self.only_items is not None:
            self.allowed.intersection_update(self.only_items)
        if self.sold_within:
            min_time = self.end_time - self.sold_within * SECONDS_PER_DAY
            self.allowed &= {event.item for event in trades if event.count > 0 and event.time >= min_time}

    def build_baskets(self, events, key_fields):
        max_age = (self.history or math.inf) * SECONDS_PER_DAY
        groups = defaultdict(lambda: defaultdict(list))
        for event in events:
            key = tuple(getattr(event, field) for field in key_fields)
            if key[0] is not None and self.end_time - event.time <= max_age:
                groups[key][event.item].append(event)
        baskets = {}
        for key, events_by_item in sorted(groups.items(), key=lambda group: group[0][0]):
            basket = {item: aggregate_events(group, self.end_time) for item, group in events_by_item.items()}
            size = sum(entry.count > 0 for entry in basket.values())
            has_browsed = any(entry.browse_weight for entry in basket.values())
            if (size or has_browsed) and size <= (self.max_basket or math.inf):
                baskets[key] = basket
        return baskets

    def select_best(self, scores, max_count):
        """Return (item, score) pairs by descending score, then by more buyers, then by id."""
        items = sorted(scores, key=lambda item: (-round_to_float32(scores[item]), -self.buyers[item], item))
        return [(item, scores[item]) for item in items[: max_count or None]]

    def count_pairs(self, gamma):
        """Return each pair's weighted co-occurrence: for all pairs, and for those that reach min-support."""
        weights = defaultdict(list)
        for basket in self.basket_purchases.values():
            for pair in permutations(basket, 2):
                weights[pair].append(len(basket) ** -gamma)
        supported = defaultdict(dict)
        for (item, other), values in weights.items():
            if len(values) >= self.min_support:
                supported[item][other] = sum(values)
        return {pair: sum(values) for pair, values in weights.items()}, supported

    @cached_property
    def matrix(self):
        """matrix[source][target], without the diagonal."""
        if self.similarity in REGRESSIONS:
            return self.solve_regressions(REGRESSIONS[self.similarity])
        measure = MEASURES[self.similarity]
        _, pairs = self.count_pairs(gamma=0.8 if self.similarity == "walk" else 0)
        matrix = defaultdict(dict)
        for source, targets in pairs.items():
            row = {}
            for target, shared in targets.items():
                value = measure(shared, self.support[source], self.support[target], len(self.basket_purchases))
                if value > 0:
                    row[target] = round_to_float32(value)
            matrix[source] = dict(self.select_best(row, self.neighbours))
        return matrix

    def solve_regressions(self, regression):
        support = self.support
        l2_penalty = self.shrink or regression.l2_penalty * (5 if self.group_by_order else 1)
        popularity_exponent = 0.4 if self.group_by_order else regression.popularity_exponent
        diagonal = Counter()
        for basket in self.basket_purchases.values():
            diagonal.update(dict.fromkeys(basket, len(basket) ** -regression.gamma))
        scale = support.total() / diagonal.total()
        all_pairs, supported_pairs = self.count_pairs(regression.gamma)
        gram = defaultdict(float, {(item, item): scale * value + l2_penalty for item, value in diagonal.items()})
        for (item, other), shared in all_pairs.items():
            if scale * shared >= 0.01 * math.sqrt((support[item] + l2_penalty) * (support[other] + l2_penalty)):
                gram[item, other] = scale * shared

        matrix = defaultdict(dict)
        for target, sources in supported_pairs.items():
            shared = {source: scale * value for source, value in sources.items()}
            closeness = {source: shared[source] / support[source] ** popularity_exponent for source in shared}
            weights = {source: 0 for source, _ in self.select_best(closeness, self.neighbours or regression.neighbours)}
            for _ in range(4):  # Gauss-Seidel sweeps
                for source in weights:
                    explained = sum(gram[source, other] * weights[other] for other in weights if other != source)
                    weights[source] = max(0, (shared[source] - explained) / gram[source, source])
            for source, weight in weights.items():
                walk = MEASURES["walk"](shared[source], support[source], support[target], None)
                value = weight + regression.walk_share * walk
                if self.is_auto:
                    value *= self.trend_forecast.compute_trend(target)
                if value > (0.4 / l2_penalty if self.is_auto else 0):
                    matrix[source][target] = value
        return matrix

    @cached_property
    def trend_forecast(self):
        candidates = (self.user_purchases, self.order_purchases)
        return Forecast(max(candidates, key=lambda purchases: count_support(purchases).total()))

    @cached_property
    def forecast(self):
        return Forecast(self.basket_purchases if self.item_to_item else self.user_purchases)

    @cached_property
    def popularity(self):
        if not self.is_auto:
            return self.buyers
        sold_items = self.forecast.support
        return {item: max(1e6 * self.forecast.future[item] / len(sold_items), 1e-6) for item in sold_items}

    @cached_property
    def prior(self):
        if not self.is_auto:
            return {}
        prior_weight = (0.25 + 6 / self.forecast.mean_support**2) * (0.12 if self.item_to_item else 1)
        return {item: prior_weight * value for item, value in self.popularity.items()}

    @cached_property
    def repurchases(self):
        counts = Counter()
        for basket in self.user_purchases.values():
            counts.update({item: min(len(entry.ages) - 1, 10) for item, entry in basket.items()})
        return counts

    def is_repeatable(self, item, entry):
        return entry.count > 0 and (self.repeat_items == "all" or item in self.repeat_items)

    def compute_browse_strength(self, entry):
        return math.sqrt(self.forecast.compute_decayed_count(entry.browse_weight, entry.ages))

    def compute_self_score(self, item, entry):
        forecast = self.forecast
        smoothed_future = forecast.future[item] + 0.5
        if entry.browse_weight:
            weight = 4e5 * (smoothed_future / len(forecast.support)) ** 0.25
            return min(self.compute_browse_strength(entry) * weight, 1e8)
        mean_rate = (self.repurchases.total() + 1) / (forecast.support.total() + 1)
        rate = (self.repurchases[item] + 10 * mean_rate) / (forecast.support[item] + 10)
        strength = forecast.compute_decayed_count(len(entry.ages), entry.ages)
        return min(strength * 4e4 * smoothed_future**0.7 * math.sqrt(rate / (forecast.past[item] + 0.5)), 1e8)

    def compute_weights(self, basket):
        purchases = {item: entry for item, entry in basket.items() if entry.count}
        weights = {}
        for item, entry in purchases.items():
            weights[item] = {"binary": 1, "count": entry.count, "log": math.log1p(entry.count)}[self.weight]
            if self.half_life:
                half_life_seconds = self.half_life * SECONDS_PER_DAY
                inactive_half_lives = min(min(other.ages) for other in purchases.values()) / half_life_seconds
                half_lives = min(entry.ages) / half_life_seconds - max(0, inactive_half_lives - 50)
                weights[item] /= 2 ** min(half_lives, 100)
            elif self.is_auto:
                weights[item] /= math.sqrt(1 + 2 * min(entry.ages) / self.forecast.period)
        if not self.is_auto:
            return weights
        for item, entry in basket.items():
            if entry.browse_weight:
                weights[item] = 0.3 * self.compute_browse_strength(entry)
        total = sum(weights.values())
        return {item: 1e6 * weight / total for item, weight in weights.items()}

    def rank_items(self, parts_by_item, excluded_items, fill="none"):
        """Return the best candidates, given the parts of their scores other than the prior."""
        scores = {}
        if self.top_n and self.is_auto:
            scores = {item: math.ceil(value) for item, value in self.prior.items()}
        elif self.top_n and fill == "popular":
            scores = dict.fromkeys(self.buyers, 0)
        for item, parts in parts_by_item.items():
            score = sum(parts) + self.prior.get(item, 0)
            scores[item] = math.ceil(score) if self.is_auto else round_to_float32(score)
        return self.select_allowed({item: score for item, score in scores.items() if item not in excluded_items})

    def select_allowed(self, scores):
        return self.select_best({item: score for item, score in scores.items() if item in self.allowed}, self.top_n)

    def compute_lists(self):
        """Return rows of user, item, score and `because`: by user, and best first."""
        rows = []
        for (user,), basket in self.user_baskets.items():
            contributions = defaultdict(dict)
            for source, weight in self.compute_weights(basket).items():
                for target, value in self.matrix[source].items():
                    contributions[target][source] = weight * value
            parts_by_item = {item: list(parts.values()) for item, parts in contributions.items()}
            excluded_items = set()
            for item, entry in basket.items():
                if not entry.browse_weight and not self.is_repeatable(item, entry):
                    excluded_items.add(item)
                elif self.is_auto:
                    parts_by_item.setdefault(item, []).append(self.compute_self_score(item, entry))
            for item, score in self.rank_items(parts_by_item, excluded_items, self.fill):
                sort_keys = [(-part, -self.buyers[source], source) for source, part in contributions[item].items()]
                because = min(sort_keys)[-1] if sort_keys else None
                min_lift = min(140, sum(prior > 0 for prior in self.prior.values()) / 12)
                if because and 1e6 * self.matrix[because][item] < min_lift * self.prior.get(item, 0):
                    because = None
                rows.append((user, item, score, because))
        return rows

    def compute_best_sellers(self):
        return self.select_allowed({item: math.ceil(value) for item, value in self.popularity.items()})

    def compute_similar_items(self):
        """Return rows of item, similar item and score. Requires `item_to_item=True`."""
        weight = 1e6 if self.is_auto else 1
        rows = []
        for item in sorted(self.buyers | self.support):
            parts_by_item = {other: [weight * value] for other, value in self.matrix[item].items()}
            rows += [(item, *row) for row in self.rank_items(parts_by_item, excluded_items={item})]
        return rows

    def compute_product_pages(self, products):
        """Return what `compute_similar_items` does under `auto` with a product table. Requires a positive top-n."""
        mean_popularity = sum(self.popularity.values()) / len(self.popularity)
        rows = []
        for product, affinities in sorted(compute_name_affinities(products, self.popularity).items()):
            item = product.sku
            fade = 50 / (50 + self.support[item])
            scores = Counter({target: 1e6 * value for target, value in self.matrix[item].items()})
            for neighbour, affinity in affinities.items():
                demand = (self.popularity[neighbour] / mean_popularity) ** 0.25
                share = fade * demand * affinity / (sum(affinities.values()) + 15)
                scores[neighbour] += 1e6 * share
                for target, value in self.matrix[neighbour].items():
                    scores[target] += 1e6 * min(14 * share, fade * 100 / self.support[neighbour]) * value

            best_sellers = self.prior.keys() & self.allowed
            siblings = {other.sku for other in products if product.category and other.category == product.category}
            scored_items = scores.keys() | (best_sellers & siblings or best_sellers)
            page = {other: math.ceil(scores[other] + self.prior[other]) for other in scored_items - {item}}
            remaining = {other: math.ceil(self.prior[other]) for other in best_sellers - scored_items - {item}}
            page_rows = self.select_allowed(page) + [(other, 0) for other, _ in self.select_allowed(remaining)]
            rows += [(item, *row) for row in page_rows[: self.top_n]]
        return rows

    def compute_repurchase_lists(self):
        """Return rows of user, item and score. Requires `similarity="auto"`."""
        rows = []
        for (user,), basket in self.user_baskets.items():
            purchases = {item: entry for item, entry in basket.items() if entry.count}
            scores = {item: math.ceil(self.compute_self_score(item, entry)) for item, entry in purchases.items()}
            rows += [(user, *row) for row in self.select_allowed(scores)]
        return rows
