import smallobjdb
from smallobjdb import boxes
from smallobjdb.demos.synthetic import read_jsonl
from tests.support.cli import run_cli
from tests.support.report_stores import get_demo


def test_demo_mines_every_planted_object(tmp_path_factory):
    demo = get_demo(tmp_path_factory)
    truth = read_jsonl(demo.store.parent / "truth.jsonl")

    def find_label(instance):
        planted = (row for row in truth if instance.path.endswith(row["path"]))
        return next((row["label"] for row in planted if boxes.compute_iou(row["box"], instance.box) > 0.3), None)

    with smallobjdb.open(demo.store) as archive:
        labels_by_object = [{find_label(instance) for instance in object.instances} for object in archive.objects()]
        event = archive.events()[0]
    assert {label for labels in labels_by_object if len(labels) == 1 for label in labels} >= {
        row["label"] for row in truth
    }
    assert (event.channels, event.days) == (3, 1)
    assert demo.hits >= 6


def test_demo_command_is_idempotent_in_working_directory(tmp_path_factory):
    def read_store_state():
        with smallobjdb.open(first.store) as archive:
            return archive.info().pictures, [stored_object.id for stored_object in archive.objects()]

    first = get_demo(tmp_path_factory)
    before, working_directory = read_store_state(), first.store.parents[1]
    first.report.unlink()
    assert str(first.report) in run_cli("demo", cwd=working_directory).stdout
    assert first.report.exists() and read_store_state() == before
    assert [path.name for path in working_directory.iterdir()] == ["smallobjdb-demo"]


def test_demo_does_not_overwrite_conflicting_file(tmp_path):
    (tmp_path / "smallobjdb-demo").write_text("mine")
    assert "cannot be written" in run_cli("demo", cwd=tmp_path, status=1).stderr
    assert (tmp_path / "smallobjdb-demo").read_text() == "mine"
