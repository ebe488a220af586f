"""Checks times in videos against the `run_ffmpeg` program: python -m scripts.check_times

For each container and codec, ffmpeg writes eight seconds of numbered frames with sound. The table gives the worst
error, in frames, of the times of the sampled frames against their numbers, and of `read_frame_at` against the frame
that `ffmpeg -ss` extracts.
"""

import subprocess
import tempfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from smallobjdb.media.video import SelectedFrameReader, list_programmes, read_frame_at

RATE, COUNT, WIDTH, HEIGHT = 25, 200, 176, 144
MOMENTS = (1.5, 6.5)
H264 = "-c:v libx264 -preset veryfast -g 25 -bf 2 -b_strategy 0 -pix_fmt yuv420p"
HEVC = "-c:v libx265 -preset ultrafast -g 25 -x265-params log-level=none -pix_fmt yuv420p"
MPEG2, MPEG4 = (f"-c:v {codec} -g 12 -bf 2 -q:v 2" for codec in ("mpeg2video", "mpeg4"))
FILES = {
    **{f"h264.{suffix}": H264 for suffix in ["ts", "m2ts", "mp4", "mov", "mkv", "mxf", "asf", "avi", "flv", "vob"]},
    **{f"h264.{suffix}": H264 for suffix in ["wtv", "nut", "h264"]},
    **{f"hevc.{suffix}": HEVC for suffix in ["ts", "mp4", "mkv", "hevc"]},
    **{f"mpeg2.{suffix}": MPEG2 for suffix in ["ts", "mpg", "vob", "mxf", "wtv", "m2v"]},
    **{f"mpeg4.{suffix}": MPEG4 for suffix in ["avi", "asf", "mp4"]},
    "vp9.webm": "-c:v libvpx-vp9 -deadline realtime -cpu-used 8 -pix_fmt yuv420p",
    "vp8.ogv": "-c:v libvpx -deadline realtime",
    "theora.ogv": "-c:v libtheora -q:v 8",
    "av1.mkv": "-c:v libaom-av1 -usage realtime -cpu-used 8 -pix_fmt yuv420p",
    "wmv2.wmv": "-c:v wmv2 -q:v 2",
    "rv20.rm": "-c:v rv20 -q:v 2",
    "prores.mov": "-c:v prores",
    "ffv1.mkv": "-c:v ffv1",
    "dv.dv": "-s 720x576 -pix_fmt yuv420p -sws_flags neighbor -ac 2",
    "mjpeg.mjpeg": "-q:v 2",
    "gif.gif": "",
    "apng.apng": "",
}


def decode_frame_number(grey: NDArray[np.uint8]) -> int:
    """Each frame shows its number as eight black or white bars."""
    return int(np.packbits(grey[len(grey) // 2, grey.shape[1] // 16 :: grey.shape[1] // 8][:8] > 127)[0])


def run_ffmpeg(*arguments: str | Path, stdin: bytes = b"") -> bytes:
    return subprocess.run(["ffmpeg", "-v", "fatal", *arguments], input=stdin, stdout=subprocess.PIPE, check=True).stdout


def main() -> None:
    bars = np.repeat(np.unpackbits(np.arange(COUNT, dtype=np.uint8)[:, None], axis=1) * np.uint8(255), WIDTH // 8, 1)
    frames = np.repeat(bars[:, None], HEIGHT, 1).tobytes()
    source = f"-f rawvideo -pix_fmt gray -s {WIDTH}x{HEIGHT} -r {RATE} -i - -f lavfi -t 8 -i sine=r=48000".split()
    print(f"{'file':14}{'by number':>12}{'by ffmpeg':>12}{'gaps':>6}")
    with tempfile.TemporaryDirectory() as directory:
        for name, options in FILES.items():
            path = Path(directory) / name
            run_ffmpeg(*source, *options.split(), "-threads", "1", path, stdin=frames)
            footage = SelectedFrameReader(path, list_programmes(path)[0], WIDTH * HEIGHT)
            by_number = [RATE * time - decode_frame_number(cells) for frame in footage for time, cells in frame.samples]
            by_ffmpeg = []
            for seconds in MOMENTS:
                # Mapping the sound too makes ffmpeg count from the start of the file, as a player does.
                output = f"-ss {seconds} -frames:v 1 -s {WIDTH}x{HEIGHT} -pix_fmt gray -f rawvideo -".split()
                grey = np.frombuffer(run_ffmpeg("-i", path, *output, "-t", "0", "-f", "null", "-"), np.uint8)
                actual = read_frame_at(path, seconds + 0.5 / RATE, WIDTH * HEIGHT).grey
                by_ffmpeg.append(decode_frame_number(grey.reshape(HEIGHT, WIDTH)) - decode_frame_number(actual))
            print(f"{name:14}{max(by_number, key=abs):12.1f}{max(by_ffmpeg, key=abs):12}{len(footage.gaps):6}")


if __name__ == "__main__":
    main()
