"""Answering queries: retrieve candidates from an index, verify them on pixels, and score them."""
