"""A first run that needs no data."""
