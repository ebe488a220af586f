"""Convert FlickrBelgaLogos (Letessier, Buisson and Joly, 2012) or BelgaLogos to a mining data set.

    python -m datasets.belga DIRECTORY OUTPUT

Download and unpack its images and ground truth into DIRECTORY yourself; they are for research only. Ingest the images,
then run `smallobjdb evaluate STORE OUTPUT`.

A line of the ground truth is an instance's name, its logo, its image, optionally its type and its state, and then the
left, top, right and bottom of its box. Instances of state 0, which the set's authors call junk, are left out.
"""

import argparse
from pathlib import Path

from datasets.mining_sets import TruthLine, format_summary, write_mining_set
from smallobjdb.errors import Error

GROUND_TRUTHS = ("groundtruth.txt", "qset3_internal_and_local.gt")  # of FlickrBelgaLogos, and of BelgaLogos


def read_ground_truth(directory: Path) -> list[TruthLine]:
    file = next((path for name in GROUND_TRUTHS for path in sorted(directory.rglob(f"{name}*"))), None)
    if file is None:
        raise Error(f"{directory} holds neither {' nor '.join(GROUND_TRUTHS)}.")
    images = {path.name: path for path in sorted(directory.absolute().rglob("*.jpg"))}
    truth = []
    for line_number, line in enumerate(file.read_text("utf-8-sig", "surrogateescape").splitlines(), 1):
        if not line.strip():
            continue
        try:
            _, logo, image, *fields = line.split()
            left, top, right, bottom = map(int, fields[-4:])
        except ValueError:
            raise Error(
                f"{file}, line {line_number}: expected an instance, a logo, an image and four corners."
            ) from None
        if fields[-5:-4] == ["0"] or right <= left or bottom <= top:
            continue
        if image not in images:
            raise Error(f"{file}, line {line_number}: {image} is not under {directory}; unpack the images there.")
        truth.append(TruthLine(path=str(images[image]), label=logo, box=[left, top, right - left, bottom - top]))
    if not truth:
        raise Error(f"{file} holds no instances.")
    return truth


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path, help="where the download was unpacked")
    parser.add_argument("output", type=Path, help="the directory for the set; no picture is copied")
    args = parser.parse_args()
    try:
        truth = read_ground_truth(args.directory)
        write_mining_set(truth, args.output)
    except (Error, OSError) as error:
        parser.error(str(error))
    print(format_summary(truth, args.output))


if __name__ == "__main__":
    main()
