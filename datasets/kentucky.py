"""The Kentucky benchmark (Nistér and Stewénius, 2006) as a set: python -m datasets.kentucky DIRECTORY OUTPUT

Download and unpack it yourself. Its pictures, ukbench00000.jpg onwards, come four to an object, and each is a query.
"""

from collections import defaultdict
from pathlib import Path

from datasets.scene_sets import Answers, run_converter

VIEWS = 4


def read(directory: Path) -> Answers:
    objects = defaultdict(list)
    for path in sorted(directory.rglob("ukbench" + "[0-9]" * 5 + ".jpg")):
        objects[int(path.stem[-5:]) // VIEWS].append(path)
    return {query: views for views in objects.values() if len(views) == VIEWS for query in views}


if __name__ == "__main__":
    run_converter(__doc__, read)
