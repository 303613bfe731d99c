"""A prior for what is selling now, which is the same for every user.

popularity(j) = prior_weight × forecast(j)
"""

from typing import override

from grms_luigi.model.catalogue import Catalogue
from grms_luigi.model.popularity_forecast import PopularityForecast
from grms_luigi.model.terms.score_term import ScoreTerm, TermArrays

POPULARITY_LABEL = "selling well now"
BASE_PRIOR_WEIGHT = 0.25
SPARSE_PRIOR_GAIN = 6  # over the squared mean support: sparse co-occurrence relies more on the forecast
ITEM_TO_ITEM_FACTOR = 0.12  # keeps the same best sellers from filling every list of similar items


class PopularityTerm(ScoreTerm):
    @override
    def build_arrays(self, catalogue: Catalogue, forecast: PopularityForecast) -> TermArrays:
        prior_weight = BASE_PRIOR_WEIGHT + SPARSE_PRIOR_GAIN / forecast.mean_support**2
        prior = forecast.compute_popularity() * prior_weight
        return TermArrays(POPULARITY_LABEL, item_prior=prior, item_to_item_factor=ITEM_TO_ITEM_FACTOR)
