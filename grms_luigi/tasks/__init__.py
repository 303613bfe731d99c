"""The Luigi tasks of the recommender. `graph` lists the steps, and `save` publishes their results."""
