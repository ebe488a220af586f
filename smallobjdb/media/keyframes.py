"""Keyframe selection: which frames of a recording to store.

Frames are compared as thumbnails, whose pixels are called cells. A small graphic that appears (an inset) triggers a
keyframe; a ticker or a clock does not, since it is only one text line high and changes repeatedly at one position. A
caption, which changes once and is then static, also triggers a keyframe.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from smallobjdb.media.stills import Still, resize_antialiased

Thumbnail = NDArray[np.uint8]

THUMBNAIL_SIZE = (192, 108)  # One cell is 5 pixels of standard definition, which averages out noise and grain.
MIN_CHANGE_LEVELS = 12  # A low-bitrate key frame can shift a cell by about 8 grey levels.
MAX_NOISE_LEVELS = 4  # The noise of a cell in a static graphic.

MIN_TALL_ROWS = 14  # 13% of the height: more than any ticker or clock line.
MIN_TALL_CELLS = 40  # A smaller tall component is a flickering edge.
MIN_PAGE_ROWS = 27  # This many changed rows are a new page of text, not a ticker.
MIN_INSET_CELLS = 6  # An inset with shorter sides (about 30 pixels) has too few keypoints to be found.
MAX_INSET_ASPECT = 4.5  # A wider low component is a line of text.
ACTIVITY_DECAY_SECONDS = 2.0  # The time constant of each cell's change count.
MIN_BUSY_ACTIVITY = 0.75  # A clock that ticks each second reaches this count; an inset every other second does not.
MIN_TICK_SECONDS = 0.7  # Faster changes count as one, so that a fade does not look like a ticking clock.

MIN_CAPTION_LEVELS = 24  # Lettering has high contrast, so this is twice the level of any other change.
MIN_CAPTION_WIDTH = 12  # In cells: a word of four letters, and more than the two digits that a clock changes.
MIN_CAPTION_ASPECT = 2.5  # A less elongated component is a mouth or a hand.
MIN_CAPTION_CELLS = 20  # A narrow word changes about this many.
TICKER_BAND_TOP = 0.82  # Fraction of the height below which tickers run.
_LINE_KERNEL = np.ones((3, 4 * MIN_INSET_CELLS + 1), np.uint8)  # Spreads activity along a line of text.

MAX_MOVING_SECONDS = 1.0  # The maximum keyframe interval during motion.
MAX_STILL_SECONDS = 60.0  # The maximum keyframe interval for a static picture.
SECONDS_PER_INSET = 4.0  # Token bucket for inset keyframes, since gestures can trigger them: the refill interval,
MAX_INSET_BURST = 6  # and the capacity.
MIN_CUT_RATIO = 2.0  # The minimum ratio of a cut's frame difference to those before and after it.


def make_thumbnail(grey: NDArray[np.uint8]) -> Thumbnail:
    return resize_antialiased(grey, THUMBNAIL_SIZE)


class ChangeDetector:
    """Compares consecutive frames of one recording with the last keyframe."""

    def __init__(self) -> None:
        self._reference: Thumbnail | None = None
        self._earlier: Thumbnail | None = None
        self._previous: Thumbnail | None = None
        self._current: Thumbnail | None = None
        self._shape: tuple[int, ...] = ()
        self._activity = np.zeros(THUMBNAIL_SIZE[::-1], np.float32)
        self._seconds_since_tick = np.full(THUMBNAIL_SIZE[::-1], MIN_TICK_SECONDS, np.float32)

    def detect_change(self, grey: NDArray[np.uint8], elapsed: float = 1.0) -> bool:
        """Advance by `elapsed` seconds and return whether `grey` is a keyframe. If so, it becomes the reference."""
        self.advance(make_thumbnail(grey), elapsed)
        is_keyframe = self.has_changed() or grey.shape != self._shape
        if is_keyframe:
            self._shape = grey.shape
            self.update_reference()
        return is_keyframe

    def update_reference(self) -> None:
        self._reference = self._current

    def advance(self, cells: Thumbnail, elapsed: float) -> None:
        """Advance to the next frame. A frame's changes count as activity only for later frames."""
        if self._previous is not None and self._current is not None:
            ticked = compute_change_mask(self._previous, self._current).view(bool) & (
                self._seconds_since_tick >= MIN_TICK_SECONDS
            )
            self._activity += ticked
            self._seconds_since_tick *= ~ticked
        self._activity *= self._activity > MIN_BUSY_ACTIVITY / 1000  # Denormal numbers would be slow.
        self._activity *= math.exp(-abs(elapsed) / ACTIVITY_DECAY_SECONDS)
        self._seconds_since_tick += abs(elapsed)
        self._earlier, self._previous, self._current = self._previous, self._current, cells

    def has_changed(self, following: Thumbnail | None = None) -> bool:
        """Whether the current frame differs significantly from the reference. `following` is the next frame."""
        if self._reference is None or self._current is None:
            return True
        changes = compute_change_mask(self._reference, self._current)
        changed_count = np.count_nonzero(changes)
        if changed_count < MIN_INSET_CELLS**2 / 2:
            return False
        if changed_count > changes.size * MIN_PAGE_ROWS / len(changes):  # At least MIN_PAGE_ROWS rows have changed.
            return True
        if _is_new_title(self._reference, changes):
            return True
        components = _find_components(changes)
        if any(height >= MIN_TALL_ROWS and area >= MIN_TALL_CELLS for _, height, area in components):
            return True
        # Dilate the active mask, because a clock's slow digits are adjacent to its fast ones.
        active_mask = cv2.dilate((self._activity > MIN_BUSY_ACTIVITY).astype(np.uint8), _LINE_KERNEL)
        inactive_changes = np.asarray(cv2.subtract(changes, active_mask), np.uint8)
        if (
            _has_inset(inactive_changes)
            or np.count_nonzero(inactive_changes.sum(axis=1) >= MIN_INSET_CELLS) >= MIN_PAGE_ROWS
        ):
            return True
        # Unlike a ticker, a caption is static for a step: the next one, or without look-ahead one of the last two.
        inactive_changes &= compute_change_mask(self._reference, self._current, MIN_CAPTION_LEVELS)
        steps = [(self._earlier, self._previous), (self._previous, self._current)]
        return cv2.countNonZero(inactive_changes) >= MIN_CAPTION_CELLS and any(
            _has_text_line(
                np.asarray(cv2.subtract(inactive_changes, cv2.dilate(compute_change_mask(before, after), _LINE_KERNEL)))
            )
            for before, after in (steps if following is None else [(self._current, following)])
            if before is not None and after is not None
        )


def compute_change_mask(before: Thumbnail, after: Thumbnail, min_levels: int = MIN_CHANGE_LEVELS) -> Thumbnail:
    return (cv2.absdiff(before, after) > min_levels).view(np.uint8)


def _find_components(changes: Thumbnail) -> list[list[int]]:
    """Return (width, height, area) per connected component. Closing fills cells whose level happens not to change."""
    closed = cv2.morphologyEx(changes, cv2.MORPH_CLOSE, np.ones((2, 3), np.uint8))
    # OpenCV's default algorithm takes three times as long.
    statistics = cv2.connectedComponentsWithStatsWithAlgorithm(closed, 8, cv2.CV_16U, cv2.CCL_BOLELLI)[2]
    return statistics[1:, cv2.CC_STAT_WIDTH :].tolist()


def _has_inset(changes: Thumbnail) -> bool:
    return cv2.countNonZero(changes) >= MIN_INSET_CELLS and any(
        min(width, height) >= MIN_INSET_CELLS and width <= MAX_INSET_ASPECT * height and 3 * area >= width * height
        for width, height, area in _find_components(changes)
    )


def _is_new_title(cells: Thumbnail, changes: Thumbnail) -> bool:
    """Return whether most of the detail above the ticker band has changed, as between title cards."""
    rows = slice(round(TICKER_BAND_TOP * len(cells)))
    detail_count = np.count_nonzero(abs(cells[rows] - np.median(cells[rows][::4, ::4])) > MIN_CHANGE_LEVELS)
    return bool(np.count_nonzero(changes[rows]) >= max(2 * MIN_INSET_CELLS**2, detail_count / 2))


def _has_text_line(changes: Thumbnail) -> bool:
    lines = np.asarray(cv2.morphologyEx(changes, cv2.MORPH_CLOSE, np.ones((1, 5), np.uint8)), np.uint8)
    return any(
        width >= max(MIN_CAPTION_WIDTH, MIN_CAPTION_ASPECT * height) and height > 1 and area >= MIN_CAPTION_CELLS
        for width, height, area in _find_components(lines)
    )


@dataclass(frozen=True, eq=False)
class SampledFrame:
    """A frame sampled as a keyframe candidate, at about 4 Hz."""

    time: float
    cells: Thumbnail
    size: tuple[int, int]
    """The displayed (width, height)."""
    still: Callable[[int], Still]
    """Converts the full frame, given a maximum pixel count."""


def select_keyframes(frames: Iterable[SampledFrame]) -> Iterator[SampledFrame]:
    """Yield the keyframes: the first frame, cuts, inset transitions, new captions, and one per second in motion."""
    detector = ChangeDetector()
    last_keyframe: SampledFrame | None = None
    inset_tokens = float(MAX_INSET_BURST)
    for window in _iterate_windows(frames):
        _, previous, frame, following = window
        thumbnails = [neighbour.cells for neighbour in window]
        detector.advance(frame.cells, frame.time - previous.time)
        inset_tokens = min(MAX_INSET_BURST, inset_tokens + (frame.time - previous.time) / SECONDS_PER_INSET)
        interval = math.inf
        if last_keyframe is not None and frame.size == last_keyframe.size:
            interval = round(following.time - last_keyframe.time, 3)
        # `has_changed` is the most expensive test, so it is evaluated last.
        if interval > MAX_STILL_SECONDS:
            is_keyframe = True
        elif interval > MAX_MOVING_SECONDS or following is frame or _is_cut(*thumbnails):
            is_keyframe = detector.has_changed(following.cells)
        else:
            is_keyframe = (
                inset_tokens >= 1 and _is_inset_transition(*thumbnails) and detector.has_changed(following.cells)
            )
            inset_tokens -= is_keyframe
        if is_keyframe:
            detector.update_reference()
            last_keyframe = frame
            yield frame


def _iterate_windows(frames: Iterable[SampledFrame]) -> Iterator[tuple[SampledFrame, ...]]:
    """Yield each frame with the two before it and the one after, padding with the first and last frames."""
    window: deque[SampledFrame] = deque(maxlen=4)
    for frame in frames:
        window.extend([frame] if window else [frame] * 3)
        if len(window) == 4:
            yield tuple(window)
    if window:
        window.append(window[-1])
        yield tuple(window)


def _is_cut(earlier: Thumbnail, previous: Thumbnail, cells: Thumbnail, following: Thumbnail) -> bool:
    """Whether the step from `previous` to `cells` is far larger than the steps on either side."""
    before, step, after = (
        cv2.norm(*pair, cv2.NORM_L1) for pair in ((earlier, previous), (previous, cells), (cells, following))
    )
    return step > max(MIN_CUT_RATIO * max(before, after), MIN_CHANGE_LEVELS * cells.size)


def _is_inset_transition(earlier: Thumbnail, previous: Thumbnail, cells: Thumbnail, following: Thumbnail) -> bool:
    """Whether the step from `previous` to `cells` removes or adds a static, inset-sized component."""
    changes = compute_change_mask(previous, cells)
    return any(
        _has_inset(changes & _find_static_detail(frame, neighbour))
        for frame, neighbour in ((previous, earlier), (cells, following))
        if frame is not neighbour
    )


def _find_static_detail(cells: Thumbnail, neighbour: Thumbnail) -> Thumbnail:
    """Return a mask of textured cells that are unchanged in `neighbour`. Flat cells give no evidence of motion."""
    kernel = np.ones((3, 3), np.uint8)
    detail = (cv2.morphologyEx(cells, cv2.MORPH_GRADIENT, kernel) > 2 * MIN_CHANGE_LEVELS).view(np.uint8)
    return np.asarray(cv2.subtract(detail, cv2.dilate(compute_change_mask(cells, neighbour, MAX_NOISE_LEVELS), kernel)))
