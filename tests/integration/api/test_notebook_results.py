import pickle

import pandas

import smallobjdb
from smallobjdb.records import QueryHit
from tests.support.report_stores import LOGO_BOX, MARKUP, get_broadcast_store


def test_results_render_as_html_after_the_archive_is_closed(tmp_path_factory):
    with smallobjdb.open(get_broadcast_store(tmp_path_factory)) as archive:
        hits = archive.query(picture=0, box=LOGO_BOX)
        others = archive.objects(), archive.instances(), archive.similar(picture=0), archive.pictures()
    for results in (hits, hits[:2], *others):
        page = results._repr_html_()
        assert page.count('<img src="data:image/jpeg') == len(results) > 0
        assert MARKUP not in page and "<i>" not in page and "<u>" not in page
    assert pickle.loads(pickle.dumps(hits)) == hits == list(hits)


def test_dataframes_have_the_cli_columns(tmp_path_factory):
    with smallobjdb.open(get_broadcast_store(tmp_path_factory)) as archive:
        hits, objects = archive.query(picture=0, box=LOGO_BOX).to_pandas(), archive.objects().to_pandas()
        empty_frame = archive.instances(channel="west").to_pandas()
        screen_time = archive.timeline().to_pandas()
    assert list(hits.columns) == QueryHit.columns()
    assert hits["time"].min() == pandas.Timestamp("2026-03-02T20:00:02Z") and hits["time"].isna().sum() == 1
    assert objects.loc[0, "instances"] == 3
    assert empty_frame.empty and "confidence" in empty_frame.columns
    assert screen_time["seconds"].sum() == 4
