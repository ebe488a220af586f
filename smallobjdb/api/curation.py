"""What users decide about objects: `name`, `hide`, `merge`, `reject`, `confirm`, `split`, and the crops they leave."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, Unpack, cast

from smallobjdb.analytics.locations import round_box
from smallobjdb.analytics.records import CropRole, KeptCrop, MergePreview, Object, Reviewed
from smallobjdb.api.context import ArchiveContext, ObjectKey, PathLike, operation, resolve_path
from smallobjdb.api.objects import build_object_records
from smallobjdb.api.results import Results
from smallobjdb.arguments import PageRange
from smallobjdb.boxes import Box
from smallobjdb.cancellation import CallOptions
from smallobjdb.catalog import corrections, crops, curation, instances, maintenance
from smallobjdb.catalog.listing import list_object_views, make_object_view
from smallobjdb.catalog.transaction import CatalogTransaction, edit_catalog
from smallobjdb.errors import UsageError


@operation("name")
def name_object(context: ArchiveContext, object: ObjectKey, text: str | None = None, *, undo: bool = False) -> Object:
    """Give an object a name, or with `undo` take its name away."""
    return commit_curation(
        context, partial(curation.set_name, object_id=int(object), text=None if undo else validate_name(text))
    )[0]


@operation("hide")
def hide_objects(
    context: ArchiveContext, *objects: ObjectKey | Iterable[ObjectKey], undo: bool = False
) -> list[Object]:
    """Leave objects out of lists, now and after any later mining, or with `undo` show them again."""
    return commit_curation(context, partial(curation.set_hidden, ids=_flatten_ids(objects), hidden=not undo))


@operation("merge")
def merge_objects(
    context: ArchiveContext,
    *objects: ObjectKey | Iterable[ObjectKey],
    undo: bool = False,
    alone: bool = False,
    **options: Unpack[CallOptions],
) -> list[Object]:
    """Make objects one, under the first one's id, or with `undo` part them again. Returns what they are now.

    An object that is parted keeps those that had been merged into it, unless `alone` leaves them with the parent.
    """
    if alone and not undo:
        raise UsageError("`alone` requires `undo`.")
    return commit_curation(
        context,
        partial(
            partial(curation.unmerge_objects, alone=alone) if undo else curation.merge_objects,
            ids=_flatten_ids(objects),
        ),
    )


@operation("preview_merge")
def preview_merge(context: ArchiveContext, *objects: ObjectKey | Iterable[ObjectKey]) -> MergePreview:
    """What `merge` would make of these objects. It changes nothing."""
    with context.shards.read() as view:
        parts, draft = (
            build_object_records(context, view, list_object_views(view, _flatten_ids(objects))),
            CatalogTransaction(view),
        )
        (head,) = curation.merge_objects(draft, _flatten_ids(objects))
        draft.update_totals()
        (merged,) = build_object_records(context, view, [make_object_view(draft.get_family(head))])
        shared = sum(entry.instance_count for entry in parts) - merged.instance_count
        return view.mark_partial(MergePreview(merged, tuple(parts), shared))


@operation("reject")
def reject_instance(
    context: ArchiveContext,
    object: ObjectKey,
    *,
    picture: int,
    box: Box | None = None,
    each_picture: bool = False,
    undo: bool = False,
    **options: Unpack[CallOptions],
) -> Object:
    """Say that an instance is not the object. Its whole appearance goes, and so do the same look-alike's others.

    `box` is needed only where the picture holds several. `each_picture` leaves the rest of the appearance alone.
    """
    return _apply_correction(
        context, corrections.reject_instance, instances.REJECTED, object, picture, box, each_picture, undo
    )


@operation("confirm")
def confirm_instance(
    context: ArchiveContext,
    object: ObjectKey,
    *,
    picture: int,
    box: Box | None = None,
    from_box: Box | None = None,
    all_instances: bool = False,
    each_picture: bool = False,
    undo: bool = False,
    **options: Unpack[CallOptions],
) -> Object:
    """Say that an instance is the object, which makes it an exemplar. A `box` adds an instance, or moves one.

    With `from_box`, the instance there is moved to `box` in this picture, however short or long the distance.
    With `all_instances`, the same change of box applies to every present and future instance.
    """
    if all_instances:
        if box is None:
            raise UsageError("`all_instances` requires `box`, which is the instance's new box.")

        def redraw_instances(draft: CatalogTransaction) -> list[int]:
            if undo:
                corrections.undo_redraw(draft, int(object), int(picture), box)
            else:
                corrections.redraw_instances(draft, int(object), int(picture), from_box or box, box)
            return [int(object)]

        return commit_curation(context, redraw_instances)[0]
    if from_box is None:
        return _apply_correction(
            context, corrections.confirm_instance, instances.CONFIRMED, object, picture, box, each_picture, undo
        )
    if box is None:
        raise UsageError("`from_box` requires `box`, which is the instance's new position.")

    def move_instance(draft: CatalogTransaction) -> list[int]:
        from smallobjdb.catalog.watches import search_pending

        (corrections.undo_move if undo else corrections.move_instance)(draft, int(object), int(picture), from_box, box)
        search_pending(draft, context.progress)
        return [int(object)]

    return commit_curation(context, move_instance)[0]


@operation("split")
def split_object(
    context: ArchiveContext,
    object: ObjectKey,
    *,
    picture: int | Iterable[int] = (),
    box: Box | None = None,
    undo: bool = False,
    **options: Unpack[CallOptions],
) -> list[Object]:
    """Make a new object of the instances in these pictures, and of those more like them than like the rest.

    Returns the new object and then the old one. `undo` takes the id of either, and returns the old one.
    """
    from smallobjdb.catalog import splitting

    pictures = [int(entry) for entry in (picture if isinstance(picture, Iterable) else [picture])]
    if undo:
        return commit_curation(context, partial(splitting.undo_split, object_id=int(object), pictures=pictures))
    if not pictures:
        raise UsageError("Give at least one picture whose instance is to be split off.")
    return commit_curation(context, partial(splitting.split_object, object_id=int(object), pictures=pictures, box=box))


@operation("read_review")
def import_review(
    context: ArchiveContext, coco: PathLike, *, undo: bool = False, **options: Unpack[CallOptions]
) -> Results[Reviewed]:
    """Take over a COCO export that has been reviewed in another tool, as one change.

    In the file's images, each box that it holds is confirmed, moved or added, and each that it lacks is rejected.
    """
    from smallobjdb.annotations.coco import read_coco
    from smallobjdb.annotations.review import apply_review

    context.prepare_write()
    coco_file = read_coco(Path(resolve_path(coco)))
    with edit_catalog(context.shards, "curation") as draft:
        rows = [
            Reviewed(object_id, make_object_view(draft.get_family(object_id)).name, **dict[str, Any](counts))
            for object_id, counts in apply_review(draft, coco_file, undo=undo).items()
        ]
        return Results(rows, Reviewed, draft.archive)


@operation("crops")
def list_or_drop_crops(
    context: ArchiveContext,
    object: ObjectKey | None = None,
    *,
    drop: bool = False,
    limit: int | None = None,
    offset: int = 0,
) -> Results[KeptCrop]:
    """The small crops by which watched and curated objects are recognised after their pictures have gone.

    `drop` deletes and returns those of removed pictures, or with `object` all of that object's. A watch ends with
    its last design, and `compact` then clears the bytes from the disk.
    """
    page = PageRange(limit, offset)
    if not drop:
        with context.shards.read() as view:
            draft = CatalogTransaction(view)
            return Results(
                [_build_crop_record(draft, entry) for entry in page.paginate(_read_object_crops(draft, object))],
                KeptCrop,
                view,
            )
    context.prepare_write()
    with edit_catalog(context.shards, "curation") as draft:
        selected_crops = _read_object_crops(draft, object)
        selected_crops = [
            entry
            for entry in selected_crops
            if object is not None or maintenance.is_picture_removed(draft.archive, entry)
        ]
        rows = [_build_crop_record(draft, entry) for entry in selected_crops]
        for entry in reversed(selected_crops):
            maintenance.drop_crop(draft, entry)
        return Results(page.paginate(rows), KeptCrop, draft.archive)


def _apply_correction(
    context: ArchiveContext,
    correction: Callable[..., None],
    origin: int,
    object: ObjectKey,
    picture: int,
    box: Box | None,
    each_picture: bool,
    undo: bool,
) -> Object:
    def change(draft: CatalogTransaction) -> list[int]:
        from smallobjdb.catalog.watches import search_pending

        if undo:
            corrections.undo_correction(draft, int(object), int(picture), box, origin)
        else:
            correction(draft, int(object), int(picture), box, each_picture=each_picture)
            search_pending(draft, context.progress)
        return [int(object)]

    return commit_curation(context, change)[0]


def commit_curation(context: ArchiveContext, change: Callable[[CatalogTransaction], list[int]]) -> list[Object]:
    """Commit a change, and return the objects whose ids it returns."""
    context.prepare_write()
    with edit_catalog(context.shards, "curation") as draft:
        # An object that has no pictures left is deleted as soon as nothing of a user's holds it.
        before = {(family := draft.get_family(entry))[0].id: family for entry in change(draft)}
        draft.update_totals()
        after = [draft.get_family(entry) if entry in draft.objects else family for entry, family in before.items()]
    with context.shards.read() as view:
        return build_object_records(context, view, map(make_object_view, after))


def validate_name(text: str | None) -> str:
    if text is None or not text.strip():
        raise UsageError("A name cannot be empty.")
    return text


def _flatten_ids(arguments: tuple[ObjectKey | Iterable[ObjectKey], ...]) -> list[int]:
    ids = [int(entry) for item in arguments for entry in (item if isinstance(item, Iterable) else [item])]
    if not ids:
        raise UsageError("Give the id of at least one object.")
    return ids


def _read_object_crops(draft: CatalogTransaction, object_id: ObjectKey | None) -> list[crops.StoredCrop]:
    if object_id is None:
        return crops.read_crops(draft)
    return [crop for entry in draft.get_family(int(object_id)) for crop in crops.read_crops(draft, entry.id)]


def _build_crop_record(draft: CatalogTransaction, crop: crops.StoredCrop) -> KeptCrop:
    owner = make_object_view(draft.get_family(crop.object))
    return KeptCrop(
        object=owner.id,
        name=owner.name,
        role=cast("CropRole", crop.role),
        picture=crop.picture,
        box=None if crop.role == crops.CLIP else round_box(crop.extent),
        removed=maintenance.is_picture_removed(draft.archive, crop),
        bytes=len(content := crops.read_content(draft, crop) if crop.window else b""),
        png=content if content and crop.role != crops.CLIP else None,
    )
