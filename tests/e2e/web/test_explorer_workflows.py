"""Browser tests of workflows that span several views, tabs or damaged inputs."""

import http.server
import re
import threading

import httpx2
import numpy as np
import pytest
from selenium.webdriver import ActionChains, Keys

import smallobjdb
from scripts.browser import launch_chromium, resize_viewport, run_server, wait_until_loaded
from smallobjdb.catalog.transaction import edit_catalog
from smallobjdb.demos.synthetic import paste, render_emblem
from tests.support.explorer_page import Explorer
from tests.support.report_stores import copy_store, get_week_store
from tests.support.videos import HEIGHT, WIDTH, make_scenery, write_test_video

ACME, BOLT, COVE = 1, 2, 3
OUTAGE_DAY = "since=2026-03-06&until=2026-03-07"


def draw_moving_logo(second):
    """Acme moves to the right from 2 to 6 seconds."""
    frame = make_scenery(40 + int(second // 2)).copy()
    if 2 <= second < 6:
        paste(frame, render_emblem(1, 240), (70 + 20 * second, 90), 100)
    return frame


def draw_black_interval(second):
    return np.zeros((HEIGHT, WIDTH, 3), np.uint8) if 4 <= second < 24 else make_scenery(50 + int(second // 2))


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    directory = tmp_path_factory.mktemp("workflows")
    store = copy_store(get_week_store(tmp_path_factory), directory)
    with smallobjdb.open(store, writable=True) as archive:
        archive.ingest(
            write_test_video(directory / "logo.mp4", draw_moving_logo, 8, rate=5),
            channel="west",
            time="2026-03-05T10:00",
        )
        archive.ingest(
            write_test_video(directory / "black.mp4", draw_black_interval, 28, rate=2),
            channel="east",
            time="2026-03-06T08:00",
        )
        path = write_test_video(
            directory / "cut.mkv", lambda second: make_scenery(70 + int(second // 4)), 40, rate=2, options={"g": "4"}
        )
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
        archive.ingest(path, channel="west", time="2026-03-06T15:00")
        for name, time in (("dated.ts", "2026-03-06T21:00"), ("undated.ts", None)):
            (directory / name).write_text(f"{name} is not a video")
            archive.ingest(directory / name, channel="east", time=time)
        with run_server(store) as server, launch_chromium() as browser:
            yield Explorer(browser, server.url, archive)
            assert not any("Traceback" in line for line in server.messages)


@pytest.fixture
def explorer(session):
    resize_viewport(session.browser, 1280, 900)
    session.open_view("store")
    session.browser.execute_script("sessionStorage.clear()")
    yield session
    assert [entry for entry in session.browser.get_log("browser") if entry["source"] != "network"] == []


def send_control_z(explorer):
    wait_until_loaded(explorer.browser)
    ActionChains(explorer.browser).key_down(Keys.CONTROL).send_keys("z").key_up(Keys.CONTROL).perform()


def move_by_dragging(explorer, element, x_offset, y_offset):
    ActionChains(explorer.browser, 20).click_and_hold(element).move_by_offset(x_offset, y_offset).release().perform()


def get_boxes(explorer, picture_id):
    return [row.box for row in explorer.archive.objects_in(picture_id)]


def test_cookie_sent_to_another_port_grants_no_api_access(explorer):
    cookies = []

    class CookieRecorder(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            cookies.append(self.headers["cookie"])
            self.send_error(404)

    base_url, token = explorer.url.split("?token=")
    assert explorer.browser.current_url == f"{base_url}#/store"
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), CookieRecorder) as other_server:
        threading.Thread(target=other_server.serve_forever).start()
        try:
            explorer.browser.get(f"http://127.0.0.1:{other_server.server_port}/")
        finally:
            other_server.shutdown()
    assert token not in cookies[0]
    assert httpx2.get(f"{base_url}api/info", headers={"cookie": cookies[0]}, trust_env=False).status_code == 401
    explorer.browser.get(f"{base_url}#/objects")
    assert ACME in explorer.read_ids("object")
    assert explorer.browser.execute_script("return document.querySelector('.card img').naturalWidth") > 0


def test_store_view_lists_outages_and_failures(explorer):
    explorer.open_view(f"store?{OUTAGE_DAY}")
    east, west = explorer.find_element(".line", "east").text, explorer.find_element(".line", "west").text
    assert "08:00:04 to 08:00:24: black picture" in east and "21:00:00: dated.ts failed" in east
    assert re.search(r"1 outage\n15:00:\d\d to 15:00:\d\d: unreadable", west)
    assert len(explorer.find_all(".track .outage")) == 2 and len(explorer.find_all(".track .failure")) == 1
    assert (
        "Unknown" in explorer.find_element("tr", "undated.ts").text
        and "Read in part" in explorer.find_element("tr", "cut.mkv").text
    )


def test_events_of_a_channel_are_those_that_it_shared(explorer):
    explorer.open_view("events?channel=north")
    assert explorer.read_ids("object") == [ACME]
    assert "3 channels" in explorer.find_element(".card").text
    explorer.select_option("channel", "east")
    explorer.find_element(".state", "No events")


def test_object_list_filters_by_hidden_state_words_and_id(explorer):
    scene = explorer.archive.split(COVE, picture=7)[0]
    with edit_catalog(explorer.archive._shards, "curation") as draft:
        draft.update_object(scene.id, kind="scene", name=None, hidden=True)
    explorer.open_view("objects?hidden=only")
    assert explorer.read_ids("object") == [scene.id]
    explorer.archive.hide(scene.id, undo=True)
    explorer.archive.name(BOLT, "CNN Café logo")
    for text, expected_id in ((f"Object {scene.id}", scene.id), ("cafe", BOLT), ("logo cnn", BOLT)):
        explorer.open_view(f"objects?name={text}")
        assert explorer.read_ids("object") == [expected_id]
    explorer.archive.name(BOLT, "Bolt")
    explorer.archive.split(scene.id, undo=True)


def test_separate_detaches_one_part_alone(explorer):
    explorer.archive.merge(BOLT, ACME)
    explorer.archive.merge(COVE, BOLT)
    explorer.open_view(f"objects/{COVE}")
    explorer.find_element(".merged .part", "Bolt").find_element("css selector", "button").click()
    explorer.find_element("#toast", "Bolt is on its own again")
    assert explorer.archive.object(ACME).id == COVE and explorer.archive.object(BOLT).merged == ()
    assert explorer.archive.object(BOLT).instance_count == 2
    explorer.archive.merge(ACME, undo=True)


def test_hiding_an_object_that_was_merged_elsewhere_is_refused(explorer):
    explorer.open_view("objects?sort=name")
    explorer.select_cards(1)
    explorer.archive.merge(COVE, BOLT)
    explorer.find_element(".selection button", "Hide").click()
    explorer.find_element("#toast", "has been merged into Cove")
    assert explorer.read_ids("object") == [ACME, COVE] and not explorer.archive.object(COVE).hidden
    explorer.archive.merge(BOLT, undo=True)


def test_merge_preview_states_that_it_ignores_filter(explorer):
    explorer.open_view("objects?sort=name&channel=north")
    explorer.select_cards(0, 1)
    explorer.click_control("Merge")
    explorer.find_element("dialog", "ignore the filter")


def test_rejected_report_contains_rejected_rows(explorer, tmp_path):
    explorer.archive.reject(ACME, picture=5)
    explorer.browser.execute_cdp_cmd(
        "Browser.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(tmp_path)}
    )
    explorer.open_view(f"objects/{ACME}?rejected=true")
    explorer.find_element(".menu summary").click()
    explorer.click_control("Report for citing")
    report = explorer.wait_until(lambda: next(tmp_path.glob("*-rejected.html"), None)).read_text()
    explorer.archive.reject(ACME, picture=5, undo=True)
    assert 'alt="Picture 5"' in report and 'alt="Picture 0"' not in report and "rejected appearance" in report


def test_control_z_undoes_one_decision_at_a_time(explorer):
    explorer.open_view(f"objects/{ACME}?sort=time")
    first_picture = explorer.read_ids("picture")[0]
    explorer.find_element(".reject").click()
    explorer.find_element("#toast", "Rejected")
    explorer.find_element("nav a", "Review").click()
    explorer.find_element(".desk .keys")
    explorer.send_keys("n")
    explorer.find_element(".said", "Rejected")
    send_control_z(explorer)
    explorer.find_element(".said", "Undone")
    wait_until_loaded(explorer.browser)
    assert [row.picture for row in explorer.archive.instances(rejected=True)] == [first_picture]
    explorer.archive.reject(ACME, picture=first_picture, undo=True)


def test_review_keeps_its_state_and_its_keys_after_a_change_of_channel(explorer):
    explorer.open_view(f"review?object={ACME}")
    explorer.browser.execute_script("arguments[0].focus()", explorer.find_element("[name=channel]"))
    explorer.send_keys("s")
    explorer.send_keys("n")
    explorer.find_element(".said", "Rejected")
    assert "channel=" not in explorer.browser.current_url
    current_pictures = explorer.read_ids("picture")
    explorer.find_element("a.easel").click()
    explorer.find_element("h2", "Objects in it")
    explorer.browser.back()
    explorer.find_element(".desk .keys", "1 skipped")
    assert explorer.read_ids("picture") == current_pictures
    explorer.send_keys("u")
    explorer.find_element(".said", "Undone")
    assert explorer.archive.instances(rejected=True) == []


def test_new_search_has_the_current_filter(explorer):
    explorer.open_view("search?picture=0&mode=scene&channel=north")
    explorer.select_option("channel", "south")
    explorer.click_control("New search")
    explorer.find_element(".dropzone")
    assert explorer.browser.current_url.endswith("#/search?channel=south")


@pytest.mark.parametrize("address", [f"search?object={ACME}&channel=west", f"objects/{ACME}?channel=west"])
def test_playback_has_the_box_in_every_frame(explorer, address):
    explorer.open_view(address)
    explorer.click_control("Play")
    explorer.find_element(".transport button", "Play")  # Playback has ended.
    frame_count = int(explorer.find_element(".transport input").get_attribute("max")) + 1
    positions = []
    for index in range(frame_count):
        explorer.find_element(".transport input").send_keys(Keys.ARROW_RIGHT if index else Keys.HOME)
        explorer.find_element(".clock", f"frame {index + 1} of")
        positions.append(explorer.find_all(".player .outline")[0].rect["x"])
    assert frame_count > 2 and positions == sorted(set(positions))


def test_surrounding_frames_are_outside_appearance(explorer):
    explorer.open_view(f"objects/{ACME}?channel=west")
    explorer.find_element(".hit a").click()
    explorer.find_element(".break", "On screen for 4")
    seconds = [
        int(card.text[-2:]) for card in explorer.find_all(".strip .card:not([aria-current])") if "5 Mar" in card.text
    ]
    assert min(seconds) < 2 and max(seconds) >= 6 and not any(2 <= second < 6 for second in seconds)


def test_only_available_downloads_are_offered(explorer):
    explorer.browser.execute_script("""
        const originalFetch = fetch;
        window.fetch = async (url, options) => {
            const response = await originalFetch(url, options);
            if (!url.startsWith("api/server")) return response;
            return Response.json({ ...await response.json(), formats: ["csv"] });
        };
        location.hash = "#/repeats";""")
    explorer.find_element("h1", "Repeats")
    explorer.find_element(".menu summary").click()
    assert [button.text for button in explorer.find_all(".menu button")] == ["Report for citing (HTML)", "Table (CSV)"]


def test_network_error_offers_retry(explorer):
    explorer.browser.execute_script("""
        const originalFetch = fetch;
        window.fetch = () => ((window.fetch = originalFetch), Promise.reject());
        location.hash = "#/objects";""")
    explorer.click_control("Try again")
    assert ACME in explorer.read_ids("object")


def test_screen_time_is_not_truncated_in_phone_viewport(explorer):
    resize_viewport(explorer.browser, 320, 740)
    script = "return [...document.querySelectorAll('.caption p')].filter((p) => p.scrollWidth > p.clientWidth).length"
    for address in ("objects", f"objects/{ACME}?channel=west"):
        explorer.open_view(address)
        explorer.find_element(".caption", "4 s")
        assert explorer.browser.execute_script(script) == 0


def test_box_editor_moves_resizes_and_draws(explorer):
    (original,) = get_boxes(explorer, 3)
    explorer.open_view("pictures/3")
    for selector, offset in ((".mark", 8), (".mark [data-corner='1,1']", 30)):
        explorer.find_element(".move").click()
        zoom = explorer.find_element("dialog .stage").rect["width"] / explorer.archive.picture(3).width
        move_by_dragging(explorer, explorer.find_element(selector), offset, 0)
        explorer.find_element("dialog .primary").click()
        explorer.find_element("#toast", "Moved the box")
        expected_change = [offset / zoom, 0, 0, 0] if selector == ".mark" else [0, 0, offset / zoom, 0]
        assert np.subtract(get_boxes(explorer, 3)[0], original) == pytest.approx(expected_change, abs=2)
        explorer.undo()
        wait_until_loaded(explorer.browser)
        assert get_boxes(explorer, 3) == [original]

    picture_id = explorer.archive.pictures(channel="east", limit=1)[0].picture
    explorer.open_view(f"pictures/{picture_id}")
    explorer.click_control("Add an instance")
    explorer.select_option("object", "Cove")
    move_by_dragging(explorer, explorer.find_element("dialog .stage"), 120, 90)
    explorer.find_element("dialog .primary").click()
    explorer.find_element(".instance", "Cove")
    assert get_boxes(explorer, picture_id)[0][:2] == pytest.approx((WIDTH / 2, HEIGHT / 2), abs=2)
    explorer.undo()


def test_box_editor_moves_instance_to_disjoint_box(explorer):
    (original,) = get_boxes(explorer, 4)
    explorer.open_view(f"objects/{BOLT}")
    explorer.find_element("[data-picture='4'] .move").click()
    for name, value in (("Width", 40), ("Height", 30), ("X", 1), ("Y", 2)):
        explorer.find_element(f"dialog [name={name}]").send_keys(Keys.CONTROL, "a", Keys.NULL, str(value), Keys.TAB)
    explorer.find_element("dialog .primary").click()
    explorer.find_element("#toast", "Moved the box")
    assert get_boxes(explorer, 4) == [(1, 2, 40, 30)]
    explorer.undo()
    assert get_boxes(explorer, 4) == [original] and not explorer.archive.check()


def test_box_editor_redraws_all_instances(explorer):
    original_boxes = [row.box for row in explorer.archive.instances(BOLT, sort="time")]
    explorer.open_view(f"objects/{BOLT}")
    explorer.find_element("[data-picture='4'] .move").click()
    width = round(get_boxes(explorer, 4)[0][2] / 2)
    explorer.find_element("dialog [name=Width]").send_keys(Keys.CONTROL, "a", Keys.NULL, str(width), Keys.TAB)
    explorer.find_element("dialog [name=all_instances]").click()
    explorer.find_element("dialog .primary").click()
    explorer.find_element("#toast", "Redrew every box")
    rows = explorer.archive.instances(BOLT, sort="time")
    assert all(row.box[2] < 0.8 * box[2] for row, box in zip(rows, original_boxes, strict=True))
    explorer.undo()
    assert [row.box for row in explorer.archive.instances(BOLT, sort="time")] == original_boxes


def test_page_of_unseen_brand_shows_its_artwork(explorer):
    unseen = explorer.archive.watch(render_emblem(17, 200), name="Unseen")
    assert unseen.instance_count == 0
    explorer.open_view(f"objects/{unseen.id}")
    explorer.wait_until(lambda: explorer.find_element(".profile img").get_property("naturalWidth") > 100)
    explorer.archive.hide(explorer.archive.unwatch(unseen.id).id)
