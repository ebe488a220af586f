"""Interlacing that only the container declares."""

import av
import numpy as np
import pytest

from smallobjdb.media import decoding
from smallobjdb.media.video import SelectedFrameReader, list_programmes, read_frame_at

PROGRESSIVE, TOP_FIELD_FIRST = 1, 2


@pytest.mark.parametrize("field_order", [PROGRESSIVE, TOP_FIELD_FIRST])
@pytest.mark.parametrize(
    ("name", "codec", "pixel_format"),
    [("a.mov", "rawvideo", "uyvy422"), ("a.mov", "v210", "yuv422p10le"), ("a.mkv", "ffv1", "yuv420p")],
)
def test_declared_field_order_applies_to_every_frame(tmp_path, monkeypatch, name, codec, pixel_format, field_order):
    monkeypatch.setattr(decoding, "CHUNK_SECONDS", 1.0)
    with av.open(tmp_path / name, "w") as container:
        stream = container.add_stream(codec, 5, width=96, height=64, pix_fmt=pixel_format)
        stream.codec_context.field_order = field_order
        for index in range(20):
            rgb = np.full((64, 96, 3), 20 + 30 * (index // 5), np.uint8)
            rgb[1::2] += 100
            container.mux(stream.encode(av.VideoFrame.from_ndarray(rgb)))
        container.mux(stream.encode(None))
    stills = [
        keyframe.still
        for keyframe in SelectedFrameReader(tmp_path / name, list_programmes(tmp_path / name)[0], 100_000)
    ]
    stills.append(read_frame_at(tmp_path / name, 3.5, 100_000))
    is_combed = [bool(np.abs(np.diff(still.grey.astype(int), axis=0)).mean() > 20) for still in stills]
    assert len(stills) >= 5 and set(is_combed) == {field_order == PROGRESSIVE}
