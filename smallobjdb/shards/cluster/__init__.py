"""Shards and extraction on Dask workers. It needs the `cluster` extra, and is loaded only for a scheduler."""
