"""Inference on the shipped ONNX networks. Each call uses one thread and releases the GIL."""

import functools
import os
import threading
from importlib.util import find_spec
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from smallobjdb.features.regions.records import WEIGHTS_DIRECTORY

# ONNX Runtime is over twice as fast as OpenCV's runtime, but has no wheel for Python 3.15.
_HAS_ONNX_RUNTIME = find_spec("onnxruntime") is not None
_OUTPUT_NAMES = {"detector": ["parts", "groups"], "embedder": ["embeddings"]}
_thread_state = threading.local()


@functools.cache
def _load_session(name: str) -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It must be set before the import.
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.enable_mem_pattern = False  # It would cache one memory plan for each input shape.
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(WEIGHTS_DIRECTORY / f"{name}.onnx", options, ["CPUExecutionProvider"])


def run_network(name: str, tensor: NDArray[np.float32]) -> list[NDArray[np.float32]]:
    """Return the outputs of the "detector" or the "embedder" for a (batch, 1, height, width) tensor."""
    if _HAS_ONNX_RUNTIME:
        return list(_load_session(name).run(_OUTPUT_NAMES[name], {"input": tensor}))
    networks = vars(_thread_state)  # An OpenCV network holds its input, so threads cannot share one.
    if name not in networks:
        networks[name] = cv2.dnn.readNetFromONNX(np.fromfile(WEIGHTS_DIRECTORY / f"{name}.onnx", np.uint8))
    networks[name].setInput(tensor)
    return list(networks[name].forward(_OUTPUT_NAMES[name]))
