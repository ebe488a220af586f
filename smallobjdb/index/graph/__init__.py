"""The match graph: region pairs whose feature matches agree on a pose. It is mining's default prior."""
