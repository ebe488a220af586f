"""The frames of an animated GIF, PNG, WebP or AVIF, as composited by Pillow."""

import functools
import itertools
from collections.abc import Iterator
from pathlib import Path

from smallobjdb.errors import UnreadableError
from smallobjdb.media import pictures
from smallobjdb.media.gaps import DAMAGED, Gap, GapCollector
from smallobjdb.media.keyframes import THUMBNAIL_SIZE, SampledFrame, make_thumbnail

MIN_FRAME_MILLISECONDS = 11  # Browsers replace a shorter frame duration
DEFAULT_FRAME_MILLISECONDS = 100  # with this one.


def sample_animation_frames(path: Path, spacing: float, gaps: GapCollector) -> Iterator[tuple[SampledFrame, float]]:
    """Yield (frame, end time). A frame is skipped only if it ends before the next sample is due."""
    start = next_sample_time = 0
    try:
        with pictures.open_picture(path) as image:
            for frame_index in itertools.count():
                try:
                    image.seek(frame_index)
                except EOFError:
                    return
                frame = pictures.load_image_copy(image)
                declared_duration = round(image.info.get("duration") or 0)
                end = start + (
                    declared_duration if declared_duration >= MIN_FRAME_MILLISECONDS else DEFAULT_FRAME_MILLISECONDS
                )
                if end > next_sample_time:
                    preview = pictures.convert_image_to_still(frame, 4 * THUMBNAIL_SIZE[0] * THUMBNAIL_SIZE[1])
                    convert_frame = functools.partial(pictures.convert_image_to_still, frame)
                    yield (
                        SampledFrame(
                            start / 1000, make_thumbnail(preview.grey), (preview.width, preview.height), convert_frame
                        ),
                        end / 1000,
                    )
                    next_sample_time = start + round(1000 * spacing)
                start = end
    except UnreadableError:
        if not start:
            raise
        gaps.add(Gap(start / 1000, (start + DEFAULT_FRAME_MILLISECONDS) / 1000, "unread", DAMAGED))
