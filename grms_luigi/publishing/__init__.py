"""Publish result sets to database tables or files, after comparing them with what is live."""
