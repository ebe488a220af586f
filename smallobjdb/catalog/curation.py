"""Object-level edits: name, hide and merge. Each returns the ids of the affected objects."""

from smallobjdb.catalog.listing import make_object_view
from smallobjdb.catalog.object_records import resolve_root
from smallobjdb.catalog.transaction import CatalogTransaction
from smallobjdb.errors import Error, NotFoundError, UsageError


def set_name(transaction: CatalogTransaction, object_id: int, text: str | None) -> list[int]:
    """Set the name of the root record. Merged members retain their names, which apply again after an unmerge."""
    root, *members = transaction.get_family(object_id)
    if text is None and make_object_view([root, *members]).watched:
        raise Error(f"Object {root.id} is watched, so it needs a name; rename it, or stop the watch first.")
    transaction.update_object(
        root.id, name=text, name_cleared=text is None and any(member.name is not None for member in members)
    )
    return [root.id]


def set_hidden(transaction: CatalogTransaction, ids: list[int], hidden: bool) -> list[int]:
    root_ids = _resolve_root_ids(transaction, ids)
    for record in (
        member
        for root_id in root_ids
        for member in transaction.get_family(root_id)
        if member.id == root_id or member.pinned
    ):
        transaction.update_object(record.id, hidden=hidden)
    return root_ids


def merge_objects(transaction: CatalogTransaction, ids: list[int]) -> list[int]:
    """Merge the other objects into the first of `ids`."""
    root_id, *other_ids = _resolve_root_ids(transaction, ids)
    if len(set(ids)) < 2:
        raise UsageError("A merge needs at least two different objects.")
    if len({_is_clip(transaction, member_id) for member_id in (root_id, *other_ids)}) > 1:
        raise Error("A watched clip can be merged only with another clip.")
    names = (make_object_view(transaction.get_family(member_id)).name for member_id in (root_id, *other_ids))
    if transaction.objects[root_id].name_cleared:
        transaction.update_object(root_id, name=next(filter(None, names), None))
        transaction.update_object(root_id, name_cleared=transaction.objects[root_id].name is None)
    for other_id in other_ids:
        transaction.update_object(other_id, merged_into=root_id, pinned=True)
        transaction.update_object(root_id, pinned=True)
    return [root_id]


def unmerge_objects(transaction: CatalogTransaction, ids: list[int], *, alone: bool = False) -> list[int]:
    """Undo the merges of `ids`. For a root, all its directly merged members are detached.

    With `alone`, only `ids` are detached, and their children move to the parent.
    """
    root_ids, detached_ids = _resolve_root_ids(transaction, ids), []
    for record in (transaction.objects[member_id] for member_id in ids):
        while record.merged_into is not None and not record.pinned:  # Mining's merges leave nothing to give back.
            record = transaction.objects[record.merged_into]
        if record.merged_into is not None:
            detached_ids.append(record.id)
    if not (detached_ids or alone):
        detached_ids = [
            member_id.id
            for member_id in transaction.objects.values()
            if member_id.pinned and member_id.merged_into in root_ids
        ]
    if not detached_ids:
        raise NotFoundError(f"There is no merge to undo for object {', '.join(map(str, ids))}.")
    for member_id in dict.fromkeys(detached_ids):
        if alone:
            _reparent_merged_children(transaction, member_id, transaction.objects[member_id].merged_into)
        transaction.update_object(member_id, merged_into=None, adopted=False)
    for root_id in root_ids:
        if transaction.objects[root_id].name_cleared:
            set_name(transaction, root_id, None)
    return list(dict.fromkeys([*root_ids, *detached_ids]))


def _reparent_merged_children(transaction: CatalogTransaction, object_id: int, new_parent_id: int | None) -> None:
    """Move the pinned descendants of `object_id`. Its unpinned ones, which are designs and aliases, stay."""
    for child in [record for record in transaction.objects.values() if record.merged_into == object_id]:
        if child.pinned:
            transaction.update_object(child.id, merged_into=new_parent_id)
        else:
            _reparent_merged_children(transaction, child.id, new_parent_id)


def _resolve_root_ids(transaction: CatalogTransaction, ids: list[int]) -> list[int]:
    return list(dict.fromkeys(resolve_root(transaction.objects, member_id).id for member_id in ids))


def _is_clip(transaction: CatalogTransaction, object_id: int) -> bool:
    return any(member.clip for member in transaction.get_family(object_id))
