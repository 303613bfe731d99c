"""Running jobs on Hadoop Streaming."""
