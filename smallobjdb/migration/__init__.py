"""Bringing stores of an earlier format up to the current one. No other code reads the contents of format 1."""
