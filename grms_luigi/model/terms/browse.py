"""The score of an item that the user browsed and did not purchase.

browse(user, j) = strength(user, j) × scale × (smoothed forecast) ^ exponent
"""

from typing import override

from grms_luigi.model.catalogue import Catalogue
from grms_luigi.model.popularity_forecast import SCORE_SCALE, PopularityForecast
from grms_luigi.model.terms.score_term import ScoreTerm, TermArrays
from grms_luigi.model.user_vectors import InteractionState

BROWSE_LABEL = "having looked at it"
BROWSE_SCALE = 0.4
FORECAST_SMOOTHING = 0.5
FORECAST_EXPONENT = 0.25


class BrowseTerm(ScoreTerm):
    @override
    def build_arrays(self, catalogue: Catalogue, forecast: PopularityForecast) -> TermArrays:
        smoothed_forecast = (forecast.forecast_share + FORECAST_SMOOTHING) / forecast.sold_item_count
        weights = SCORE_SCALE * BROWSE_SCALE * smoothed_forecast**FORECAST_EXPONENT
        return TermArrays(BROWSE_LABEL, self_weights=weights, self_state=InteractionState.BROWSED)
