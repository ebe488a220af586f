import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import smallobjdb
from datasets import belga, pasted
from scripts.browser import launch_chromium
from smallobjdb.demos.synthetic import read_jsonl, render_emblem
from smallobjdb.evaluation.mining_priors import SWEEPS, ScoreHistogram
from smallobjdb.evaluation.mining_truth import MiningTruth, TrueInstance
from smallobjdb.mining.priors import PRIORS
from smallobjdb.mining.sampler import compute_masses, quantise_scores
from tests.support.cli import read_cli_rows
from tests.support.pictures import render_photo, save_picture


@pytest.fixture(scope="module")
def dataset_directory(tmp_path_factory):
    """Two emblems, each pasted at four sizes among twelve photos, and a store of them."""
    directory = tmp_path_factory.mktemp("mining")
    for label in (1, 2):
        for size in (90, 96, 102, 108):
            save_picture(render_emblem(label, size), directory / "crops" / f"brand{label}" / f"{size}.png")
    for seed in range(12):
        save_picture(render_photo(seed), directory / "photos" / f"{seed}.jpg")
    pasted.write_pasted_dataset(directory / "crops", directory / "photos", directory / "<b>set")
    with smallobjdb.open(directory / "a.store", writable=True) as archive:
        archive.ingest([directory / "<b>set" / "pictures"])
    return directory


@pytest.fixture(scope="module")
def rows(dataset_directory):
    return smallobjdb.evaluate(
        dataset_directory / "a.store", dataset_directory / "<b>set", output=dataset_directory / "page.html", probes=8
    )


def find_row(rows, figure, series, recall):
    (row,) = (row for row in rows if (row.figure, row.series, row.recall) == (figure, series, recall))
    return row


def test_rows_cover_every_prior_and_sweep(rows):
    assert {row.figure for row in rows} == {"priors", *SWEEPS, "instance recall", "object recall"}
    assert {row.series for row in rows if row.figure == "instance recall"} > {"perfect", *PRIORS}
    precision = {name: find_row(rows, "priors", name, 0.5).precision for name in ("perfect", "paper", "uniform")}
    assert 1 == precision["perfect"] >= precision["paper"] > 1.5 * precision["uniform"]
    assert find_row(rows, "L", "L = 16", 0.5).precision == precision["paper"]
    assert all(find_row(rows, "object recall", name, 0.9).reached for name in ("perfect", "links"))


def test_html_page_contains_every_chart(rows, dataset_directory):
    with launch_chromium() as browser:
        browser.get((dataset_directory / "page.html").as_uri())
        assert browser.find_element("tag name", "h1").text == "Mining on <b>set"
        charts = browser.find_elements("tag name", "svg")
        assert len(charts) == 3 + len(SWEEPS)
        assert all(len(chart.find_elements("tag name", "polyline")) >= 5 for chart in charts)
        assert "probes" in browser.find_element("tag name", "table").text
        assert browser.get_log("browser") == []


def test_evaluate_neither_reads_nor_modifies_stored_objects(rows, dataset_directory):
    with smallobjdb.open(dataset_directory / "a.store", writable=True) as archive:
        assert archive.objects() == []
        archive.mine()
        before = [stored_object.as_row() for stored_object in archive.objects()]
        again = smallobjdb.evaluate(archive, dataset_directory / "<b>set", priors=["links"], probes=8, sample=2)
        assert before and [stored_object.as_row() for stored_object in archive.objects()] == before
    old, new = (find_row(run_rows, "instance recall", "links", 0.5) for run_rows in (rows, again))
    assert new.reached and new.probes == old.probes and new.speed_up is None


def test_command_prints_rows_and_writes_html(dataset_directory):
    options = "--prior", "uniform", "--probes", 1, "--sample", 1, "--output", dataset_directory / "out.html"
    printed = read_cli_rows("evaluate", dataset_directory / "a.store", dataset_directory / "<b>set", *options)
    assert {row["series"] for row in printed if row["probes"]} == {"perfect", "uniform"}
    assert "<svg" in (dataset_directory / "out.html").read_text()


@pytest.mark.parametrize(
    ("text", "options", "expected_message"),
    [
        ("", {}, "holds no instances"),
        ('\n{"path": "a.jpg", "box": [0, 0, 9, 9]}', {}, "line 2"),
        ('{"path": "a.jpg", "label": "a", "box": [0, 0, 0, 9]}', {}, "line 1"),
        ('{"path": "a.jpg", "label": "a", "box": [0, 0, 9, 9]}', {}, "ingest it first"),
        ("", {"priors": ["faces"]}, "no prior 'faces'"),
        ("", {"probes": 0}, "at least 1"),
        ("", {"sample": 0}, "`sample` must be at least 1"),
        ("", {"visit": 0.5}, "only to scene search"),
    ],
)
def test_invalid_truth_or_option_raises_specific_error(dataset_directory, tmp_path, text, options, expected_message):
    (tmp_path / "truth.jsonl").write_text(text)
    with pytest.raises(smallobjdb.Error, match=expected_message):
        smallobjdb.evaluate(dataset_directory / "a.store", tmp_path, **options)


def test_recall_counts_best_pure_object_per_label():
    box, elsewhere = (10, 10, 40, 40), (100, 100, 40, 40)
    truth = MiningTruth({picture: [TrueInstance("ab"[picture // 5], box)] for picture in range(10)})

    def make_regions(*pictures):
        return [(picture, box) for picture in pictures]

    assert truth.compute_recall([make_regions(0, 1, 2), make_regions(1, 2, 3, 4), make_regions(5, 6)]) == (0.4, 0.5)
    assert truth.compute_recall([make_regions(0, 1, 2, 5, 6, 7), make_regions(0, 0, 0, 1)]) == (0, 0)
    assert truth.compute_recall([make_regions(0, 1, 2) + [(0, elsewhere)] * 3]) == (0, 0)


def test_precision_recall_curve_matches_brute_force():
    rng = np.random.default_rng(0)
    scores, inside, tally = rng.geometric(0.2, (6, 200)) - 1.0, rng.random((6, 2, 200)) < 0.02, ScoreHistogram()
    for picture_data in zip(scores, inside, strict=True):
        tally.add(*picture_data)
    mass = np.zeros(scores.shape)
    mass[scores > 0] = compute_masses(quantise_scores(scores[scores > 0]), np.ones((scores > 0).sum(), np.int64))
    above = [mass >= threshold for threshold in np.unique(mass[mass > 0])[::-1]]
    curve = tally.compute_curve()
    assert curve.precision == pytest.approx([inside.any(axis=1)[mask].mean() for mask in above])
    assert curve.recall == pytest.approx([(inside & mask[:, None]).any(axis=2).mean() for mask in above])


def test_crops_are_pasted_at_truth_boxes(dataset_directory):
    truth = read_jsonl(dataset_directory / "<b>set" / "truth.jsonl")
    assert (
        len({line["path"] for line in truth}) == 8
        and len(list((dataset_directory / "<b>set" / "pictures").iterdir())) == 12
    )
    for line in truth:
        x, y, width, height = line["box"]
        crops = (np.asarray(Image.open(path), int) for path in (dataset_directory / "crops" / line["label"]).iterdir())
        crop = next(pixels for pixels in crops if pixels.shape[:2] == (height, width))
        region = np.asarray(Image.open(dataset_directory / "<b>set" / line["path"]))[y : y + height, x : x + width]
        assert np.abs(region - crop[..., :3])[crop[..., 3] == 255].mean() < 12


def test_oversized_crop_error_names_file(dataset_directory, tmp_path):
    save_picture(np.zeros((300, 900, 3), np.uint8), tmp_path / "crops" / "wide" / "banner.png")
    with pytest.raises(smallobjdb.Error, match=r"banner\.png fits"):
        pasted.write_pasted_dataset(tmp_path / "crops", dataset_directory / "photos", tmp_path / "set")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("groundtruth.txt", "Kia_0001 Kia 7.jpg 10 20 50 40\r\n"),
        (
            "qset3_internal_and_local.gt",
            "Kia_1\tKia\t7.jpg\tlogo\t1\t10\t20\t50\t40\nKia_2\tKia\t7.jpg\tlogo\t0\t1\t2\t5\t4\n",
        ),
    ],
)
def test_belga_ground_truth_is_converted(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(smallobjdb.Error, match="unpack the images"):
        belga.read_ground_truth(tmp_path)
    image = save_picture(render_photo(0), tmp_path / "images" / "7.jpg")
    command = [sys.executable, "-m", "datasets.belga", tmp_path, tmp_path / "set"]
    subprocess.run(command, check=True, cwd=Path(smallobjdb.__file__).parents[1])
    line = json.loads((tmp_path / "set" / "truth.jsonl").read_text())
    assert line == {"path": str(image), "label": "Kia", "box": [10, 20, 40, 20]}
