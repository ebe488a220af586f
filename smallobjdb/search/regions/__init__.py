"""Region search: from a region to the places where it is seen, with a confidence for each."""
