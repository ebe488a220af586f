"""The `smallobjdb` command: thin wrappers of the library, and output formatting."""
