"""Stored pixels and the SIFT features that are extracted from them: the layer between storage and media."""
