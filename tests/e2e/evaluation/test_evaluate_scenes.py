"""Scene search metrics and their data sets."""

import json

import numpy as np
import pytest

import smallobjdb
from datasets import edited_copies, holidays, kentucky
from datasets.scene_sets import write_scene_set
from smallobjdb.evaluation.bof import BinaryBof, ExactBof, select_top_indices
from smallobjdb.evaluation.scene_sets import LabelledQuery
from smallobjdb.evaluation.scenes import compute_average_precision
from smallobjdb.index.minibof import encoding
from tests.support.bags import make_random_bags, perturb_bags
from tests.support.cli import read_cli_rows
from tests.support.pictures import render_photo, save_picture


def write_views(directory, name):
    """Three scenes in four views each."""
    return [
        save_picture(render_photo(scene)[8 * view :, 10 * view :], directory / name(scene, view))
        for scene in range(3)
        for view in range(4)
    ]


def test_inverted_file_scores_equal_dense_products():
    bags = make_random_bags(900)
    bags[1:800] = bags[0]  # Other words then have gaps of more than one byte.
    idf, query = encoding.compute_word_weights(bags)[0], perturb_bags(bags[850:851], 0.5)[:, None]
    exact, stored, query_vector = (
        ExactBof(bags, idf),
        encoding.compute_histograms(bags[:, None], idf),
        encoding.compute_histograms(query, idf)[0],
    )
    scores, visited = exact.score_pictures(query)
    np.testing.assert_allclose(scores, stored @ query_vector, atol=1e-5)
    assert visited == np.count_nonzero(stored[:, query_vector > 0])
    assert select_top_indices(scores, 3)[0] == 850
    binary = (stored > 0) * idf
    plain, packed = BinaryBof(exact, compressed=False), BinaryBof(exact, compressed=True)
    for file in (plain, packed):
        expected = binary @ ((query_vector > 0) * idf) / np.linalg.norm(binary, axis=1)
        np.testing.assert_allclose(file.score_pictures(query)[0], expected, rtol=1e-4)
    assert packed.byte_count < plain.byte_count / 3 < exact.byte_count / 5


def test_average_precision_excludes_query_and_penalises_misses():
    query = LabelledQuery(None, query_ids=frozenset({1}), relevant_ids=frozenset({2, 3, 4}))
    assert compute_average_precision([1, 2, 9, 3], query) == pytest.approx((1 + 2 / 3) / 3)


def test_prefix_grouped_set_yields_one_row_per_method(archive, tmp_path):
    paths = write_views(tmp_path / "set", lambda scene, view: f"{scene}-{view}.jpg")
    (tmp_path / "set/queries.jsonl").write_text("".join(json.dumps({"image": path.name}) + "\n" for path in paths))
    archive.ingest(paths[:-1])
    with pytest.raises(smallobjdb.Error, match=r"2-3\.jpg .* not in the store"):
        smallobjdb.evaluate(archive, tmp_path / "set")
    archive.ingest(paths)
    rows = {row["method"]: row for row in read_cli_rows("evaluate", archive.path, tmp_path / "set")}
    assert {"BOF", "binary BOF", "compressed binary BOF", "similar"} < rows.keys()
    for count in (1, 8, 32, 64):
        assert rows[f"MiniBOF, m = {count}"]["visited"] == 12 * count
    assert rows["MiniBOF, m = 8"]["bytes_per_picture"] == 160
    for method in ("BOF", "MiniBOF, m = 64", "similar"):
        assert (rows[method]["kentucky"], rows[method]["map"]) == (4, 1)


@pytest.mark.parametrize(
    ("loader", "name", "queries"),
    [
        (holidays, lambda scene, view: f"jpg/{1000 + scene}{view:02}.jpg", 3),
        (kentucky, lambda scene, view: f"full/ukbench{4 * scene + view:05}.jpg", 12),
    ],
)
def test_benchmark_layout_is_converted(archive, tmp_path, loader, name, queries):
    archive.ingest(write_views(tmp_path / "download", name))
    answers = loader.read(tmp_path / "download")
    write_scene_set(answers, tmp_path / "set")
    assert len(answers) == queries
    assert smallobjdb.evaluate(archive.path, tmp_path / "set")[-1].map == 1


def test_edited_copies_are_external_queries(archive, tmp_path):
    photos = [save_picture(render_photo(n, size=(480, 360)), tmp_path / f"{n}.jpg") for n in range(6)]
    edited_copies.write_copies(photos, tmp_path / "set", edit="combined", count=3, seed=0)
    archive.ingest(photos)
    similar_row = smallobjdb.evaluate(archive, tmp_path / "set")[-1]
    assert (similar_row.method, similar_row.first, similar_row.kentucky) == ("similar", 1, None)
    (tmp_path / "set/same.csv").unlink()
    with pytest.raises(smallobjdb.Error, match="not in the store"):
        smallobjdb.evaluate(archive, tmp_path / "set")
