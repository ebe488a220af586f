"""Verification of a match on stored pixels, which resolve the lettering and the faces that thumbnails do not.

A query frame rarely has a stored frame at the same instant, so it is compared with the stored frames before and after
it. The distance between those two bounds the distance of a true copy from the nearer one.
"""

from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from smallobjdb.index.clips.alignment import SequenceComparison
from smallobjdb.index.clips.matches import SequenceMatch
from smallobjdb.index.clips.sequences import Integers, Times
from smallobjdb.index.clips.signatures import CENTRE_X, CENTRE_Y
from smallobjdb.index.clips.spectra import Floats
from smallobjdb.index.clips.viewports import FULL_FRAME, Viewport, intersect_viewports
from smallobjdb.jit import kernel
from smallobjdb.media.stills import resize_antialiased

Grey = NDArray[np.uint8]

_MAX_TRIPLETS, _DECISIVE_VOTE_LEAD = 8, 2
_UNDECIDED_VOTE = 0.5  # Footage that changes too fast to compare is not lettering, so it favours the match.
_MIN_STATIC_CORRELATION, _MIN_STATIC_SECONDS = 0.98, 0.4  # between signatures
_MAX_MOVING_SPAN_SECONDS = 2.0  # Stored pictures that are further apart are of a static shot.
_MAX_SYNCHRONOUS_SECONDS = 0.1
_MAX_SHOT_SECONDS = 30.0
_MAX_SIZE = (256, 128)  # Small lettering still differs at this size, and compression noise has averaged out.
_BLOCK_WIDTH, _BLOCK_HEIGHT, _SEARCH_RADIUS = 24, 16, 4  # The radius absorbs a viewport error of 3%.
_GRADIENT_NOISE, _MAX_GRADIENT = 0.5, 12.0  # grey levels per pixel
_MIN_TEXTURED_GRADIENT = 2.0  # A block with a lower RMS gradient has a proportionally lower weight.
_MIN_TOTAL_WEIGHT = 1.5  # in textured blocks
_MAX_EXCESS_DISTANCE = 0.3  # 97% of the frames of copies are under this; other lettering is 0.4 to 0.6.
_MIN_MOVING_DISTANCE = 0.1  # between the two stored pictures
_MAX_UNSEARCHED_DISTANCE = 0.05  # A block that matches this well in place needs no search.
_MAX_MOVING_FRACTION = 0.3  # With more moving blocks than this, the camera moves too.
_MAX_SUBJECT_DISTANCE_RATIO = 0.6  # Copies are under 0.3, and other takes near 1.
_MAX_CONFIDENCE_TO_CHECK_SUBJECT = 0.999  # A higher confidence needs motion that no other take shares.


@dataclass(frozen=True)
class _Triplet:
    """A query frame, and the full ids of the stored pictures before and after it. A static shot has only one."""

    query_frame: int
    pictures: tuple[int, ...]
    should_check_subject: bool
    """Whether a moving subject must have the same pose in the query frame as in the nearer picture."""
    max_shift_fraction: float | None
    """The most that the query frame may be displaced, as a fraction of the displacement between the two pictures."""


@dataclass(frozen=True)
class PixelCheck:
    """The frames that verify a match. The two sides may be on different shards, so it holds ids and no pixels."""

    triplets: list[_Triplet]
    query_viewport: Viewport
    viewport: Viewport

    @staticmethod
    def from_match(
        comparison: SequenceComparison, match: SequenceMatch, query_frames: Integers, query_times: Times
    ) -> PixelCheck:
        """Select the `query_frames`, which are at `query_times`, that lie closest in time to a stored picture."""
        stored, candidates = comparison.stored, []
        starts, first_samples = np.unique(stored.picture_starts, return_index=True)
        pictures, (start, end) = stored.pictures[first_samples].tolist(), comparison.get_span(match)
        is_same_timeline = stored.recording == comparison.query.footage.recording
        # Two moments of one pan or scroll differ only by a shift, so there the shift must fit the time difference.
        may_share_shot = is_same_timeline and abs(match.offset) < _MAX_SHOT_SECONDS
        is_sparse = bool(np.median(np.diff(stored.times, append=stored.end)) > 0.45)
        times = comparison.query.from_source_time(query_times) + match.offset
        for frame, time in zip(query_frames.tolist(), times.tolist(), strict=True):
            index = int(np.searchsorted(starts, time, "right")) - 1
            if index < 0 or not start <= time < end:
                continue
            neighbours = list(zip(starts[index : index + 2].tolist(), pictures[index : index + 2], strict=True))
            if is_same_timeline and frame in pictures[index : index + 2]:
                continue
            duration = neighbours[-1][0] - neighbours[0][0]
            is_bracketed = 0 < duration <= _MAX_MOVING_SPAN_SECONDS
            # Across a cut or a fade the two pictures bound nothing, but either may show the same static shot.
            static = [
                picture for picture_time, picture in neighbours if _is_static(comparison, match, picture_time, time)
            ]
            if static and (not is_bracketed or len(static) == 1):
                candidates.append(
                    (_MAX_SYNCHRONOUS_SECONDS, _Triplet(frame, (static[0],), False, 0 if may_share_shot else None))
                )
            elif is_bracketed:
                error = min(abs(time - picture_time) for picture_time, _ in neighbours)
                is_synchronous = is_sparse or error <= _MAX_SYNCHRONOUS_SECONDS
                nearest_first = tuple(
                    picture for picture_time, picture in sorted(neighbours, key=lambda pair: abs(time - pair[0]))
                )
                should_check_subject = is_synchronous and match.confidence < _MAX_CONFIDENCE_TO_CHECK_SUBJECT
                max_shift_fraction = 2 * error / duration if may_share_shot else None
                candidates.append((error, _Triplet(frame, nearest_first, should_check_subject, max_shift_fraction)))
        triplets = [triplet for _, triplet in sorted(candidates, key=lambda candidate: candidate[0])]
        return PixelCheck(triplets[:_MAX_TRIPLETS], comparison.query_viewport, comparison.viewport)

    def is_mismatch(self, read_query_frame: Callable[[int], Grey], read_picture: Callable[[int], Grey]) -> bool:
        """Return whether the votes of the triplets are against the match."""
        lead = 0.0
        for triplet in self.triplets:
            crops = [_crop_centre(read_query_frame(triplet.query_frame), self.query_viewport)]
            crops += [_crop_centre(read_picture(picture), self.viewport) for picture in triplet.pictures]
            width, height = np.min([_MAX_SIZE, *(crop.shape[::-1] for crop in crops)], axis=0).tolist()
            if width >= 2 * _BLOCK_WIDTH and height >= 2 * _BLOCK_HEIGHT:
                images = [resize_antialiased(crop, (width, height)).astype(np.float32) for crop in crops]
                lead += _vote_on_triplet(images, triplet)
            if abs(lead) >= _DECISIVE_VOTE_LEAD:
                break
        return lead < 0


def _is_static(comparison: SequenceComparison, match: SequenceMatch, picture_time: float, time: float) -> bool:
    """Return whether the picture is unchanged at `time`, and for `_MIN_STATIC_SECONDS` before or after it."""
    at_time, before, after = (
        comparison.correlate_times(match, picture_time, other_time)
        for other_time in (time, picture_time - _MIN_STATIC_SECONDS, picture_time + _MIN_STATIC_SECONDS)
    )
    return min(at_time, max(before, after)) > _MIN_STATIC_CORRELATION


def _crop_centre(grey: Grey, viewport: Viewport) -> Grey:
    """Return the part of `viewport` that signatures cover, which excludes tickers."""
    left, top, right, bottom = viewport
    (x0, x1), (y0, y1) = np.interp(CENTRE_X, (0, 1), (left, right)), np.interp(CENTRE_Y, (0, 1), (top, bottom))
    x0, y0, x1, y1 = np.rint(
        np.multiply(intersect_viewports((x0, y0, x1, y1), FULL_FRAME), grey.shape[::-1] * 2)
    ).astype(int)
    return grey[y0:y1, x0:x1]


def _vote_on_triplet(images: list[Floats], triplet: _Triplet) -> float:
    """Return a positive vote if the query image, which is first, fits the stored ones, or -1 if it does not."""
    query, *stored = images
    comparisons, distance, max_shift = [], np.inf, np.inf
    if triplet.max_shift_fraction is not None:
        max_shift = triplet.max_shift_fraction * max(map(abs, _estimate_shift(stored[0], stored[-1]))) + _SEARCH_RADIUS
    for image in stored:
        comparisons.append(_compare_blocks(query, image, max_shift))
        distance = min(distance, _compute_median_distance(*comparisons[-1]))
        if distance < _MAX_EXCESS_DISTANCE and not triplet.should_check_subject:
            return _DECISIVE_VOTE_LEAD if distance < _MAX_EXCESS_DISTANCE / 2 else 1
    distances, weights = np.transpose(comparisons, (1, 0, 2))
    bounds, bound_weights = (
        _compare_blocks(stored[0], stored[1]) if len(stored) == 2 else (0 * distances[0], weights[0])
    )
    if min(weights.sum(axis=1).min(), bound_weights.sum()) < _MIN_TOTAL_WEIGHT:
        return 0
    if distance > _compute_median_distance(bounds, bound_weights) + _MAX_EXCESS_DISTANCE:
        return -1
    is_moving = bounds * bound_weights > _MIN_MOVING_DISTANCE
    is_aligned = distance < _MIN_MOVING_DISTANCE
    if triplet.should_check_subject and is_aligned and 0 < is_moving.sum() < _MAX_MOVING_FRACTION * bound_weights.sum():
        # A subject moves in a static set. The static blocks give the distance that compression alone causes.
        noise = np.average(distances.min(axis=0), weights=bound_weights * ~is_moving)
        if distances[:, is_moving].mean(axis=1).min() - noise > _MAX_SUBJECT_DISTANCE_RATIO * bounds[is_moving].mean():
            return -1
    return 1 if distance < _MAX_EXCESS_DISTANCE else _UNDECIDED_VOTE


def _compute_median_distance(distances: Floats, weights: Floats) -> float:
    """Return the weighted median, which ignores a panel over part of a copy, or inf if there is too little texture."""
    order = np.argsort(distances)
    totals = np.cumsum(weights[order])
    return (
        float(distances[order[np.searchsorted(totals, totals[-1] / 2)]]) if totals[-1] >= _MIN_TOTAL_WEIGHT else np.inf
    )


def _compute_gradients(image: Floats) -> Floats:
    """Return (2, height, width): the clipped horizontal and vertical gradients."""
    smooth = cv2.GaussianBlur(image, (3, 3), 0.7)
    gradients = np.array([cv2.Sobel(smooth, cv2.CV_32F, dx, 1 - dx, scale=1 / 8) for dx in (1, 0)], np.float32)
    return gradients.clip(-_MAX_GRADIENT, _MAX_GRADIENT)


def _estimate_shift(image: Floats, other: Floats) -> tuple[int, int]:
    (dx, dy), _ = cv2.phaseCorrelate(image - image.mean(), other - other.mean())
    return round(dx), round(dy)


def _compare_blocks(image: Floats, other: Floats, max_shift: float = np.inf) -> tuple[Floats, Floats]:
    """Return each block's distance and weight, after compensating a pan or scroll of up to `max_shift` pixels."""
    shift = _estimate_shift(image, other)
    height, width = image.shape
    gradients, other_gradients = _compute_gradients(image), _compute_gradients(other)
    results = []
    for x, y in [(0, 0), shift] if _SEARCH_RADIUS / 2 < max(map(abs, shift)) <= max_shift else [(0, 0)]:
        pad = _SEARCH_RADIUS + max(abs(x), abs(y))
        padded = np.pad(other_gradients, ((0, 0), (pad, pad), (pad, pad)))[:, pad + y - _SEARCH_RADIUS :]
        window = padded[:, : height + 2 * _SEARCH_RADIUS, pad + x - _SEARCH_RADIUS : pad + x + width + _SEARCH_RADIUS]
        results.append(_match_blocks(gradients, np.ascontiguousarray(window)))
    distances, weights = np.transpose(results, (1, 0, 2))
    best = distances.argmin(axis=0)[None]
    return np.take_along_axis(distances, best, 0)[0], np.take_along_axis(weights, best, 0)[0]


@kernel
def _match_blocks(gradients: Floats, padded: Floats) -> Floats:
    """Return (2, blocks): 1 - the highest correlation within `_SEARCH_RADIUS`, and a weight in [0, 1].

    `gradients` is (2, height, width), and `padded` is larger by the radius on every side. The lower of the two
    directions' correlations counts, because any two lines of text have similar vertical gradients. The weight follows
    the less textured side, so a logo on a blank area has none.
    """
    rows, columns = gradients.shape[1] // _BLOCK_HEIGHT, gradients.shape[2] // _BLOCK_WIDTH
    area, side = _BLOCK_WIDTH * _BLOCK_HEIGHT, 2 * _SEARCH_RADIUS + 1
    result, noise = np.full((2, rows * columns), 2, np.float32), np.float32(area * _GRADIENT_NOISE**2)
    for block in range(rows * columns):
        top, left = block // columns * _BLOCK_HEIGHT, block % columns * _BLOCK_WIDTH
        for attempt in range(side * side):
            shift = (attempt + side * side // 2) % (side * side)  # The first shift is zero.
            correlation, energy, other_energy = np.float32(1), np.float32(0), np.float32(0)
            for axis in range(2):
                aa = bb = ab = np.float32(0)
                for y in range(top, top + _BLOCK_HEIGHT):
                    a, b = gradients[axis, y, left:], padded[axis, y + shift // side, left + shift % side :]
                    for x in range(_BLOCK_WIDTH):
                        aa, bb, ab = aa + a[x] * a[x], bb + b[x] * b[x], ab + a[x] * b[x]
                correlation = min(correlation, (ab + noise) / np.sqrt((aa + noise) * (bb + noise)))
                energy, other_energy = energy + aa, other_energy + bb
            if 1 - correlation < result[0, block]:
                result[0, block] = 1 - correlation
                result[1, block] = min(min(energy, other_energy) / (area * _MIN_TEXTURED_GRADIENT**2), 1)
            if attempt == 0 and result[0, block] < _MAX_UNSEARCHED_DISTANCE:
                break
    return result
