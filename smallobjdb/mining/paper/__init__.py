"""The prior of Letessier, Buisson and Joly (2012), and its baselines. See docs/internals/papers.md."""
