"""Boxes for hits.

A query's box is loose, and holds much background when the object is rotated. The exemplars show which of its edges
belong to the object, and each hit's box is drawn around those.
"""

import numpy as np

from smallobjdb.matching import extent
from smallobjdb.matching.edge_fields import Doubles
from smallobjdb.matching.evidence import Candidates
from smallobjdb.matching.template import Template

MARGIN, ROUND_MARGIN = 0.02, 0.035  # of each side and of their mean: the room that people leave around a thing
COPY_SIMILARITIES = (0.85, 0.95)  # over this range a hit becomes a copy of the whole region, margins and all


def boxes_of(template: Template, hits: Candidates) -> Doubles:
    """(n, 4) boxes."""
    grid = template.grid
    across, down = np.split(template.described.signed, 2, axis=1)
    gradients = ((across + 1j * down) / (grid.window + np.float32(1e-6))).reshape(len(across), -1, grid.stride)
    outline = extent.outline(extent.shared_edges(gradients))
    if outline is None:
        outline = np.array([[1, 1], [1, -1], [-1, 1], [-1, -1]]) * [grid.columns / 2, grid.rows / 2]
    warps = hits["warp"]
    mapped = warps[:, :, :2] @ outline.T + warps[:, :, 2:]
    mapped = mapped[:, :2] / np.maximum(mapped[:, 2:], 0.25)
    low, high = mapped.min(axis=2), mapped.max(axis=2)
    size = high - low
    margin = MARGIN * size + ROUND_MARGIN * np.sqrt(size.prod(axis=1, keepdims=True))
    own_margin = ([grid.columns, grid.rows] - np.ptp(outline, axis=0)) / 2
    off_centre = warps[:, :2, :2] @ (outline.min(axis=0) + outline.max(axis=0)) / 2
    copy = np.interp(hits["query_similarity"], COPY_SIMILARITIES, (0, 1))[:, None]
    margin += copy * (np.linalg.norm(warps[:, :2, :2] * own_margin, axis=2) - margin)
    return np.column_stack([low - margin - copy * off_centre, size + 2 * margin])
