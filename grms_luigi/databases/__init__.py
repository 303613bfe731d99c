"""Query a database and publish tables to it. Each backend has its own directory and one entry in `registry`."""
