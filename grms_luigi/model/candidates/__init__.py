"""Which items may be recommended to whom, and which product represents each."""
