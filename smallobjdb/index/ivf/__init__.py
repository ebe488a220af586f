"""The inverted file of local features' signatures, which region search and the match graph read."""
