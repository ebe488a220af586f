"""The hashing model: 256 hyperplanes that map a descriptor to a signature. See docs/internals/features.md."""

import functools
import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

import msgpack
import numpy as np
from numpy.typing import NDArray

from smallobjdb.errors import Error, get_error_type
from smallobjdb.features.keypoint_format import SIGNATURE_BITS

FORMAT = "smallobjdb model"
VERSION = 1
KIND = "rootsift-1"
"""Names the descriptor. Signatures of different kinds cannot be compared."""
DESCRIPTOR_LENGTH = 128
PLANE_STEPS = 32767  # fixed-point norm of a hyperplane's normal
DESCRIPTOR_STEPS = 16384  # fixed-point norm of a descriptor: its dot product with a normal fits in 32 bits
DEFAULT_FILE = Path(__file__).with_name("default.model")
MAX_FILE_BYTES = 1 << 20  # far above any model's size; bounds the read if `path` is some other, large file


@dataclass(frozen=True, eq=False)
class Model:
    """Bit j of a signature is set where normals[j] . descriptor + offsets[j] > 0, in integer arithmetic."""

    normals: NDArray[np.int16]
    """(256, 128)"""
    offsets: NDArray[np.int32]
    """(256,)"""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Model) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"Model({self.digest})"

    @functools.cached_property
    def digest(self) -> str:
        """A content hash of 16 hex digits."""
        return hashlib.sha256(self.to_bytes()).hexdigest()[:16]

    def to_bytes(self) -> bytes:
        return msgpack.packb(
            {
                "format": FORMAT,
                "version": VERSION,
                "kind": KIND,
                "normals": self.normals.astype("<i2").tobytes(),
                "offsets": self.offsets.astype("<i4").tobytes(),
            }
        )

    @staticmethod
    def from_bytes(data: bytes | memoryview, *, name: str = "The data") -> Model:
        """Parse and validate a model. `name` is the subject of error messages."""
        try:
            record = msgpack.unpackb(data)
        except ValueError:
            record = None
        if not isinstance(record, dict) or record.get("format") != FORMAT:
            raise Error(f"{name} is not a smallobjdb model, or is truncated.")
        if (record.get("version"), record.get("kind")) != (VERSION, KIND):
            raise Error(
                f"{name} is a model of version {record.get('version')} for {record.get('kind')} features, and this "
                f"release reads version {VERSION} for {KIND}; upgrade smallobjdb."
            )
        try:
            normals = np.frombuffer(record["normals"], "<i2").reshape(SIGNATURE_BITS, DESCRIPTOR_LENGTH)
            offsets = np.frombuffer(record["offsets"], "<i4").reshape(SIGNATURE_BITS)
        except KeyError, TypeError, ValueError:
            raise Error(f"{name} is a damaged model: it does not contain {SIGNATURE_BITS} hyperplanes.") from None
        if not np.allclose(np.linalg.norm(normals, axis=1), PLANE_STEPS, rtol=1e-3):
            raise Error(f"{name} is a damaged model: its normals do not all have norm {PLANE_STEPS}.")
        return Model(normals, offsets)

    def save(self, path: str | os.PathLike[str]) -> None:
        try:
            Path(path).write_bytes(self.to_bytes())
        except OSError as error:
            raise Error(f"The model cannot be written to {path}: {error.strerror}.") from None

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Model:
        try:
            with Path(path).open("rb") as file:
                return Model.from_bytes(file.read(MAX_FILE_BYTES), name=str(path))
        except OSError as error:
            raise get_error_type(error)(f"The model {path} cannot be read: {error.strerror}.") from None

    @staticmethod
    @functools.cache
    def load_default() -> Model:
        """The model shipped in the package, which training/train_model.py makes."""
        return Model.load(DEFAULT_FILE)
