"""Generators of data sets with known truth. Run each as `python -m datasets.NAME --help`."""
