"""A factor that favours rising items, and is near zero for an item that has stopped selling.

trend(j) = activity(j) × (smoothed forecast share / smoothed historical share) ^ exponent
"""

from typing import override

from grms_luigi.kernels.csr import Array
from grms_luigi.model.catalogue import Catalogue
from grms_luigi.model.popularity_forecast import PopularityForecast
from grms_luigi.model.terms.score_term import ScoreTerm

HALF_ACTIVITY_SHARE = 0.015  # the forecast share at which activity(j) is ½
FORECAST_SMOOTHING = 0.7
HISTORY_SMOOTHING = 0.5
BASE_EXPONENT = 1.2
SPARSE_EXPONENT_GAIN = 5  # over the mean support: sparse co-occurrence relies more on the forecast
MAX_EXPONENT = 1.9


class TrendTerm(ScoreTerm):
    @override
    def compute_column_scale(self, catalogue: Catalogue, forecast: PopularityForecast) -> Array:
        activity = forecast.forecast_share / (forecast.forecast_share + HALF_ACTIVITY_SHARE)
        growth = (forecast.forecast_share + FORECAST_SMOOTHING) / (forecast.historical_share + HISTORY_SMOOTHING)
        exponent = min(BASE_EXPONENT + SPARSE_EXPONENT_GAIN / forecast.mean_support, MAX_EXPONENT)
        return activity * growth**exponent
