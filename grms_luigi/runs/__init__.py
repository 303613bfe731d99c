"""What the workdir records about runs: their summaries, their start markers, and the outputs that are retained."""
