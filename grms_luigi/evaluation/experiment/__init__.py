"""Compares the control and treatment groups of `control-fraction`, from the purchase log alone."""
