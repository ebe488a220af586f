"""INRIA Holidays (Jégou, Douze and Schmid, 2008) as a set: python -m datasets.holidays DIRECTORY OUTPUT

Download and unpack it yourself. Its pictures are named by six digits: four for the scene, and 00 for its query.
"""

from collections import defaultdict
from pathlib import Path

from datasets.scene_sets import Answers, run_converter


def read(directory: Path) -> Answers:
    scenes = defaultdict(list)
    for path in sorted(directory.rglob("[0-9]" * 6 + ".jpg"), key=lambda path: path.name):
        scenes[path.name[:4]].append(path)
    return {query: others for query, *others in scenes.values() if query.stem.endswith("00") and others}


if __name__ == "__main__":
    run_converter(__doc__, read)
