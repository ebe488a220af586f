"""Routes that modify objects: name, hide, merge, split, confirm, reject and unwatch."""

from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Query
from pydantic import BaseModel, Field

from smallobjdb.analytics.records import Object
from smallobjdb.api import Archive
from smallobjdb.errors import UsageError
from smallobjdb.web.parameters import Id, Name, ServedArchive, WritableArchive, as_box
from smallobjdb.web.responses import (
    MAX_ROWS,
    AsciiJsonResponse,
    BoxField,
    build_page_model,
    build_row_model,
    create_list_response,
)

router = APIRouter(tags=["curation"])


class ObjectChangeRequest(BaseModel):
    exact: bool = Field(False, description="Fail with status 412 if an object has been merged into another.")

    def check_unmerged(self, archive: Archive, *object_ids: int) -> None:
        """A merged id resolves to its parent, which a page that was loaded before the merge does not mean."""
        for object_id in object_ids if self.exact else ():
            if (parent := archive.object(object_id)).id != object_id:
                label = parent.name or f"Object {parent.id}"
                raise HTTPException(412, f"Object {object_id} has been merged into {label}, so nothing was changed.")


class NameRequest(ObjectChangeRequest):
    object: Id
    text: Name | None = None
    undo: bool = False


class UnwatchRequest(ObjectChangeRequest):
    name: Name | None = None
    object: Id | None = None


class ObjectListRequest(ObjectChangeRequest):
    objects: list[Id] = Field(min_length=1, max_length=MAX_ROWS)
    undo: bool = False


class MergeRequest(ObjectListRequest):
    alone: bool = False


class DecisionRequest(BaseModel):
    object: Id
    picture: Id
    box: BoxField | None = None
    each_picture: bool = False
    undo: bool = False

    def get_keywords(self) -> dict[str, Any]:
        return {**self.model_dump(), "box": as_box(self.box)}


class ConfirmRequest(DecisionRequest):
    from_box: BoxField | None = None
    all_instances: bool = False


class SplitRequest(BaseModel):
    object: Id
    pictures: list[Id] = Field(default=[], max_length=MAX_ROWS)
    box: BoxField | None = None
    undo: bool = False


@router.post("/name", response_model=build_row_model(Object), name="name")
def rename_object(archive: WritableArchive, body: NameRequest) -> AsciiJsonResponse:
    """Set an object's name, or with `undo` clear it."""
    body.check_unmerged(archive, body.object)
    return AsciiJsonResponse(archive.name(body.object, body.text, undo=body.undo).as_row())


@router.post("/hide", response_model=build_page_model(Object), name="hide")
def hide_objects(archive: WritableArchive, body: ObjectListRequest) -> AsciiJsonResponse:
    """Exclude objects from lists, or with `undo` include them again."""
    body.check_unmerged(archive, *body.objects)
    return create_list_response(archive.hide(body.objects, undo=body.undo))


@router.post("/merge", response_model=build_page_model(Object), name="merge")
def merge_objects(archive: WritableArchive, body: MergeRequest) -> AsciiJsonResponse:
    """Merge objects under the first id, or with `undo` revert the merge."""
    if not body.undo:
        body.check_unmerged(archive, *body.objects)
    return create_list_response(archive.merge(body.objects, undo=body.undo, alone=body.alone))


@router.get("/merge")
def preview_merge(
    archive: ServedArchive, objects: Annotated[list[Id], Query(max_length=MAX_ROWS)]
) -> AsciiJsonResponse:
    """Preview a merge: the `merged` object, its `parts` and the number of deduplicated `shared_instances`."""
    return AsciiJsonResponse(archive.preview_merge(objects).as_row())


@router.post("/reject", response_model=build_row_model(Object), name="reject")
def reject_instance(archive: WritableArchive, body: DecisionRequest) -> AsciiJsonResponse:
    """Reject an instance and its appearance. Other instances of the same look-alike are excluded too."""
    return AsciiJsonResponse(archive.reject(**body.get_keywords()).as_row())


@router.post("/confirm", response_model=build_row_model(Object), name="confirm")
def confirm_instance(archive: WritableArchive, body: ConfirmRequest) -> AsciiJsonResponse:
    """Confirm an instance. `box` adds an instance, or moves the one that it overlaps or that `from_box` selects."""
    keywords: dict[str, Any] = body.get_keywords() | {"from_box": as_box(body.from_box)}
    return AsciiJsonResponse(archive.confirm(**keywords).as_row())


@router.post("/split", response_model=build_page_model(Object), name="split")
def split_object(archive: WritableArchive, body: SplitRequest) -> AsciiJsonResponse:
    """Move the instances in `pictures`, and those more similar to them, to a new object, which is the first row."""
    return create_list_response(archive.split(body.object, picture=body.pictures, box=as_box(body.box), undo=body.undo))


@router.post("/unwatch", response_model=build_row_model(Object), name="unwatch")
def remove_watch(archive: WritableArchive, body: UnwatchRequest) -> AsciiJsonResponse:
    """Stop searching each ingest for a watched object, selected by `name` or by `object` id. The object remains."""
    name_or_id = body.name if body.object is None else body.object
    if name_or_id is None:
        raise UsageError("Either `name` or `object` is required.")
    if body.object is not None:
        body.check_unmerged(archive, body.object)
    return AsciiJsonResponse(archive.unwatch(name_or_id).as_row())
