"""The steps from format 1 to format 2: one module each, run in the order of their names.

A step's module defines:

    REPLACES = ("preview",)   # Optional: spaces that are not copied, because the step rewrites or drops them.

    def migrate(old: Keyspace, new: Store, progress: Progress) -> None: ...

`old` is the whole store in format 1. `new` starts as a copy of it without any step's `REPLACES`, and the step may make
as many commits to it as it likes. Nobody else sees `new` until every step is done and `check` finds no fault in it.
Each shard is migrated by itself, as shard 0.
"""
