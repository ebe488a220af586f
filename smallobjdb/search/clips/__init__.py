"""Search of recordings for the airings of a clip. See docs/clips.md."""
