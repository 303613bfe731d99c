"""Readers for the input file formats. `detection` selects one for each file."""
