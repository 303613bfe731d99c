"""Settings, and how they are read from Luigi's config and command line."""
