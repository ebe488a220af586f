"""The manual's `sh` and `python` examples run, page by page, and its links and reference are current."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import smallobjdb
from datasets.broadcast import Encoding, write_video
from scripts import reference
from smallobjdb.demos.synthetic import render_emblem
from tests.support.pictures import render_photo, save_picture

ROOT = Path(__file__).parents[3]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
PAGES_THAT_CREATE_A_STORE = {"README.md", "ingest.md"}


def read_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def example_directory(tmp_path_factory):
    """The input files that the examples refer to."""
    directory = tmp_path_factory.mktemp("desk")
    for seed in range(8):
        save_picture(render_photo(seed, logo=seed % 2, centre=(100 + 15 * seed, 100)), directory / f"photos/{seed}.jpg")
    for seed in range(3):
        save_picture(render_photo(20 + seed, logo=0), directory / f"frames/{seed}.jpg")
    save_picture(render_photo(30, logo=0, centre=(100, 70)), directory / "frame.jpg")
    save_picture(render_emblem(0, 160), directory / "logo.png")
    shots = [render_photo(40, logo=0), render_photo(41)]
    write_video(directory / "news.ts", [(step / 25, shots[step // 50]) for step in range(100)], Encoding())
    (directory / "manifest.csv").write_text("path,channel,time\nframe.jpg,north,2026-03-02T20:00\n")
    with smallobjdb.open(directory / "tv.store", writable=True) as archive:
        archive.ingest([directory / "photos", directory / "news.ts"], channel="north", time="2026-03-02T20:00")
        archive.mine()
    return directory


@pytest.mark.parametrize(
    "page", [page for page in PAGES if read_code_blocks(page, "(?:sh|python)")], ids=lambda page: page.name
)
def test_examples_run(page, example_directory, tmp_path):
    skipped = ["*.store"] if page.name in PAGES_THAT_CREATE_A_STORE else []
    working_directory = shutil.copytree(example_directory, tmp_path / "desk", ignore=shutil.ignore_patterns(*skipped))
    shell = ["set -e", 'smallobjdb() { "$PYTHON" -m smallobjdb_cli "$@"; }', *read_code_blocks(page, "sh")]
    for command in ["sh", "-c", "\n".join(shell)], [sys.executable, "-c", "\n".join(read_code_blocks(page, "python"))]:
        process = subprocess.run(
            command, cwd=working_directory, env=os.environ | {"PYTHON": sys.executable}, capture_output=True
        )
        assert process.returncode == 0, process.stderr.decode()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_reference_is_current():
    assert reference.PAGE.read_text("utf-8") == reference.render_reference(), "run `make reference`"


def test_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"{page.name})" not in readme] == []
