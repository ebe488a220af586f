"""Several stores as one archive, on this machine or on Dask workers."""
