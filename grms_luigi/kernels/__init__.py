"""The inner loops, in numba: arrays in, arrays out. They do not depend on Luigi, files or settings.

Items are indexed by descending popularity and then by id, so every tie is broken in favour of the lower index.
Compiled functions never allocate, so their callers pass in every buffer. Indexes in hot loops are unsigned, which
removes numba's check for a negative index.
"""
