"""The region index: the regions of each run, and an inverted file of their RMMH signatures."""
