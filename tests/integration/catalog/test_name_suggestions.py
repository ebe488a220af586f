"""Suggested names, which need the `text` extra."""

from difflib import SequenceMatcher

import pytest

from smallobjdb.catalog import suggestions
from smallobjdb.demos.emblems import generate_emblem_name
from tests.support.logo_stores import get_objects_by_logo

pytestmark = pytest.mark.skipif(not suggestions.is_available(), reason="the text extra is not installed")


def test_mining_suggests_name_and_retains_user_name(mined_archive):
    two = get_objects_by_logo(mined_archive)[2]
    assert two.name is None
    assert (
        SequenceMatcher(None, two.suggested_name.upper(), generate_emblem_name(2)).ratio() > 0.6
    )  # "VY" may be read as "W"
    assert mined_archive.objects(name=two.suggested_name.swapcase()) == [two]
    mined_archive.name(two.id, "Mine")
    mined_archive.mine()
    assert mined_archive.object(two.id).name == "Mine"
