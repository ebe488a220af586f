"""Lists of records that render as crops in a notebook, and convert to a DataFrame."""

import html
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, SupportsIndex, overload

from smallobjdb.errors import Error
from smallobjdb.records import Record
from smallobjdb.shards.view import OpenArguments, View

if TYPE_CHECKING:
    import pandas

    from smallobjdb.api import Archive

_MAX_FIGURES = 48  # A notebook embeds every figure, so this bounds its file size.
_THUMBNAIL_SIDE = 240
_TIME_COLUMNS = ("time", "first", "last")


def reopen(origin: OpenArguments) -> Archive:
    """Open an archive again for reading, with the scheduler and `partial` that it had."""
    from smallobjdb.api import open

    return open(origin.path, scheduler=origin.scheduler, partial=origin.partial)


class Results[R: Record](list[R]):
    """A list that also stores its record type and the archive's address."""

    def __init__(self, records: Iterable[R], record_type: type[R], source: View | OpenArguments) -> None:
        """Records from a view that lacks a shard are marked as partial."""
        if isinstance(source, View):
            records, source = map(source.mark_partial, records), source.origin
        super().__init__(records)
        self._record_type, self._origin = record_type, source

    @overload
    def __getitem__(self, index: SupportsIndex, /) -> R: ...

    @overload
    def __getitem__(self, index: slice, /) -> Results[R]: ...

    def __getitem__(self, index: SupportsIndex | slice, /) -> R | Results[R]:
        if isinstance(index, slice):
            return Results(super().__getitem__(index), self._record_type, self._origin)
        return super().__getitem__(index)

    def to_pandas(self) -> pandas.DataFrame:
        """Return the command line's rows and columns, with times as timestamps."""
        try:
            import pandas
        except ImportError:
            raise Error("A DataFrame needs pandas: pip install pandas") from None

        frame = pandas.DataFrame([record.as_row() for record in self], columns=self._record_type.columns())
        for name in frame.columns.intersection(_TIME_COLUMNS):
            frame[name] = pandas.to_datetime(pandas.Series([getattr(record, name) for record in self], dtype=object))
        if "id" in frame and frame["id"].dtype.kind == "f":  # Integer ids with a missing one must not become floats.
            frame["id"] = pandas.Series([record.as_row()["id"] for record in self], dtype=object)
        return frame

    def _repr_html_(self) -> str | None:
        """Returning None makes a notebook show the list as text."""
        if "picture" not in self._record_type.columns():
            return None
        try:
            with reopen(self._origin) as archive:  # A notebook shows a result after its `with` block has ended.
                figures = "".join(_render_figure(archive, record.as_row()) for record in self[:_MAX_FIGURES])
        except Error:
            return None
        count = f"{len(self):,} {'row' if len(self) == 1 else 'rows'}"
        truncation_note = f", of which the first {_MAX_FIGURES} are shown" if len(self) > _MAX_FIGURES else ""
        return f'<div style="display:flex;flex-wrap:wrap;gap:12px">{figures}</div><p>{count}{truncation_note}</p>'


def _render_figure(archive: Archive, row: dict[str, Any]) -> str:
    from smallobjdb.media.drawing import encode_data_url

    try:
        source = encode_data_url(
            archive.crop(row["picture"], row.get("box"), shape=4 / 3, side=_THUMBNAIL_SIDE, seek=False)
        )
        image = f'<img src="{source}" alt="" style="width:140px;height:105px;object-fit:contain;background:#8882">'
    except Error:  # The picture has been removed, or the store has no previews.
        image = ""
    if "path" in row:
        title = Path(row["path"]).name
        details = [f"{row['confidence']:.0%}" if "confidence" in row else None, row["channel"], row["time"]]
    else:
        title, details = row["name"] or f"Object {row['object']}", [f"{row['instances']:,} instances"]
    lines = (text.encode(errors="replace").decode() for text in (title, " · ".join(filter(None, details))))
    caption = "<br>".join(map(html.escape, lines))
    return (
        f'<figure style="margin:0;width:140px;font:11px/1.4 sans-serif;overflow-wrap:anywhere">{image}'
        f'<figcaption class="tex2jax_ignore mathjax_ignore">{caption}</figcaption></figure>'
    )
