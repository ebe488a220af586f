"""Generated photos."""

import numpy as np
from PIL import Image

from smallobjdb.demos.synthetic import paste, render_emblem, render_landscape


def render_photo(seed, logo=None, centre=(160, 120), size=(320, 240)):
    """Return a generated landscape, with emblem number `logo` pasted at `centre` unless `logo` is None."""
    picture = render_landscape(seed, *size).copy()
    if logo is not None:
        paste(picture, render_emblem(logo, 200), centre, 100)
    return picture


def save_picture(picture, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.asarray(picture)).save(path, quality=92)
    return path
