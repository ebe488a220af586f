import pkgutil
import re
from pathlib import Path

import smallobjdb
from smallobjdb.mining.priors import PRIORS

PAGE = (Path(smallobjdb.__file__).parents[1] / "docs" / "internals" / "papers.md").read_text("utf-8")


def get_section(title):
    return PAGE.split(f"\n## {title}\n")[1].split("\n## ")[0]


def test_every_cited_name_resolves():
    tables = get_section("The mining paper in the code") + get_section("The MiniBOF slides in the code")
    names = re.findall(r"`(\w+(?:\.\w+)+)`", tables)
    assert len(names) > 30
    for name in names:
        assert pkgutil.resolve_name(name)


def test_page_covers_every_equation_and_prior():
    equations = get_section("The mining paper in the code").split("| Section |")[0]
    spans = re.findall(r"^\| (\d+)(?:(?:,| to) (\d+))? \|", equations, re.MULTILINE)
    assert [n for first, last in spans for n in range(int(first), int(last or first) + 1)] == list(range(1, 23))
    assert all(f"| `{name}`" in get_section("Priors") for name in PRIORS)
