"""Whole pictures: MiniBOF search for the same scene, and groups of near-identical pictures. See docs/scenes.md."""
