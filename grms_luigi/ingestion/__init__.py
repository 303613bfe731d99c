"""Read files, queries and frames into validated interactions, with statistics that cover every row.

Names load on first use, so that code that runs while Luigi schedules imports neither polars nor numpy.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
