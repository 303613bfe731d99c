"""The score of an item that the user purchased and may be offered again.

repurchase(user, j) = strength(user, j) × scale × (smoothed forecast share) ^ exponent
                      × (repurchase rate / smoothed historical share) ^ exponent
"""

from typing import override

from grms_luigi.model.catalogue import Catalogue
from grms_luigi.model.popularity_forecast import SCORE_SCALE, PopularityForecast
from grms_luigi.model.terms.score_term import ScoreTerm, TermArrays
from grms_luigi.model.user_vectors import InteractionState

REPURCHASE_LABEL = "having bought it before"
REPURCHASE_SCALE = 0.04
FORECAST_SMOOTHING = 0.5
FORECAST_EXPONENT = 0.7
HISTORY_SMOOTHING = 0.5
RATE_EXPONENT = 0.5
MEAN_RATE_PSEUDOCOUNT = 1
RATE_PRIOR_BUYERS = 10  # an item's rate is smoothed with this many buyers at the shop's mean rate


class RepurchaseTerm(ScoreTerm):
    @override
    def build_arrays(self, catalogue: Catalogue, forecast: PopularityForecast) -> TermArrays:
        repurchases = catalogue.items["repurchases"].to_numpy()
        buyers = forecast.historical_share * forecast.mean_support
        mean_rate = (repurchases.sum() + MEAN_RATE_PSEUDOCOUNT) / (buyers.sum() + MEAN_RATE_PSEUDOCOUNT)
        repurchase_rate = (repurchases + RATE_PRIOR_BUYERS * mean_rate) / (buyers + RATE_PRIOR_BUYERS)
        demand_factor = (forecast.forecast_share + FORECAST_SMOOTHING) ** FORECAST_EXPONENT
        rate_factor = (repurchase_rate / (forecast.historical_share + HISTORY_SMOOTHING)) ** RATE_EXPONENT
        weights = SCORE_SCALE * REPURCHASE_SCALE * demand_factor * rate_factor
        return TermArrays(REPURCHASE_LABEL, self_weights=weights, self_state=InteractionState.PURCHASED)
