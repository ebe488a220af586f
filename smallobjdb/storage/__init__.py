"""The only code that knows LMDB. docs/internals/format.md specifies what it writes."""
