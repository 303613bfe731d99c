"""The seven steps, one per module.

Each class opens with its per-record form, `map_record` and `reduce_record`, which defines the step and is what
`grms trace` runs. `mapper` and `reducer` compute the same result on a block of records at a time.
"""
