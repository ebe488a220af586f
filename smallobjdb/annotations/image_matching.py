"""Matching the images of a COCO file to stored pictures, although the annotation tool has renamed or moved them."""

import re
import unicodedata
import warnings
from collections import defaultdict
from dataclasses import dataclass
from pathlib import PureWindowsPath
from urllib.parse import unquote

from smallobjdb.annotations.coco import CocoFile, CocoImage
from smallobjdb.errors import Error, Notice
from smallobjdb.shards.view import View
from smallobjdb.storage import sources
from smallobjdb.storage.ids import to_local_id
from smallobjdb.storage.snapshot import Snapshot

_MAX_START_ERROR_SECONDS = 2e-3  # Exports round times to milliseconds.
_TOOL_AFFIXES = (
    # Roboflow: market_jpg.rf.HASH.jpg
    re.compile(r"(_(jpe?g|png|tiff?|webp|bmp|gif|heic|avif))?\.rf\.[0-9a-z]+$", re.IGNORECASE),
    # Label Studio: HASH-market.jpg, HASH__market.jpg or UUID-market.jpg. Eight digits that form a date are no hash.
    re.compile(r"^(?!(19|20)\d\d[01]\d[0-3]\d[-_])([0-9a-f]{32}|[0-9a-f]{8}((-[0-9a-f]{4}){3}-[0-9a-f]{12})?)(-|__)"),
)


@dataclass(frozen=True)
class _StoredFile:
    parts: tuple[str, ...]
    picture_ids: list[int]
    starts: list[float] | None
    """For a video, each picture's offset in seconds."""


def normalize_name(name: str) -> str:
    """Remove case and punctuation, which tools change when they sanitize a name. Adjacent numbers stay separate."""
    name = unicodedata.normalize("NFC", name).casefold()
    return "-".join(re.sub(r"[\W_]", "", part) for part in re.split(r"(?<=\d)[\W_]+(?=\d)", name))


def match_images(view: View, coco: CocoFile) -> dict[str, int]:
    """Return the stored picture's id for each image id. Warn of the images that match none."""
    matches = {
        image_id: image.picture_id
        for image_id, image in coco.images.items()
        if image.picture_id is not None and _has_valid_picture_id(view, image.picture_id, image.file_name)
    }
    if len(matches) < len(coco.images):
        matches |= _match_by_name(view, coco, [image_id for image_id in coco.images if image_id not in matches])
    unmatched = [image.file_name for image_id, image in coco.images.items() if image_id not in matches]
    if unmatched and not matches:
        raise Error(f"None of the images of {coco.path} is in this store; the first is {unmatched[0]!r}.")
    if unmatched:
        message = f"Skipped {len(unmatched)} of the images of {coco.path}, which match no stored picture"
        warnings.warn(f"{message}; the first is {unmatched[0]!r}.", Notice, stacklevel=4)
    return matches


def _has_valid_picture_id(view: View, picture_id: int, file_name: str) -> bool:
    """Check the file name too, because the export may come from another store."""
    is_alive = 0 <= picture_id < 1 << 62 and view.pictures.get_live_mask([picture_id])[0]
    return (
        bool(is_alive)
        and _split_path(view.call_owner_shard(picture_id, _read_path))[-1:] == _split_path(file_name)[-1:]
    )


def _match_by_name(view: View, coco: CocoFile, image_ids: list[str]) -> dict[str, int]:
    """Match by path suffix, and the remaining images by normalized stem."""
    stems = {image_id: _list_stems(coco.images[image_id].file_name) for image_id in image_ids}
    files_by_stem, stored_directories = defaultdict(list), set[str]()
    for shard_files, shard_directories in view.map_shards(
        _find_files, {stem for variants in stems.values() for stem in variants}
    ):
        stored_directories |= shard_directories
        for file_stem, file in shard_files:
            files_by_stem[file_stem].append(file)

    matches: dict[str, int] = {}
    image_by_file: dict[tuple[tuple[str, ...], int], CocoImage] = {}

    def add_match(image_id: str, files: list[_StoredFile], *, is_exact: bool) -> None:
        image = coco.images[image_id]
        candidates = [(file.parts, picture_id) for file in files for picture_id in _select_pictures(file, image)]
        candidates = [candidate for candidate in candidates if candidate[1] == image.picture_id] or candidates
        if (count := len({picture_id for _, picture_id in candidates})) > 1:
            raise Error(f"In {coco.path}, the image {image.file_name!r} matches {count} stored pictures.")
        # A `picture` key that contradicts an approximate match identifies a different file of the same name.
        if not candidates or not (is_exact or image.picture_id in (None, candidates[0][1])):
            return
        other = image_by_file.setdefault(candidates[0], image)
        if not is_exact and other != image:
            raise Error(
                f"In {coco.path}, the images {other.file_name!r} and {image.file_name!r} match the same stored "
                "picture. Export each image once, without augmentation."
            )
        matches[image_id] = candidates[0][1]

    paths = {image_id: _split_path(coco.images[image_id].file_name) for image_id in image_ids}
    for image_id, parts in paths.items():
        files = files_by_stem[_normalize_stem(coco.images[image_id].file_name)]
        add_match(image_id, [file for file in files if file.parts[-len(parts) :] == parts], is_exact=True)
    preserves_directories = any(len(paths[image_id]) > 1 for image_id in matches)
    for image_id in [image_id for image_id in image_ids if image_id not in matches]:
        directories = _split_path(unquote(coco.images[image_id].file_name))[:-1]
        stem = next((stem for stem in stems[image_id] if files_by_stem[stem]), None)
        if stem is None:
            continue
        depths = [_count_common_suffix(directories, file.parts[:-1]) for file in files_by_stem[stem]]
        has_affix = len(stems[image_id]) > 2
        # day1/0001.jpg is not day2/0001.jpg. Only a directory that the tool has added, such as images/, is ignored.
        has_other_directory = directories and not (max(depths) or has_affix)
        if has_other_directory and (preserves_directories or _mask_digits(directories[-1]) in stored_directories):
            continue
        files = [file for file, depth in zip(files_by_stem[stem], depths, strict=True) if depth == max(depths)]
        extension = PureWindowsPath(coco.images[image_id].file_name).suffix.lower()
        files = [file for file in files if file.parts[-1].lower().endswith(extension)] or files
        add_match(image_id, files, is_exact=False)
    return matches


def _split_path(path: str) -> tuple[str, ...]:
    return PureWindowsPath(unicodedata.normalize("NFC", path)).parts  # It splits at both kinds of slash.


def _normalize_stem(path: str) -> str:
    return normalize_name(PureWindowsPath(path).stem)


def _list_stems(file_name: str) -> list[str]:
    """Return the normalized stem as written, then URL-decoded, then after the removal of each affix of a tool."""
    stem = PureWindowsPath(re.sub(r"^.*[?&]d=", "", unquote(file_name))).stem  # Label Studio: /local-files/?d=PATH
    stems = [_normalize_stem(file_name), normalize_name(stem)]
    while affix := next((match for pattern in _TOOL_AFFIXES if (match := pattern.search(stem))), None):
        stem = stem[: affix.start()] + stem[affix.end() :]
        stems.append(normalize_name(stem))
    return stems


def _mask_digits(name: str) -> str:
    return re.sub(r"\d+", "0", name)


def _count_common_suffix(first: tuple[str, ...], second: tuple[str, ...]) -> int:
    return max(count for count in range(len(first) + 1) if not count or first[-count:] == second[-count:])


def _select_pictures(file: _StoredFile, image: CocoImage) -> list[int]:
    if file.starts is None or image.start is None:
        return file.picture_ids
    frames = zip(file.picture_ids, file.starts, strict=True)
    return [picture_id for picture_id, start in frames if abs(start - image.start) < _MAX_START_ERROR_SECONDS]


def _read_path(snapshot: Snapshot, picture_id: int) -> str:
    return snapshot.get_source(int(snapshot.rows.get_rows(to_local_id(picture_id))["source"])).path


def _find_files(snapshot: Snapshot, stems: set[str]) -> tuple[list[tuple[str, _StoredFile]], set[str]]:
    """Return one shard's files that have any of `stems`, and the masked names of all its parent directories."""
    files, directories = [], set[str]()
    for source in sources.iter_sources(snapshot):
        if source.removed:
            continue
        parts = _split_path(source.path)
        directories.update(parts[-2:-1])
        if (stem := _normalize_stem(source.path)) in stems:
            local_ids = source.list_picture_ids()
            starts = snapshot.rows.get_rows(local_ids)["start"].tolist() if source.kind == "video" else None
            files.append((stem, _StoredFile(parts, (local_ids + snapshot.base).tolist(), starts)))
    return files, set(map(_mask_digits, directories))
