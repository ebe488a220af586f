"""Store maintenance: removal, relocation, integrity checks, repair and compaction."""
