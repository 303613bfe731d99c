"""Runs any mrjob `MRJob` as a Luigi task, on this machine or on Hadoop Streaming. Start with `adapter`."""
