"""MiniBOF: inverted lists of whole pictures. See docs/scenes.md."""
