"""The reranker: a small network, fitted on temporal splits of the log, that multiplies each score by a factor.

Names load on first use, as those of `model` do.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
