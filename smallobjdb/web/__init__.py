"""The explorer, and the HTTP API behind it."""
