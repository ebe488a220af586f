from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

import smallobjdb
from datasets.tv_week import write_week
from smallobjdb import boxes
from smallobjdb.demos.synthetic import paste, read_jsonl, render_emblem, render_landscape
from smallobjdb.mining import miner
from tests.support.logo_stores import GROUND_TRUTH, get_instance_logos, get_objects_by_logo, make_logo_photos


def list_instance_rows(archive):
    return [row.as_row() for row in archive.instances(kind="all")]


def run_during_first_round(monkeypatch, action):
    """Call `action` after `mine` has taken its snapshot and before it commits."""
    rounds = miner.Miner.iter_rounds

    def run_rounds_after_action(self):
        monkeypatch.setattr(miner.Miner, "iter_rounds", rounds)
        action()
        return rounds(self)

    monkeypatch.setattr(miner.Miner, "iter_rounds", run_rounds_after_action)


def test_mine_finds_one_complete_object_per_logo(mined_archive):
    assert sorted(map(get_instance_logos, mined_archive.objects())) == [[1] * 5, [2] * 4]
    assert not mined_archive.check()


def test_result_is_independent_of_thread_count(unmined_archive, mined_archive):
    try:
        smallobjdb.set_threads(1 if smallobjdb.threads.get_thread_count() > 1 else 3)
        unmined_archive.mine()
    finally:
        smallobjdb.set_threads(None)
    assert list_instance_rows(unmined_archive) == list_instance_rows(mined_archive)


def test_second_run_makes_no_probes(mined_archive):
    before = list_instance_rows(mined_archive)
    again = mined_archive.mine(seed=5)
    assert (again.searches, again.new, again.complete) == (0, 0, True) and list_instance_rows(mined_archive) == before


def test_new_pictures_extend_objects_and_curation_survives(mined_archive):
    one, two = (get_objects_by_logo(mined_archive)[logo].id for logo in (1, 2))
    mined_archive.name(one, "One")
    mined_archive.hide(two)
    mined_archive.ingest([*make_logo_photos([20], 1), *make_logo_photos([21], 2), *make_logo_photos([22, 23, 24], 3)])
    mined_archive.mine()
    results = get_objects_by_logo(mined_archive, hidden=True)
    assert [get_instance_logos(results[logo]) for logo in (1, 2, 3)] == [[1] * 6, [2] * 5, [3] * 3]
    assert (results[1].id, results[1].name, results[2].id, results[2].hidden) == (one, "One", two, True)


def test_interrupted_run_commits_its_objects_and_resumes(unmined_archive, monkeypatch):
    rounds = miner.Miner.iter_rounds

    def interrupt_rounds(self):
        for _ in rounds(self):
            yield
            if self.changed:
                raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(miner.Miner, "iter_rounds", interrupt_rounds)
        unmined_archive.mine()
    committed_ids = {row.id for row in unmined_archive.objects()}
    assert committed_ids and unmined_archive.mine().complete
    assert sorted(map(get_instance_logos, unmined_archive.objects())) == [[1] * 5, [2] * 4] and committed_ids <= {
        o.id for o in unmined_archive.objects()
    }


def test_concurrently_removed_pictures_get_no_instances(unmined_archive, monkeypatch):
    run_during_first_round(monkeypatch, lambda: unmined_archive.remove(channel="south"))
    unmined_archive.mine()
    assert (
        sorted(map(get_instance_logos, unmined_archive.objects())) == [[1] * 5, [2] * 2] and not unmined_archive.check()
    )


def test_concurrent_runs_create_no_duplicates(unmined_archive, monkeypatch):
    run_during_first_round(monkeypatch, lambda: unmined_archive.mine(seed=1))
    unmined_archive.mine()
    assert sorted(map(get_instance_logos, unmined_archive.objects())) == [[1] * 5, [2] * 4]


def test_unbounded_run_finds_object_excluded_by_bounds(unmined_archive):
    unmined_archive.mine(min_cover=0.99)
    assert unmined_archive.objects() == []
    unmined_archive.mine(min_frequency=0.3)
    assert list(get_objects_by_logo(unmined_archive)) == [1]
    unmined_archive.mine()
    assert sorted(get_objects_by_logo(unmined_archive)) == [1, 2]


def test_discovery_makes_at_most_one_search_for_each_seed(unmined_archive):
    limited = unmined_archive.mine(probes=1, discover=True)
    assert (limited.probes, limited.searches, limited.complete, len(unmined_archive.objects())) == (1, 1, False, 1)
    rest = unmined_archive.mine(discover=True)
    assert 1 <= rest.searches <= rest.probes and sorted(get_objects_by_logo(unmined_archive)) == [1, 2]


def test_budget_follows_equations_4_and_5():
    assert miner.compute_expected_probes(0.01, discover=True) == pytest.approx(99)
    assert miner.compute_expected_probes(0.01, discover=False) == pytest.approx(99 * np.log(0.05) / np.log(0.5))


@pytest.mark.parametrize("bad", [{"probes": 0}, {"min_cover": 5}, {"min_frequency": float("nan")}, {"seed": -1}])
def test_invalid_options_are_rejected(archive, bad):
    with pytest.raises(smallobjdb.UsageError):
        archive.mine(**bad)


def test_empty_blank_and_single_stores_have_no_objects(archive):
    for more in ([], [("blank", np.zeros((64, 64, 3), np.uint8))], make_logo_photos([0], 1)):
        if more:
            archive.ingest(list(more))
        assert archive.mine().complete and archive.objects(kind="all") == []


def test_picture_copies_form_a_scene_and_no_object(archive):
    ((_, picture),) = make_logo_photos([0], 1)
    archive.ingest([(f"copy {number}", picture) for number in range(20)])
    assert archive.mine().searches == 0 and archive.objects() == []
    assert [(row.kind, len(row.instances)) for row in archive.objects(kind="all")] == [("scene", 20)]


def test_light_and_dark_forms_are_one_object(archive):
    pictures = []
    for seed in range(6):
        picture, logo = render_landscape(seed, 400, 300).copy(), render_emblem(4, 240).copy()
        logo[..., :3] ^= 255 * (seed % 2)
        GROUND_TRUTH[f"form {seed}"] = 4, paste(picture, logo, (100 + 40 * seed, 150), 100)
        pictures.append((f"form {seed}", picture))
    archive.ingest(pictures)
    archive.mine()
    assert list(map(get_instance_logos, archive.objects())) == [[4] * 6]


def test_word_in_differing_lines_is_text(archive):
    words = ["storm", "vote", "pupils", "bridge", "why", "flood", "jazz", "market", "cup", "night", "quiz", "taxes"]
    pictures = []
    for seed in range(5):
        picture = Image.fromarray(render_landscape(seed, 480, 300))
        draw, top = ImageDraw.Draw(picture), 40 + 45 * seed
        draw.rectangle((0, top, 480, top + 50), "white")
        line = f"{words[seed]} Government {words[-1 - seed]}"
        draw.text((12 + 9 * seed, top + 5), line, "black", ImageFont.load_default(34))
        pictures.append((f"line {seed}", np.asarray(picture)))
    archive.ingest(pictures)
    archive.mine()
    assert archive.objects() == [] and max(len(row.instances) for row in archive.objects(kind="text")) >= 4


def test_layout_around_changing_content_is_not_an_object(archive):
    pictures = []
    for seed in range(8):
        picture = render_landscape(seed, 480, 300).copy()
        for corner in (150, 80), (290, 80), (150, 200), (290, 200):
            paste(picture, render_emblem(5, 120), corner, 44)
        picture[100:180, 110:330] = render_landscape(50 + seed, 220, 80)
        paste(picture, render_emblem(6, 240), (60, 60 + 25 * seed), 70)
        pictures.append((f"card {seed}", picture))
    archive.ingest(pictures, channel="north")
    archive.mine()
    assert all(max(row.box[2:]) < 110 for row in archive.objects())
    assert any(row.box[0] < 60 and len(row.instances) == 8 for row in archive.objects())


def test_generated_week_ranks_inset_first_and_classifies_logos_as_overlays(archive, tmp_path):
    write_week(tmp_path / "week", days=3, seconds=12)
    truth = read_jsonl(tmp_path / "week/truth.jsonl")
    archive.ingest(manifest=tmp_path / "week/manifest.csv")
    archive.mine()
    planted, results = [row for row in truth if row["kind"] == "event"], archive.instances(archive.events()[0].id)
    assert sorted(Path(row.path).name for row in results) == sorted(Path(row["path"]).name for row in planted)
    for instance in results:
        (row,) = (row for row in planted if instance.path.endswith(row["path"]))
        assert boxes.compute_iou(instance.box, row["box"]) > 0.5
        assert abs(instance.start - row["start"]) <= 1 and abs(instance.end - row["end"]) <= 1
    overlays = [row for overlay in archive.objects(kind="overlay") for row in archive.instances(overlay.id)]
    for row in (row for row in truth if row["kind"] == "logo"):
        assert (
            sum(
                instance.path.endswith(row["path"]) and boxes.compute_iou(instance.box, row["box"]) > 0.5
                for instance in overlays
            )
            == 1
        )
