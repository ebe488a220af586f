"""The indexes. All are derived from what `storage` keeps, and can be rebuilt from it."""
