"""Freshly compiled kernels give the same results as cached ones."""

import os
import subprocess
import sys

INGEST_AND_QUERY = """
import sys, smallobjdb, tests.support.photographs

names = "astronaut", "coffee", "chelsea", "rocket", "ihc"
pictures = [(name, tests.support.photographs.load_photograph(name)) for name in names]
with smallobjdb.open(sys.argv[1], writable=True) as archive:
    archive.ingest(pictures)
    for _, pixels in pictures:
        for hit in archive.query(pixels, box=(150, 100, 120, 100), min_confidence=0, expand=False):
            print(hit.path, hit.box, hit.confidence)
"""


def test_cold_and_warm_kernel_caches_give_the_same_rows(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "kernels")}
    first, second = (
        subprocess.check_output([sys.executable, "-c", INGEST_AND_QUERY, tmp_path / name], env=environment)
        for name in ("first", "second")
    )
    assert len(first.splitlines()) > 20
    assert first == second
