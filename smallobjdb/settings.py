"""The settings that `init` fixes for a store."""

from dataclasses import dataclass
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from smallobjdb.errors import UsageError

MAX_MINIBOFS = 64
MAX_FEATURES = 65_535
MAX_WORKING_PIXELS = 16_000_000  # SIFT's workspace for one thread grows with this


@dataclass(frozen=True, kw_only=True)
class Settings:
    timezone: str = "UTC"
    """Defines day boundaries, and applies to times without a UTC offset."""
    photo_pixels: int = 2_100_000
    """A larger photo is downscaled to this working size before feature extraction."""
    frame_pixels: int = 921_600
    """The same for frames of a recording: 1280 by 720, which broadcast graphics are designed to survive."""
    features: int = 4000
    """The maximum number of features per picture, distributed across it."""
    frame_density: int = 1550
    """New features indexed per megapixel of a frame. Higher values find smaller objects, at 36 bytes each."""
    minibofs: int = 16
    """The paper's m: how many MiniBOFs index each picture."""
    scenes_only: bool = False
    """Keep no local features or pixels, so that only `similar` and `scenes` work."""

    def __post_init__(self) -> None:
        limits = {
            "photo_pixels": (4096, MAX_WORKING_PIXELS),
            "frame_pixels": (4096, MAX_WORKING_PIXELS),
            "features": (1, MAX_FEATURES),
            "frame_density": (1, 100_000),
            "minibofs": (1, MAX_MINIBOFS),
        }
        for name, (minimum, maximum) in limits.items():
            if not minimum <= getattr(self, name) <= maximum:
                raise UsageError(f"{name} must be in [{minimum}, {maximum}], got {getattr(self, name)}.")
        try:
            ZoneInfo(self.timezone)
        except ZoneInfoNotFoundError, ValueError, OSError:
            raise UsageError(f"timezone must be a time zone such as Europe/Paris, got {self.timezone!r}.") from None

    @property
    def zone(self) -> ZoneInfo:
        return ZoneInfo(self.timezone)
