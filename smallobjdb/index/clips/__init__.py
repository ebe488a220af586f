"""The temporal index: frame samples, their hash table, and links between repeats. See docs/clips.md."""
