"""Recipes that rebuild the shipped weights. See docs/internals/training.md."""
