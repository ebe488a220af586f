"""Rebuild the region networks and their hyperplanes from a seed, and install them in the package.

python -m training.regions FONTS PHOTOS WORK --video FILE [--video FILE...] --seconds 420

Each step is skipped or resumed if WORK holds its result, so the command can be interrupted.
"""

import argparse
import shutil
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from smallobjdb.features.regions.records import WEIGHTS_DIRECTORY
from training.assets import pack_assets
from training.hyperplanes import fit_hyperplanes
from training.tracks import pack_region_pairs

NETWORKS = "detector", "embedder"


def train_stage(stage: int, asset_directory: Path, work_directory: Path, seconds: float, seed: int) -> None:
    """Train both networks at once, each in its own process, and install them."""
    arguments = [str(value) for value in (asset_directory, work_directory, stage, seconds, "--seed", seed)]
    processes = [subprocess.Popen([sys.executable, "-m", "training.stages", name, *arguments]) for name in NETWORKS]
    exit_codes = [process.wait() for process in processes]
    if any(exit_codes):
        sys.exit(f"Stage {stage} failed.")
    for name in NETWORKS:
        shutil.copy(work_directory / f"{name}.onnx", WEIGHTS_DIRECTORY)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in "font_directory", "photo_directory", "work_directory":
        parser.add_argument(name, type=Path)
    parser.add_argument("--video", type=Path, action="append", required=True)
    parser.add_argument("--seconds", type=float, required=True, help="for each of the two stages")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    asset_directory, seed = arguments.work_directory / "assets", arguments.seed
    pack_assets(arguments.font_directory, arguments.photo_directory, arguments.video, asset_directory, seed)
    train_stage(1, asset_directory, arguments.work_directory, arguments.seconds, seed)
    if not (asset_directory / "pairs.pickle").exists():
        # A process loads each network once, so the first stage's detector runs in a process of its own.
        with ProcessPoolExecutor(1) as pool:
            pool.submit(pack_region_pairs, asset_directory).result()
    train_stage(2, asset_directory, arguments.work_directory, arguments.seconds, seed)
    np.save(WEIGHTS_DIRECTORY / "hyperplanes.npy", fit_hyperplanes(asset_directory, seed))


if __name__ == "__main__":
    main()
