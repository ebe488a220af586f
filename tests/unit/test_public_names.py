import re
from pathlib import Path

import smallobjdb
from smallobjdb.api.ingest import SettingsKeywords

TYPED_USAGE = Path(__file__).parents[2] / "scripts" / "typed_usage.py"


def test_every_exported_name_resolves():
    assert [name for name in smallobjdb.__all__ if not hasattr(smallobjdb, name)] == []
    assert not hasattr(smallobjdb, "Misspelt")


def test_init_takes_every_setting():
    assert SettingsKeywords.__annotations__ == smallobjdb.Settings.__annotations__


def test_typed_usage_script_covers_every_method():
    used_names = set(re.findall(r"\barchive\.(\w+)", TYPED_USAGE.read_text()))
    assert {name for name in vars(smallobjdb.Archive) if not name.startswith("_")} - used_names == set()
