"""Measure the tables on held-out purchases, and tune the settings of the personal lists."""
