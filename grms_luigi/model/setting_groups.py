"""The model's settings. Each field is a flag, a Luigi parameter and a config key."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from grms_luigi.config.fields import (
    SettingComparison,
    SettingEffect,
    SettingGroup,
    build_choice_parser,
    build_number_parser,
    build_optional_parser,
    define_setting,
    parse_boolean,
    parse_days,
)
from grms_luigi.databases.url import extract_password
from grms_luigi.errors import SettingError
from grms_luigi.ingestion.settings import parse_value_mapping
from grms_luigi.model.similarity.measures import MEASURES, BasketType, ResolvedSimilarity

SECONDS_PER_DAY = 86_400
ORDER_L2_PENALTY_FACTOR = 5  # one customer's orders are correlated, so each order is weaker evidence
MAX_REGRESSION_NEIGHBOURS = 2000  # the cost per item is quadratic in the neighbour count

_define_ranking = partial(define_setting, effect=SettingEffect.RANKING)
_define_filter = partial(define_setting, effect=SettingEffect.FILTER)
_define_table = partial(_define_filter, None, comparison=SettingComparison.PRESENCE)
_define_id_list = partial(_define_table, build_optional_parser(str))
_parse_count = build_number_parser(int, 0)
_parse_exponent = build_number_parser(float, 0, 2)


@dataclass(frozen=True)
class InteractionFilter(SettingGroup):
    """Selects the interactions that the model is built from."""

    max_basket: int | None = _define_filter(
        None, build_optional_parser(build_number_parser(int, 1)), "leave out users with more items than this"
    )
    history: float | None = _define_filter(None, parse_days, "use only purchases from this many last days")
    exclude_users: str | None = _define_id_list("a file or query of customers to leave out of everything")


@dataclass(frozen=True)
class WeightingSettings(SettingGroup):
    """Defines weight = size(count) × ½ ^ (age / half-life), for each purchase."""

    weight: str = _define_ranking(
        "binary", build_choice_parser("binary", "count", "log"), "a purchase's weight: binary, count or log"
    )
    half_life: float | None = _define_ranking(None, parse_days, "days after which a purchase's weight halves")


@dataclass(frozen=True)
class SimilaritySettings(SettingGroup):
    similarity: str = _define_ranking("auto", build_choice_parser(*MEASURES), "one of " + ", ".join(MEASURES))
    alpha: float = _define_ranking(0.6, _parse_exponent, "walk, blend: how much a popular owned item is damped")
    beta: float = _define_ranking(0.3, _parse_exponent, "walk, blend: how much a popular candidate is damped")
    gamma: float | None = _define_ranking(
        None, _parse_exponent, "walk, ridge, blend: how much a large basket is damped"
    )
    shrink: float | None = _define_ranking(
        None, build_number_parser(float, 1), "ridge, blend, auto: the L2 penalty, in buyers"
    )
    neighbours: int = _define_ranking(
        0, _parse_count, "most similar other items kept per item; 0 leaves it to the measure"
    )
    min_support: int = _define_ranking(
        1, build_number_parser(int, 1), "least number of shared buyers for a pair to count"
    )
    basket: str | None = _define_filter(
        None,
        build_choice_parser("user", "order", "auto"),
        "count pairs per user, per order, or auto: per order if there are any",
    )

    @classmethod
    def from_resolved(cls, similarity: ResolvedSimilarity) -> Self:
        return cls(**similarity.to_json())

    def resolve_similarity(
        self, *, has_timestamps: bool, has_users: bool, has_orders: bool, item_to_item: bool = False
    ) -> ResolvedSimilarity:
        """Return the measure and its hyperparameters, with "auto" and every unset value resolved for a log."""
        name = self.similarity
        if name == "auto" and not has_timestamps:
            name = "cosine" if item_to_item else "count"
        measure = MEASURES[name]
        if measure.is_regression and self.neighbours > MAX_REGRESSION_NEIGHBOURS:
            raise SettingError(
                f"neighbours={self.neighbours} exceeds the limit of {MAX_REGRESSION_NEIGHBOURS:,} "
                f"for similarity={name}. Lower neighbours, or choose another similarity."
            )

        requested_basket = self.basket or ("auto" if item_to_item else "user")
        group_by_order = has_orders and (requested_basket != "user" or not has_users)
        default_l2_penalty = measure.l2_penalty * (ORDER_L2_PENALTY_FACTOR if group_by_order else 1)
        return ResolvedSimilarity(
            name=name,
            alpha=self.alpha,
            beta=self.beta,
            gamma=self.gamma if measure.weights_baskets and self.gamma is not None else measure.gamma,
            l2_penalty=(self.shrink or default_l2_penalty) if measure.is_regression else 0.0,
            max_neighbours=self.neighbours or measure.max_neighbours,
            min_support=self.min_support,
            basket_type=BasketType.ORDER if group_by_order else BasketType.USER,
        )

    def reduce_to_counting(self) -> SimilaritySettings:
        """Drop the settings that do not affect step 2, so that its output serves every measure of plain counts."""
        if self.neighbours or MEASURES[self.similarity].weights_baskets:
            return self
        return SimilaritySettings("count", min_support=self.min_support, basket=self.basket)


@dataclass(frozen=True)
class RankingSettings(SettingGroup):
    top_n: int = _define_ranking(20, _parse_count, "rows per user; 0 keeps all")
    per_category: int = _define_ranking(0, _parse_count, "most rows of one category on a list; 0 sets no limit")
    rerank: str = _define_ranking(
        "auto",
        build_choice_parser("auto", "on", "off"),
        "reorder lists with a model fitted on the log; auto does so as far as it wins",
        comparison=SettingComparison.IGNORED,
    )


@dataclass(frozen=True)
class PinSettings(SettingGroup):
    pinned_items: str | None = _define_ranking(
        None,
        build_optional_parser(str),
        "a file or query of items, each with the position to show it at",
        comparison=SettingComparison.PRESENCE,
    )


@dataclass(frozen=True)
class OutputSettings(PinSettings):
    fill: str = _define_ranking(
        "none", build_choice_parser("none", "popular"), "popular pads short lists with best sellers at score 0"
    )
    explain: bool = _define_ranking(
        False,
        parse_boolean,
        "add `because`, the bought item that adds most to each score",
        comparison=SettingComparison.IGNORED,
    )


def _parse_product_codes(text: str) -> str:
    mapping = parse_value_mapping(text)
    if not mapping or "" in mapping or not set(mapping.values()) <= {"yes", "no"}:
        raise ValueError("a list of VALUE=yes, VALUE=no or COLUMN:VALUE=yes, with commas between")
    return text


def _define_product_column(contents: str) -> Any:
    description = f"the product table's {contents} (default: found from the table)"
    return _define_filter(None, str, description, comparison=SettingComparison.IGNORED)


@dataclass(frozen=True)
class ProductColumnSettings(SettingGroup):
    """Assigns the roles of the product table's columns."""

    product_id_column: str | None = _define_product_column("column of the log's item ids")
    product_name_column: str | None = _define_product_column("column of names")
    product_parent_column: str | None = _define_product_column("column of each variant's parent")
    product_variants_column: str | None = _define_product_column("column of a parent's variants, as sku=A|sku=B")
    product_category_column: str | None = _define_product_column("column of categories")
    product_price_column: str | None = _define_product_column("column of prices")
    product_brand_column: str | None = _define_product_column("column of brands")
    product_stock_column: str | None = _define_product_column("columns of quantities in stock")
    product_available_column: str | None = _define_product_column("columns that say yes if a product is in stock")
    product_status_column: str | None = _define_product_column("columns that say yes if a product is published")
    product_discontinued_column: str | None = _define_product_column("columns that say yes if a product is withdrawn")
    product_backorders_column: str | None = _define_product_column("columns that say yes if back orders are taken")
    product_tracker_column: str | None = _define_product_column("column that is empty or no if stock is not tracked")
    product_option_column: str | None = _define_product_column("columns of a variant's options, such as its size")
    product_boost_column: str | None = _define_product_column("column of boosts")
    product_codes: str | None = _define_filter(
        None,
        _parse_product_codes,
        "what the product table's codes mean, such as status:1=yes,status:2=no",
        comparison=SettingComparison.IGNORED,
    )


@dataclass(frozen=True)
class CandidateSettings(ProductColumnSettings):
    """Selects the items that may be recommended, and to whom."""

    products: str | None = _define_table(
        build_optional_parser(extract_password), "the product table: a file, or a database URL"
    )
    products_query: str | None = _define_filter(
        None, str, "a SELECT that returns the products, when they are in a database", comparison=SettingComparison.QUERY
    )
    keep_fees: bool = _define_filter(False, parse_boolean, "let postage, discounts and the like be recommended")
    sold_within: float | None = _define_filter(None, parse_days, "recommend only items sold in this many last days")
    only_items: str | None = _define_id_list("a file or query of the only items that may be recommended")
    exclude_items: str | None = _define_id_list("a file or query of items never to recommend")
    repeat_items: str | None = _define_id_list("all, or a file or query of items to recommend again")
    exclude_pairs: str | None = _define_id_list("a file or query of users, each with an item not to offer")

    @property
    def repeats_all(self) -> bool:
        return (self.repeat_items or "").lower() == "all"

    @property
    def restricts_candidates(self) -> bool:
        """Whether items other than fees may be excluded."""
        return bool(self.products or self.sold_within or self.only_items or self.exclude_items)
