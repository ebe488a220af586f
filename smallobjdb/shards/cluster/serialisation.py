"""Serialisation of requests and responses between a client and its workers."""

import io
import pickle
import socket
import traceback
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from smallobjdb.errors import Error

_MIN_NARROWED_SIZE = 1024  # Narrowing a shorter array costs more than it saves.


class _Pickler(pickle.Pickler):
    """Narrows integer arrays to the smallest dtype of their range. Search results are mostly 64-bit ids and ranks."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray and value.dtype.kind == "i" and value.size >= _MIN_NARROWED_SIZE:
            minimum = int(value.min())
            narrow_dtype = np.min_scalar_type(int(value.max()) - minimum)
            if narrow_dtype.itemsize < value.itemsize:
                return _widen_offsets, ((value - minimum).astype(narrow_dtype), value.dtype.type(minimum))
        return NotImplemented


def _widen_offsets(offsets: NDArray[Any], minimum: np.signedinteger[Any]) -> NDArray[Any]:
    return np.add(offsets, minimum, dtype=minimum.dtype)


def pack_message(value: object) -> bytes:
    file = io.BytesIO()
    _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(value)
    return file.getvalue()


def pack_result(function: Callable[[], Any]) -> bytes:
    """Pickle the result or the exception of `function` immediately, while the snapshot it may refer to is open."""
    try:
        return pack_message((function(), None))
    except Exception as error:
        if not isinstance(error, Error):
            error.add_note(f"On a worker at {socket.gethostname()}:\n{traceback.format_exc()}")
        return pack_message((None, error))


def unpack_result(response: bytes) -> Any:
    result, error = pickle.loads(response)
    if error:
        raise error
    return result
