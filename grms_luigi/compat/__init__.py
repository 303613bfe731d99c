"""Every use of a library's private parts or defects, each with its reason."""
