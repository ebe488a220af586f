"""Splices clips of real videos into other footage, with the edits that broadcasters make and with known truth.

    python -m datasets.spliced OUT VIDEO...

About half of each video is cut into clips, and the rest is filler. Filler is never shown twice the same way: when it
runs out, it is used again mirrored or upside down. OUT gets `clips/`, `recordings/` and `truth.jsonl`.
"""

import argparse
import itertools
import json
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np

from datasets.broadcast import Encoding, Rgb, write_video

CLIP_SECONDS = (60, 30, 20, 15, 15, 12, 10, 10, 10, 10, 8, 8, 8, 6, 6, 6, 5, 5, 5, 5)
EDITS = ("whole", "head", "whole", "letterbox", "tail", "twice", "middle", "inset")
"""`head`, `tail` and `middle` name the part that is cut out. `twice` is two airings back to back."""
_MAX_WIDTH = 640
_FILLER_SECONDS = 3.0


@dataclass(frozen=True)
class ChannelFormat:
    size: tuple[int, int]
    rate: int
    logo: bool = False
    ticker: bool = False


CHANNELS = (
    ChannelFormat((320, 180), 25),
    ChannelFormat((384, 216), 30, logo=True),
    ChannelFormat((320, 240), 25, logo=True, ticker=True),
    ChannelFormat((352, 198), 24, ticker=True),
)


@dataclass(frozen=True)
class Truth:
    """One airing."""

    clip: str
    path: str
    start: float
    end: float
    clip_start: float
    clip_end: float
    share: float
    edit: str


@dataclass(frozen=True)
class Piece:
    path: Path
    seconds: float


def _make_encoding(rate: Fraction, quality: int) -> Encoding:
    return Encoding(rate=rate, options={"preset": "ultrafast", "crf": str(quality), "bf": "2", "threads": "1"})


def iter_timed_frames(path: Path) -> Iterator[tuple[float, av.VideoFrame]]:
    """Every frame, with its seconds since the first."""
    with av.open(f"file:{path}") as container:
        first = None
        for frame in container.decode(video=0):
            assert frame.time is not None
            first = frame.time if first is None else first
            yield frame.time - first, frame


def _resample_frames(path: Path, start: float, end: float, rate: int, size: tuple[int, int]) -> Iterator[Rgb]:
    """A part of a video at another rate, by dropping or repeating frames."""
    frames, scaler = iter_timed_frames(path), av.video.reformatter.VideoReformatter()
    current, following = next(frames), next(frames, None)
    for number in range(round((end - start) * rate)):
        while following and following[0] <= start + number / rate + 1e-3:
            current, following = following, next(frames, None)
        yield np.array(scaler.reformat(current[1], *size, "rgb24", threads=1).to_ndarray(), np.uint8)


def get_integer_rate(stream: av.VideoStream) -> int:
    """Frames a second, to the nearest whole number."""
    return round(float(stream.guessed_rate or 25))


def _write_pieces(video: Path, pieces: list[Piece]) -> None:
    """Write the pieces, which follow each other from the start of the video."""
    with av.open(f"file:{video}") as container:
        stream = container.streams.video[0]
        rate, width, height = get_integer_rate(stream), stream.codec_context.width, stream.codec_context.height
    shrink = min(1, _MAX_WIDTH / width) / 2
    size = 2 * round(width * shrink), 2 * round(height * shrink)
    frames = _resample_frames(video, 0, sum(piece.seconds for piece in pieces), rate, size)
    for piece in pieces:
        piece_frames = itertools.islice(frames, round(piece.seconds * rate))
        write_video(
            piece.path, ((n / rate, rgb) for n, rgb in enumerate(piece_frames)), _make_encoding(Fraction(rate), 22)
        )


def get_usable_seconds(video: Path) -> float:
    """Its length less a second, since a container may claim more than its pictures fill."""
    with av.open(f"file:{video}") as container:
        return (container.duration or 0) / av.time_base - 1


def split_videos(
    videos: list[Path], out: Path, filler_directory: Path, random: np.random.Generator
) -> tuple[list[Piece], list[Piece]]:
    """The clips and the filler. Each clip goes to the video that has the greatest share of itself left."""
    lengths = [get_usable_seconds(video) for video in videos]
    remaining_seconds, clips_by_video, clips, filler = list(lengths), [list[Piece]() for _ in videos], [], []
    for number, seconds in enumerate(CLIP_SECONDS):
        best = max(range(len(videos)), key=lambda index: (remaining_seconds[index] - seconds / 2) / lengths[index])
        if remaining_seconds[best] >= seconds + lengths[best] / 3:
            clips.append(Piece(out / "clips" / f"{number:02}-{videos[best].stem}.mp4", seconds))
            clips_by_video[best].append(clips[-1])
            remaining_seconds[best] -= seconds
    for index, video in enumerate(videos):
        rest = [
            Piece(filler_directory / f"{index}-{n}.mp4", _FILLER_SECONDS)
            for n in range(int(remaining_seconds[index] / _FILLER_SECONDS))
        ]
        pieces = clips_by_video[index] + rest
        _write_pieces(video, [pieces[n] for n in random.permutation(len(pieces))])
        filler += rest
    return clips, [filler[n] for n in random.permutation(len(filler))]


def _choose_edit_ranges(edit: str, seconds: float, random: np.random.Generator) -> list[tuple[float, float]]:
    """The parts of a clip that an edit shows. A cut-down keeps over half of it."""
    lost = round(random.uniform(0.25, 0.4) * seconds, 1)
    middle = round(random.uniform(0.4, 0.6) * (seconds - lost), 1)
    cut_down: dict[str, list[tuple[float, float]]] = {
        "head": [(lost, seconds)],
        "tail": [(0, seconds - lost)],
        "middle": [(0, middle), (middle + lost, seconds)],
    }
    return cut_down.get(edit, [(0.0, seconds)])


class Splicer:
    def __init__(self, filler: list[Piece], random: np.random.Generator, inset: float) -> None:
        flips = [np.s_[:, :], np.s_[:, ::-1], np.s_[::-1, :], np.s_[::-1, ::-1]]
        self._filler, self._random, self._inset = itertools.cycle(itertools.product(flips, filler)), random, inset
        self.truth: list[Truth] = []

    def _render_filler(self, channel: ChannelFormat) -> Iterator[Rgb]:
        flip, piece = next(self._filler)
        return (rgb[flip].copy() for rgb in _resample_frames(piece.path, 0, piece.seconds, channel.rate, channel.size))

    def _render_airing(
        self, clip: Piece, edit: str, parts: list[tuple[float, float]], channel: ChannelFormat
    ) -> Iterator[Rgb]:
        width, height = size = channel.size
        background: Iterator[Rgb] = itertools.repeat(np.zeros((height, width, 3), np.uint8))
        left = top = 0
        if edit == "letterbox":
            size, top = (width, round(0.75 * height)), round(0.125 * height)
        elif edit == "inset":
            size = round(self._inset * width), round(self._inset * height)
            left, top = self._random.integers([width - size[0], round(0.88 * height) - size[1]]).tolist()
            background = itertools.chain.from_iterable(self._render_filler(channel) for _ in itertools.count())
        for start, end in parts:
            for rgb in _resample_frames(clip.path, start, end, channel.rate, size):
                frame = next(background).copy()
                frame[top : top + size[1], left : left + size[0]] = rgb
                yield frame

    def _render_programme(self, name: str, channel: ChannelFormat, schedule: list[tuple[Piece, str]]) -> Iterator[Rgb]:
        count = 0
        for clip, edit in schedule:
            for rgb in self._render_filler(channel) if not count or self._random.random() < 0.8 else ():
                count += 1
                yield rgb
            for _ in range(2 if edit == "twice" else 1):
                parts, first = _choose_edit_ranges(edit, clip.seconds, self._random), count
                for rgb in self._render_airing(clip, edit, parts, channel):
                    count += 1
                    yield rgb
                start, end = first / channel.rate, count / channel.rate
                share = (end - start) / clip.seconds
                self.truth.append(
                    Truth(f"clips/{clip.path.name}", name, start, end, parts[0][0], parts[-1][1], share, edit)
                )
        yield from self._render_filler(channel)

    def record(self, out: Path, name: str, channel: ChannelFormat, schedule: list[tuple[Piece, str]]) -> None:
        frames = enumerate(self._render_programme(name, channel, schedule))
        timed_rgbs = ((n / channel.rate, draw_branding(rgb, channel, n / channel.rate)) for n, rgb in frames)
        write_video(out / name, timed_rgbs, _make_encoding(Fraction(channel.rate), 28))


def draw_branding(rgb: Rgb, channel: ChannelFormat, seconds: float) -> Rgb:
    width, height = channel.size
    if channel.logo:
        cv2.rectangle(rgb, (width // 25, height // 16), (width // 5, height // 5), (200, 20, 20), cv2.FILLED)
        cv2.putText(rgb, "TV9", (width // 18, height // 6), cv2.FONT_HERSHEY_SIMPLEX, width / 560, (255, 255, 255), 2)
    if channel.ticker:
        rgb[round(0.88 * height) :] = 20, 20, 110
        where = -round(seconds * 40) % width - width, round(0.97 * height)
        cv2.putText(rgb, "Markets steady as talks resume. " * 4, where, cv2.FONT_HERSHEY_SIMPLEX, 0.5, (255, 255, 255))
    return rgb


def make(out: Path, videos: list[Path], *, airings: int = 6, inset: float = 0.5, seed: int = 0) -> list[Truth]:
    """Each clip is scheduled `airings` times: whole, as an inset, and with edits in rotation."""
    random = np.random.default_rng(seed)
    for subdirectory in ("clips", "recordings"):
        (out / subdirectory).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as filler_directory:
        clips, filler = split_videos(videos, out, Path(filler_directory), random)
        others = itertools.cycle(EDITS[:-1])
        schedule = [(c, edit) for c in clips for edit in ("whole", "inset", *itertools.islice(others, airings - 2))]
        splicer = Splicer(filler, random, inset)
        for number, indices in enumerate(np.array_split(random.permutation(len(schedule)), 2 * len(CHANNELS))):
            channel = CHANNELS[number % len(CHANNELS)]
            splicer.record(out, f"recordings/{number}.mp4", channel, [schedule[index] for index in indices])
    (out / "truth.jsonl").write_text("".join(json.dumps(asdict(airing)) + "\n" for airing in splicer.truth))
    return splicer.truth


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("videos", type=Path, nargs="+")
    parser.add_argument("--airings", type=int, default=6, help="how often each clip is scheduled")
    parser.add_argument("--inset", type=float, default=0.5, help="an inset's share of the frame's width and height")
    parser.add_argument("--seed", type=int, default=0)
    make(**vars(parser.parse_args()))
