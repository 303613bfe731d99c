"""Item-to-item similarity: the measures, and the ridge regression."""
