"""`confirm --from-box` and `merge --undo --alone`, run as commands."""

import pytest

from tests.support.cli import read_cli_rows, run_cli


def format_box(box):
    return ",".join(map(str, box))


def get_boxes(archive, object_id, picture_id):
    return [row.box for row in archive.instances(object_id) if row.picture == picture_id]


def get_part_ids(archive, object_id):
    return {part.id for part in archive.parts(object_id)}


def test_confirm_from_box_moves_instance_to_disjoint_box_and_is_undoable(mined_archive):
    instance = mined_archive.instances(mined_archive.objects()[0].id)[0]
    instance_count = len(mined_archive.instances(instance.object))
    target_box = (0 if instance.box[0] > 100 else 360, 0, 40, 30)
    command = (
        "confirm",
        mined_archive.path,
        instance.object,
        "--picture",
        instance.picture,
        "--box",
        format_box(target_box),
    )

    (row,) = read_cli_rows(*command, "--from-box", format_box(instance.box))
    assert row["instances"] == instance_count
    assert get_boxes(mined_archive, instance.object, instance.picture) == [pytest.approx(target_box, abs=0.5)]

    run_cli(*command, "--from-box", format_box(instance.box), "--undo")
    assert get_boxes(mined_archive, instance.object, instance.picture) == [pytest.approx(instance.box, abs=0.5)]


@pytest.mark.parametrize(
    ("options", "status", "expected_message"),
    [
        (("--from-box", "1,2,3", "--box", "0,0,40,30"), 2, "1,2,3"),
        (("--from-box", "0,0,4,4"), 2, "from_box"),
        (("--from-box", "0,0,4,4", "--box", "0,0,40,30"), 1, "instance"),
    ],
)
def test_invalid_from_box_changes_nothing(mined_archive, options, status, expected_message):
    instances = mined_archive.instances(mined_archive.objects()[0].id)
    process = run_cli(
        "confirm", mined_archive.path, instances[0].object, "--picture", instances[0].picture, *options, status=status
    )
    assert expected_message in process.stderr
    assert mined_archive.instances(instances[0].object) == instances


@pytest.mark.parametrize("is_alone", [True, False])
def test_merge_undo_alone_leaves_grandchild_with_parent(mined_archive, is_alone):
    parent_id, child_id = (row.id for row in mined_archive.objects()[:2])
    grandchild_id = mined_archive.split(child_id, picture=mined_archive.instances(child_id)[0].picture)[0].id
    mined_archive.merge(child_id, grandchild_id)
    mined_archive.merge(parent_id, child_id)
    assert get_part_ids(mined_archive, parent_id) == {parent_id, child_id, grandchild_id}

    run_cli("merge", mined_archive.path, child_id, "--undo", *["--alone"] * is_alone)
    assert mined_archive.object(child_id).id == child_id
    assert mined_archive.object(grandchild_id).id == (parent_id if is_alone else child_id)


def test_merge_alone_requires_undo(mined_archive):
    object_ids = [row.id for row in mined_archive.objects()]
    assert "undo" in run_cli("merge", mined_archive.path, *object_ids, "--alone", status=2).stderr
    assert [row.id for row in mined_archive.objects()] == object_ids
