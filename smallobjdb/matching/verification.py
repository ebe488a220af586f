"""Verification: aligning candidates with a template and measuring them, on the shard that holds their pixels."""

import numpy as np
from numpy.typing import NDArray

from smallobjdb.matching import colour, comparison, confidence, embedding, parcels
from smallobjdb.matching.colour import Swatches
from smallobjdb.matching.edge_fields import Doubles, Floats
from smallobjdb.matching.evidence import Candidates
from smallobjdb.matching.grid import SamplingGrid, approximate_affine
from smallobjdb.matching.template import Exemplars, Template
from smallobjdb.pixels.decoding import read_grey, read_half_rgb
from smallobjdb.shards.view import View
from smallobjdb.storage.snapshot import Snapshot
from smallobjdb.threads import map_slices

MAX_WRONG_SIMILARITY = 0.45  # a candidate that is less similar is nearly always wrong
MAX_CHANCE_INLIERS = 16  # chance never gives more
MIN_COLOUR_RESEMBLANCE = 0.6  # the colours of a place that is less alike are not decoded
UNKNOWN_COLOUR_DIFFERENCE = 0.35  # between what right and wrong candidates usually have
MIN_PARTIAL_INLIERS = 6  # with fewer, the subject is looked at only if the whole may be a hit
MIN_SUBJECT_SIDE = 100  # working pixels of a whole instance: in a smaller one the subject alone is too coarse to judge
MAX_BATCH = 256  # candidates whose pictures and patches are held at once


def verify(view: View, template: Template, candidates: Candidates, *, colours: bool = True) -> Candidates:
    """A copy of the candidates, aligned, measured and scored. Only their rows travel between shards."""
    found, pictures = candidates.copy(), candidates["picture"]
    for which, rows in parcels.by_owner(view, verify_here, template, pictures, lambda own: (candidates[own], colours)):
        found[which] = rows
    return found


def verify_here(snapshot: Snapshot, template: Template, candidates: Candidates, colours: bool = True) -> Candidates:
    """`verify` for candidates that are all on this shard."""
    if not len(candidates):
        return candidates
    order = np.argsort(candidates["picture"], kind="stable")  # frames are decoded in groups
    found, _ = candidates[order], template.aligner

    def work(part: slice) -> None:
        for start in range(part.start, part.stop, MAX_BATCH):
            _measure(snapshot, template, found[start : min(start + MAX_BATCH, part.stop)], colours)

    map_slices(work, len(found), min_length=16)
    found["log_odds"] = confidence.log_odds(found)
    if template.subject:
        _judge_subjects(snapshot, template.grid, template.subject, found)
    return found[np.argsort(order)]


def _measure(snapshot: Snapshot, template: Template, found: Candidates, colours: bool) -> None:
    grid, pictures, rows = template.grid, found["picture"], snapshot.pictures[found["picture"]]
    greys = [read_grey(snapshot, picture) for picture in pictures.tolist()]
    to_pixels = _to_pixels(greys, rows)
    warps = found["warp"] * to_pixels
    fixed = np.flatnonzero(found["is_overlay"])  # their place is known, and clutter would only pull them off it
    patches = template.align(greys, warps)
    warps[fixed] = found["warp"][fixed] * to_pixels[fixed]
    patches[fixed] = grid.sample_patches([greys[index] for index in fixed.tolist()], warps[fixed])
    measures, products = comparison.compare(
        patches,
        *(grid.stride, template.window, grid.core, template.consensus, template.described, template.rivals),
    )
    for name, column in zip(comparison.MEASURES, measures.T, strict=True):
        found[name] = column
    # Where only a part of the region is shared, the rest leads the alignment astray, and the features know best.
    aligned = (found["inliers"] <= MAX_CHANCE_INLIERS) | (found["similarity"] >= MAX_WRONG_SIMILARITY)
    found["warp"][aligned] = (warps / to_pixels / warps[:, 2:, 2:])[aligned]
    count = len(template.positives)
    found["inverted"], found["exemplars"] = products[:, 0] < 0, count - 1
    found["exemplar_log_odds"] = template.positives.log_odds[abs(products[:, 1 : 1 + count]).argmax(axis=1)]
    found["consensus_log_odds"] = template.positives.log_odds[1:].max() if count > 1 else np.nan
    found["negative_margin"] = _negative_margins(template, abs(products[:, 0]), abs(products[:, 1 + count :]))
    found["plainness"] = template.plainness
    found["is_broadcast"] = (rows["recording"] != 0) | (rows["channel"] != 0)
    _measure_poses(grid, found, rows["zoom"])
    _measure_resemblances(template, found, patches)
    found["colour_difference"], found["colour_conflict"] = UNKNOWN_COLOUR_DIFFERENCE, 0
    found["colour_correlation"] = found["usual_colour_correlation"] = 0
    found["hue_spread"], found["colourfulness"] = template.hue_spread, template.colourfulness
    if colours and len(chosen := np.flatnonzero(found["nearest_resemblance"] > MIN_COLOUR_RESEMBLANCE)):
        swatches = _swatches(snapshot, grid, pictures[chosen], found["warp"][chosen])
        difference, conflict = colour.differences(swatches, template.positives.swatches, template.colour_weights)
        nearest = np.arange(len(chosen)), (difference + conflict).argmin(axis=1)
        found["colour_difference"][chosen], found["colour_conflict"][chosen] = difference[nearest], conflict[nearest]
        alike = colour.correlations(swatches, template.positives.swatches, template.colour_weights)
        found["colour_correlation"][chosen], found["usual_colour_correlation"][chosen] = alike.max(1), alike.mean(1)


def _measure_resemblances(template: Template, found: Candidates, patches: Floats) -> None:
    chosen = np.minimum(found["nearest"], found["similarity"]) > comparison.MIN_SIMILARITY
    measures = np.full((len(found), len(embedding.RESEMBLANCES)), embedding.CHANCE, np.float32)
    embedded = template.embed(patches[chosen], found["inverted"][chosen])
    measures[chosen] = embedding.compare(embedded, found["visible"][chosen], template.embedded)
    for name, column in zip(embedding.RESEMBLANCES, measures.T, strict=True):
        found[name] = column


def _negative_margins(template: Template, own: Floats, rival: Floats) -> Floats:
    """From (n,) correlations with the consensus and (n, k) with the rivals: -1 for the one, and 1 for a rival.

    Only the difference between the two counts, so a faint or cluttered instance is placed as well as a clean one.
    """
    if not len(template.rivals):
        return np.full(len(own), -1, np.float32)
    alike = abs(template.rivals @ template.consensus.signed[0]).clip(max=0.99)
    margins = (rival - own[:, None]) / (rival + own[:, None] + 1e-6) * (1 + alike) / (1 - alike)
    return np.asarray(margins.max(axis=1).clip(-1, 1), np.float32)


def _measure_poses(grid: SamplingGrid, found: Candidates, zooms: Floats) -> None:
    (a, b), (c, d) = (approximate_affine(found["warp"])[:, :, :2] / np.diagonal(grid.to_picture)).transpose(1, 2, 0)
    total, gap = np.hypot(a + d, c - b) + 1e-9, np.hypot(a - d, b + c)  # of the pose's largest and least scales
    found["side"] = np.sqrt(grid.box[2] * grid.box[3] * abs(a * d - b * c)) * zooms
    found["rotation"] = 1 - (a + d) / total
    found["squeeze"] = np.log((total + gap) / np.maximum(total - gap, (total + gap) / 100))


def _judge_subjects(snapshot: Snapshot, grid: SamplingGrid, subject: Template, found: Candidates) -> None:
    chosen = ((found["inliers"] >= MIN_PARTIAL_INLIERS) | (found["log_odds"] > 0)) & (found["side"] > MIN_SUBJECT_SIDE)
    middles = found[chosen]
    middles["warp"] = middles["warp"] @ np.diag(
        [*np.diagonal(subject.grid.to_picture) / np.diagonal(grid.to_picture), 1]
    )
    for name in "votes", "inliers":
        middles[name] *= np.minimum(middles["central"] / confidence.SUBJECT_VOTE_SHARE, 1)
    middles["subject_log_odds"] = middles["neighbour_log_odds"] = np.nan
    middles = verify_here(snapshot, subject, middles)
    found["subject_log_odds"][chosen] = np.where(middles["visible"] > 0.5, middles["log_odds"], np.nan)
    found["log_odds"] = confidence.log_odds(found)


def exemplars_at(view: View, grid: SamplingGrid, candidates: Candidates) -> Exemplars:
    """The pixels of some candidates, as they are aligned now. There must be at least one."""
    pictures, warps = candidates["picture"], candidates["warp"]
    parts = view.scatter_by_shard(_exemplars_here, pictures, lambda which: (grid, pictures[which], warps[which]))
    joined = sum((part for _, part in parts[1:]), parts[0][1])[np.argsort(np.concatenate([w for w, _ in parts]))]
    return Exemplars(joined.greys, joined.swatches, candidates["log_odds"].copy())


def _exemplars_here(snapshot: Snapshot, grid: SamplingGrid, pictures: NDArray[np.int64], warps: Doubles) -> Exemplars:
    greys = [read_grey(snapshot, picture) for picture in pictures.tolist()]
    patches = grid.sample_patches(greys, warps * _to_pixels(greys, snapshot.pictures[pictures]))
    return Exemplars.of(patches, _swatches(snapshot, grid, pictures, warps))


def _swatches(snapshot: Snapshot, grid: SamplingGrid, pictures: NDArray[np.int64], warps: Doubles) -> Swatches:
    colours = [read_half_rgb(snapshot, picture) for picture in pictures.tolist()]
    warps = warps * _to_pixels(colours, snapshot.pictures[pictures])
    return np.array([colour.swatch(grid, rgb, warp) for rgb, warp in zip(colours, warps, strict=True)])


def _to_pixels(stored: list[NDArray[np.uint8]], rows: NDArray[np.void]) -> Doubles:
    """(n, 3, 1) factors that turn warps into pictures as displayed into warps into their stored pixels."""
    factors = np.ones((len(stored), 3, 1))
    factors[:, 0, 0] = [pixels.shape[1] for pixels in stored] / rows["width"]
    factors[:, 1, 0] = [pixels.shape[0] for pixels in stored] / rows["height"]
    return factors
