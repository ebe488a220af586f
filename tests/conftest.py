import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import smallobjdb
from tests.support.logo_stores import copy_logo_store

NOBODY_UID = 65534

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture
def unprivileged_directory():
    """A temporary directory for a test of file permissions. Under root, the test runs with the uid of `nobody`."""
    original_uid = os.geteuid()
    with tempfile.TemporaryDirectory() as directory:
        if original_uid == 0:
            os.chown(directory, NOBODY_UID, -1)
            os.seteuid(NOBODY_UID)
        try:
            yield Path(directory)
        finally:
            os.seteuid(original_uid)


@pytest.fixture
def archive(tmp_path):
    """An empty store, open for writing."""
    with smallobjdb.open(tmp_path / "test.store", writable=True) as empty_archive:
        yield empty_archive


@pytest.fixture
def unmined_archive(tmp_path_factory):
    """A writable copy of the logo store, before mining."""
    with smallobjdb.open(copy_logo_store(tmp_path_factory, is_mined=False), writable=True) as archive:
        yield archive


@pytest.fixture
def mined_archive(tmp_path_factory):
    """A writable copy of the logo store, after mining."""
    with smallobjdb.open(copy_logo_store(tmp_path_factory, is_mined=True), writable=True) as archive:
        yield archive
