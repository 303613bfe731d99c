"""The recommender's mathematics, and the blocks that its steps exchange. `terms/formula.py` has the default score.

Names load on first use: Luigi imports the steps before it forks its workers, and polars and numba are not fork-safe.
Only `setting_groups` and `similarity.measures` are safe to import while scheduling.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
