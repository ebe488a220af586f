"""Logo-like regions: a detector, an embedder, and the record that holds their results."""
