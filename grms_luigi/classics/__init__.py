"""Five classic MapReduce jobs on mrjob, and their Luigi tasks.

Read the jobs first: `word_count`, `inverted_index`, `common_friends`, `join` and `top_n`.
"""
