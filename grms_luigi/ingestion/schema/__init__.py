"""Infer which column of a table has which role, from the settings, the header and sample rows."""
