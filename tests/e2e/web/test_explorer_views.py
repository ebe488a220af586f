"""The explorer in headless Chromium, on a real server."""

import pandas
import pytest
from selenium.webdriver import ActionChains, Keys

import smallobjdb
from scripts import screenshots
from scripts.browser import launch_chromium, resize_viewport, run_server, wait_until_loaded
from smallobjdb.catalog.transaction import edit_catalog
from smallobjdb.web.uploads import UploadCache
from tests.support.explorer_page import Explorer
from tests.support.logo_stores import GROUND_TRUTH, make_logo_photos
from tests.support.pictures import save_picture
from tests.support.report_stores import MARKUP, copy_store, get_week_store

ACME, BOLT, COVE = 1, 2, 3
MONDAY = "since=2026-03-02&until=2026-03-03"


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    store = copy_store(get_week_store(tmp_path_factory), tmp_path_factory.mktemp("explored"))
    with run_server(store) as server, launch_chromium() as browser, smallobjdb.open(store, writable=True) as archive:
        yield Explorer(browser, server.url, archive)
        assert server.messages == []


@pytest.fixture
def explorer(session):
    resize_viewport(session.browser, 1280, 900)
    yield session
    assert [entry for entry in session.browser.get_log("browser") if entry["source"] != "network"] == []


@pytest.fixture
def stored_picture_file(tmp_path):
    """The file of a picture that the store holds too, with Acme in it."""
    return save_picture(dict(make_logo_photos([0], 1))["1-0"], tmp_path / "own.png")


def test_search_by_drawn_box_and_requery_from_hit(explorer, stored_picture_file):
    path, (x, y, width, height) = str(stored_picture_file), GROUND_TRUTH["1-0"][1]
    explorer.open_view("search")
    explorer.find_element("input[type=file]").send_keys(path)
    stage = explorer.find_element(".drawable")
    wait_until_loaded(explorer.browser)
    zoom = stage.rect["width"] / int(explorer.find_element("[name=Width]").get_attribute("value"))
    corner = round(x * zoom - stage.rect["width"] / 2), round(y * zoom - stage.rect["height"] / 2)
    drag = ActionChains(explorer.browser, 20).move_to_element_with_offset(stage, *corner).click_and_hold()
    drag.move_by_offset(round(width * zoom), round(height * zoom)).release().perform()

    hits = explorer.read_ids("picture")
    assert sorted(hits) == [0, 1, 2, 5, 6]
    assert int(explorer.find_element("[name=X]").get_attribute("value")) == pytest.approx(x, abs=4)
    explorer.browser.refresh()
    assert explorer.read_ids("picture") == hits

    explorer.find_all(".again")[1].click()
    explorer.find_element("a", "Open the picture")
    assert f"picture={hits[1]}&" in explorer.browser.current_url and hits[0] in explorer.read_ids("picture")
    explorer.click_control("The same scene")
    assert explorer.read_ids("picture") == [hits[1]]


def test_rename_escapes_markup_and_is_undoable(explorer):
    explorer.open_view("objects")
    first = ACME
    explorer.find_element(f"[data-object='{first}'] a").send_keys(Keys.ENTER)
    explorer.find_element("h1", "Acme")
    assert explorer.read_ids("picture") == [row.picture for row in explorer.archive.instances(first, limit=48)]
    assert explorer.find_all(".track .seen")

    explorer.find_element(".rename").send_keys(Keys.ENTER)
    explorer.browser.switch_to.active_element.send_keys(MARKUP, Keys.ENTER)
    explorer.find_element("h1", MARKUP)
    assert explorer.archive.object(first).name == MARKUP
    explorer.click_control("Objects")
    explorer.find_element(".card h3", MARKUP)
    assert not explorer.find_all("b")
    explorer.click_control("Undo")
    explorer.find_element(".card h3", "Acme")


def test_merged_object_lists_parts_and_can_be_unwatched(explorer):
    explorer.open_view("objects?sort=name")
    explorer.select_cards(1, 2)
    explorer.click_control("Merge")
    explorer.find_element("dialog", "Together: 4 instances")
    explorer.find_element("dialog .part", "Cove").click()
    explorer.find_element("dialog .primary").click()
    explorer.find_element("#toast", "Merged Bolt into Cove")
    assert explorer.read_ids("object") == [ACME, COVE]
    explorer.undo()
    assert explorer.read_ids("object") == [ACME, BOLT, COVE]

    parent = explorer.archive.watch(picture=0, box=GROUND_TRUTH["1-0"][1], name="Twin")
    child = explorer.archive.watch(picture=1, box=GROUND_TRUTH["1-1"][1], name="Other twin")
    explorer.archive.merge(parent.id, child.id)
    explorer.open_view(f"objects/{parent.id}")
    assert "fewer than the sum" in explorer.find_element(".merged").text and len(explorer.find_all(".merged img")) == 2
    explorer.click_control("Stop watching")
    explorer.find_element("#toast", "no longer watched")
    assert not explorer.archive.hide(parent.id)[0].watched


def test_hide_by_double_click_or_keyboard_applies_once(explorer):
    explorer.open_view("objects?sort=name")
    explorer.select_cards(1)
    ActionChains(explorer.browser).double_click(explorer.find_element(".selection button", "Hide")).perform()
    explorer.find_element("#toast", "Hid Bolt")
    assert explorer.read_ids("object") == [ACME, COVE]
    explorer.undo()
    explorer.select_cards(0)
    explorer.send_keys(Keys.TAB, Keys.ENTER)
    explorer.find_element("#toast", "Hid Acme")
    assert explorer.read_ids("object") == [BOLT, COVE]
    assert explorer.browser.switch_to.active_element.accessible_name == "Select Bolt"
    explorer.undo()


def test_hide_applies_only_to_visible_selection(explorer):
    explorer.open_view("objects?sort=name&channel=north")
    explorer.select_cards(1)
    explorer.select_option("channel", "south")
    explorer.select_cards(0, 1)
    explorer.find_element(".selection", "1 not in view")
    explorer.click_control("Hide 2 in view")
    explorer.find_element(".state", "All of these are hidden")
    assert [row.id for row in explorer.archive.objects()] == [BOLT]
    explorer.click_control("Show the hidden ones")
    explorer.find_element(".card", "Hidden")
    assert {ACME, COVE} <= set(explorer.read_ids("object")) and not explorer.find_all(".card:not(.dimmed)")
    explorer.undo()


def test_filter_scopes_counts_and_persists_across_navigation(explorer):
    explorer.open_view(f"objects?channel=north&{MONDAY}")
    explorer.find_element(".count", "north, 2 Mar 2026")
    assert explorer.find_element("[name=until]").get_attribute("value") == "2026-03-02"
    explorer.select_option("kind", "Text")
    explorer.find_element(".state", "The filter keeps this to north")
    explorer.browser.back()
    explorer.find_element(f"[data-object='{ACME}'] a", "3 instances").click()
    assert "Instances\n3\nShare of screen" in explorer.find_element(".figures").text
    assert sorted(explorer.read_ids("picture")) == [0, 1, 2]
    explorer.select_option("channel", "All")
    explorer.find_element("[name=until]").send_keys(Keys.BACKSPACE)
    explorer.find_element(".figures", "Instances\n5")
    assert "until" not in explorer.browser.current_url


def test_download_respects_name_filter_and_sort(explorer, tmp_path):
    explorer.browser.execute_cdp_cmd(
        "Browser.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(tmp_path)}
    )
    explorer.open_view("objects")
    explorer.select_option("sort", "Name")
    explorer.find_element("[name=name]").send_keys("O")
    explorer.wait_until(lambda: explorer.read_ids("object") == [BOLT, COVE])
    explorer.find_element(".menu summary").click()
    explorer.click_control("The list")
    explorer.wait_until((tmp_path / "week-objects.csv").exists)
    assert list(pandas.read_csv(tmp_path / "week-objects.csv")["name"]) == ["Bolt", "Cove"]


def test_suggested_name_is_labelled(explorer):
    new = explorer.archive.split(COVE, picture=7)[0]
    with edit_catalog(explorer.archive._shards, "curation") as draft:
        draft.update_object(new.id, suggested_name="Kestrel")
    explorer.open_view("objects?name=kest")
    assert "Suggested name" in explorer.find_element(".card", "Kestrel").text
    explorer.archive.split(new.id, undo=True)


def test_date_filter_applies_to_events_and_store_views(explorer):
    explorer.open_view("events")
    assert ACME in explorer.read_ids("object")
    explorer.open_view(f"events?{MONDAY}")
    explorer.find_element(".state", "No events")
    explorer.open_view(f"store?{MONDAY}")
    assert explorer.find_element(".line", "south").text.endswith("Nothing") and len(explorer.find_all(".date")) == 1


def test_back_navigation_restores_scroll_and_selection(explorer):
    resize_viewport(explorer.browser, 360, 500)
    explorer.open_view("store")
    explorer.browser.execute_script("""
        const real = fetch;
        window.fetch = (address, options) => real(address.replace("limit=60", "limit=2"), options);
        location.hash = "#/objects?sort=name";""")
    explorer.click_control("Show more")
    explorer.select_cards(2)
    scroll = explorer.browser.execute_script("return scrollY")
    explorer.browser.execute_script("arguments[0].click()", explorer.find_all(".card a")[2])
    explorer.find_element("h1", "Cove")
    explorer.browser.back()
    explorer.find_element(".selection", "1 selected")
    assert explorer.read_ids("object") == [ACME, BOLT, COVE] and explorer.find_all(".select input")[2].is_selected()
    assert explorer.browser.execute_script("return scrollY") == pytest.approx(scroll, abs=2) and scroll > 0


def test_review_keyboard_shortcuts(explorer):
    first, second, third = (row.picture for row in explorer.archive.review(ACME, limit=3))
    explorer.open_view(f"review?object={ACME}")
    for key, expected_picture in (("s", second), ("y", third), ("b", first)):
        explorer.send_keys(key)
        assert explorer.read_ids("picture") == [expected_picture]
    explorer.send_keys("n")
    explorer.find_element(".said", "Rejected")
    assert explorer.archive.instances(ACME)[0].origin == "confirmed"
    assert first in [row.picture for row in explorer.archive.instances(ACME, rejected=True)]
    explorer.send_keys("u")
    explorer.send_keys("u")
    assert explorer.read_ids("picture") == [second] and len(explorer.archive.review(ACME)) == 5


def test_object_view_rejects_and_splits_instances(explorer):
    explorer.open_view(f"objects/{ACME}?sort=time")
    before = explorer.read_ids("picture")
    assert [explorer.archive.picture(row).time.day for row in before] == [2, 2, 2, 4, 4]
    explorer.find_element(".reject").click()
    explorer.find_element("#toast", "Rejected")
    assert before[0] not in explorer.read_ids("picture")
    explorer.undo()
    explorer.select_cards(4)
    explorer.click_control("Split off")
    explorer.find_element("#toast", "became Object")
    assert before[4] not in explorer.read_ids("picture")
    explorer.undo()
    assert explorer.read_ids("picture") == before


def test_dropped_clip_lists_playable_airings(explorer, tmp_path_factory):
    explorer.open_view("repeats")
    explorer.find_element("[data-repeat] a", "3 airings").click()
    explorer.find_element("h1", "Repeat ")
    assert len(explorer.read_ids("picture")) == 3
    explorer.drop_file(get_week_store(tmp_path_factory).parent / "advert.mp4")
    explorer.find_element(".count", "3 airings")
    assert "to 20:00:0" in explorer.find_element(".when").text
    explorer.click_control("Play")
    explorer.find_element(".clock", "2 Mar 2026, 20:00:0")
    explorer.find_element(".transport button", "Play")  # Playback has ended.
    assert int(explorer.find_element(".transport input").get_attribute("value")) > 0


def test_filmstrip_spans_recordings_and_scene_search_lists_frames(explorer):
    last = explorer.archive.pictures(until="2026-03-02T20:30", limit=1)[0].picture
    explorer.open_view(f"pictures/{last}")
    assert explorer.find_element(".break").text.split() == ["Gap", "of", "34", "min", "53", "s", "Next", "recording"]
    explorer.open_view(f"search?picture={last - 1}&mode=scene")
    explorer.find_element(".play")
    explorer.find_element("[name=frames]").click()
    frame_hits = explorer.archive.similar(picture=last - 1, each_picture=True)
    assert explorer.read_ids("picture") == [row.picture for row in frame_hits]


def test_dialog_ignores_escape_while_saving_and_shows_error(explorer):
    explorer.open_view("search?picture=0")
    explorer.click_control("Watch it")
    with edit_catalog(explorer.archive._shards, "curation"):
        ActionChains(explorer.browser).send_keys("Late", Keys.ENTER, Keys.ESCAPE, Keys.ESCAPE).perform()
        assert "--wait" not in explorer.find_element("dialog .problem", "nothing was changed").text
    assert not explorer.archive.objects(name="Late")


def test_errors_are_explained(explorer, tmp_path):
    explorer.open_view("objects/9999")
    explorer.find_element("[role=alert]", "There is no object 9999")
    assert "`" not in explorer.find_element("[role=alert]").text and not explorer.find_all("[role=alert] button")
    explorer.open_view("objects?since=2026-03-05&until=2026-03-03")
    explorer.find_element("[role=alert]", "“From” is later than “To”")
    explorer.open_view("search")
    (tmp_path / "notes.jpg").write_text("not a picture")
    explorer.find_element("input[type=file]").send_keys(str(tmp_path / "notes.jpg"))
    explorer.find_element("#toast", "cannot be read")


def test_every_view_fits_phone_viewport(explorer):
    resize_viewport(explorer.browser, 360, 740)
    cut_off = """return [...document.querySelectorAll(".lanes .dates span")].filter((each) =>
        each.getBoundingClientRect().right > each.parentElement.getBoundingClientRect().right).length"""
    for view in screenshots.list_view_routes(explorer.archive.path).values():
        explorer.open_view(view)
        assert explorer.find_all("h1") and not explorer.find_all(".state"), view
        assert explorer.browser.execute_script("return document.documentElement.scrollWidth") <= 360, view
        assert not explorer.browser.execute_script(cut_off), view
        assert not view.startswith("search?") or explorer.find_element(".hit").rect["y"] < 640
        assert [entry for entry in explorer.browser.get_log("browser") if entry["level"] == "SEVERE"] == [], view


def test_watch_uses_box_moved_by_keyboard(explorer):
    x, y, width, height = GROUND_TRUTH["2-3"][1]
    explorer.open_view(f"search?picture=3&box={x},{y},{width},{height}")
    explorer.find_element(".drawable").send_keys(Keys.ARROW_RIGHT)
    explorer.select_option("channel", "north")
    assert f"box={x + 4}%2C" in explorer.browser.current_url
    explorer.find_element(".drawable").send_keys(Keys.ARROW_RIGHT)
    explorer.click_control("Watch it")
    explorer.send_keys("Ours", Keys.ENTER)
    explorer.find_element("h1", "Ours")
    (watched,) = explorer.archive.objects(name="Ours")
    assert explorer.archive.crops(watched.id)[0].box[0] == x + 8 and len(explorer.read_ids("picture")) == 2
    explorer.archive.hide(explorer.archive.unwatch(watched.id).id)


@pytest.mark.parametrize("event", ["ClipboardEvent('paste', {clipboardData})", "DragEvent('drop', {dataTransfer})"])
def test_paste_or_drop_starts_search_from_any_view(explorer, stored_picture_file, event):
    explorer.open_view("events")
    explorer.drop_file(stored_picture_file, event)
    explorer.find_element(".drawable")
    assert explorer.read_ids("picture")[0] == 0


def test_evicted_upload_can_be_dropped_again(explorer, tmp_path):
    path = save_picture(dict(make_logo_photos([1], 1))["1-1"], tmp_path / "forgotten.png")
    explorer.open_view(f"search?upload={UploadCache().add(path.read_bytes())}")
    explorer.find_element("[role=alert]", "upload it again")
    explorer.drop_file(path)
    explorer.find_element(".hit")
    assert explorer.read_ids("picture")[0] == 1
