"""The kernels compiled for the architecture's baseline CPU, without vector extensions."""

import os
import subprocess
import sys

import numpy as np
from numba.core.registry import cpu_target

from smallobjdb.features.extraction import extract_features
from smallobjdb.features.keypoint_format import unpack_keypoints
from smallobjdb.features.model import Model
from tests.support.photographs import load_photograph


def run_generic(*arguments):
    environment = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
    subprocess.run([sys.executable, *arguments], env=environment, check=True)


def test_simd_tests_pass_on_baseline_cpu(pytestconfig):
    [simd_tests] = (pytestconfig.rootpath / "tests").rglob("test_simd.py")
    run_generic("-m", "pytest", "-q", "-p", "no:cacheprovider", simd_tests)


def test_features_differ_by_no_more_than_rounding(tmp_path):
    run_generic("-m", __name__, tmp_path / "features.npz")
    generic, native = (
        np.load(tmp_path / "features.npz"),
        extract_features(load_photograph("camera"), Model.load_default(), max_count=60_000),
    )
    assert abs(len(generic["keypoints"]) - len(native)) <= 2 < len(native)
    distances = np.bitwise_count(native.signatures[:, None] ^ generic["signatures"]).sum(axis=2)
    assert (distances.min(axis=1) <= 1).mean() > 0.99
    matches = unpack_keypoints(generic["keypoints"])[distances.argmin(axis=1)]
    assert (abs(matches - unpack_keypoints(native.keypoints)) < 0.13).all(axis=1).mean() > 0.99


if __name__ == "__main__":
    assert cpu_target.target_context.codegen().magic_tuple()[1:] == ("generic", "")
    np.savez(sys.argv[1], **vars(extract_features(load_photograph("camera"), Model.load_default(), max_count=60_000)))
