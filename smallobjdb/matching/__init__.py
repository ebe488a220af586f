"""Comparing two views of a thing: pose voting, alignment, pixel similarity and tracking."""
