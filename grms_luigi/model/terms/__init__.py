"""The terms of the default score, one in each module. `formula.py` lists them."""
