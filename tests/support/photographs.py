"""Real photographs, from scikit-image's data directory."""

from importlib.metadata import files

import numpy as np
from PIL import Image


def load_photograph(name):
    """Pixels by file name without its extension: camera, coins, gravel, astronaut, coffee, chelsea, rocket or ihc."""
    [path] = (file for file in files("scikit-image") if file.parent.name == "data" and file.stem == name)
    return np.array(Image.open(path.locate()))
