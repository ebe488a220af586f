"""XMP sidecars that list the objects in a photo as keywords."""

import os
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from xml.sax.saxutils import escape

from smallobjdb.errors import Notice
from smallobjdb.escaping import escape_controls
from smallobjdb.exports.files import MAX_NAME_BYTES, write_file
from smallobjdb.exports.findings import Finding, Findings

_SIDECAR_TEMPLATE = """\
<?xml version="1.0" encoding="UTF-8"?>
<x:xmpmeta xmlns:x="adobe:ns:meta/" x:xmptk="smallobjdb">
 <rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
  <rdf:Description rdf:about="" xmlns:dc="http://purl.org/dc/elements/1.1/" xmlns:smallobjdb="urn:smallobjdb:xmp:1/">
{}  </rdf:Description>
 </rdf:RDF>
</x:xmpmeta>
"""
_SIDECAR_HEADER = _SIDECAR_TEMPLATE.partition("{}")[0].encode()


def write_sidecars(findings: Findings, output_directory: Path) -> list[Path]:
    """`a/b.jpg` gives `a/b.jpg.xmp`, relative to the photos' common parent directory.

    Where that name exceeds `MAX_NAME_BYTES`, it gives `a/b.xmp`, the other convention.
    """
    photos: dict[Path, list[Finding]] = defaultdict(list)
    for finding in findings.rows:
        # An in-memory picture has a name instead of a path, and no file to attach a sidecar to.
        if finding.picture.kind == "photo" and Path(finding.row.path).is_absolute():
            photos[Path(os.path.normpath(finding.row.path))].append(finding)
    common_parent = os.path.commonpath([path.parent for path in photos]) if photos else ""
    targets: dict[Path, list[Finding]] = {}
    for path in sorted(photos, key=lambda path: len(os.fsencode(path.name))):
        names = (name for name in (f"{path.name}.xmp", f"{path.stem}.xmp") if len(os.fsencode(name)) <= MAX_NAME_BYTES)
        candidates = (output_directory / path.relative_to(common_parent).with_name(name) for name in names)
        if target := next((candidate for candidate in candidates if candidate not in targets), None):
            targets[target] = photos[path]
        else:
            warnings.warn(
                f"{path} gets no sidecar: its name would exceed {MAX_NAME_BYTES} bytes.", Notice, stacklevel=2
            )
    if foreign_sidecars := [target for target in targets if _is_foreign_sidecar(target)]:
        others = f" and {len(foreign_sidecars) - 1:,} more" if len(foreign_sidecars) > 1 else ""
        warnings.warn(
            f"Another program has written {foreign_sidecars[0]}{others}, which is left as it is.", Notice, stacklevel=2
        )
    return [
        write_file(target, _format_sidecar(targets[target])) for target in sorted(targets.keys() - foreign_sidecars)
    ]


def _is_foreign_sidecar(target: Path) -> bool:
    """Whether another program wrote `target`. It may contain the only copy of ratings, captions and edits."""
    try:
        return not target.read_bytes().startswith(_SIDECAR_HEADER)
    except OSError:
        return target.is_file()


def _format_sidecar(rows: list[Finding]) -> str:
    pages = [f"page {finding.picture.page}: {finding.subject.label}" for finding in rows if finding.picture.page]
    return _SIDECAR_TEMPLATE.format(
        _format_bag("dc:subject", (finding.subject.label for finding in rows)) + _format_bag("smallobjdb:pages", pages)
    )


def _format_bag(name: str, texts: Iterable[str]) -> str:
    lines = dict.fromkeys(escape(escape_controls(re.sub(r"[ \t\r\n]+", " ", text).strip())) for text in texts)
    items = "".join(f"    <rdf:li>{line}</rdf:li>\n" for line in lines)
    return items and f"   <{name}><rdf:Bag>\n{items}   </rdf:Bag></{name}>\n"
