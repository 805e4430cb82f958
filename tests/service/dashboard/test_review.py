"""The incident list and the review dialog, in headless Chromium."""

import csv
import re

import numpy as np
import pytest
from playwright.sync_api import expect

from mocodad.poses.readers import read_clips
from mocodad_service.demo import RECORDINGS_DIRECTORY
from tests.scenes import make_frames, simulate_lying, simulate_poses
from tests.service.dashboard.page_helpers import (
    ALARM_RGBA,
    NORMAL_RGBA,
    WARNING_RGBA,
    find_colour_bounds,
    find_inaccessible_controls,
)
from tests.service.harness import get_incident_changes, make_messages, run_server, wait_until

START_TIMESTAMP = 1_800_003_600  # 18:00 in Tokyo, on 15 January 2027.


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    environment = {"MOCODAD_INCIDENTS_PER_CAMERA": "2000", "MOCODAD_OFFLINE_AFTER": "2"}
    with run_server(tmp_path_factory.mktemp("review"), **environment) as running_server:
        yield running_server


def create_incident(server, camera_name, poses, start_time):
    messages = [
        message | {"time": start_time + message["frame"] / 25}
        for message in make_messages(make_frames(poses))
    ]
    with server.connect_camera(camera_name) as camera:
        return get_incident_changes(camera.request_replies([*messages, {"flush": True}]))[-1]


def fetch_incident(server, incident):
    return server.http.get(f"/incidents/{incident['id']}?replay=false").json()


def get_button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def test_verdicts_shortcuts_filters_and_history_navigation(server, page):
    running_incident = create_incident(
        server, "gone", simulate_poses(3, "runs", 1), START_TIMESTAMP
    )
    fall_incident = create_incident(
        server, "gone", simulate_poses(4, "falls"), START_TIMESTAMP + 3600
    )
    wait_until(lambda: server.http.delete("/cameras/gone").status_code == 204)
    page.goto(f"{server.url}/healthz")
    page.goto(server.url)
    rows, heading = page.locator("#incidents li"), page.locator("#replay h2")
    page.get_by_label("Camera", exact=True).select_option("gone")
    page.get_by_label("Kind", exact=True).select_option("fall")
    page.reload()
    expect(rows).to_have_text([re.compile("Fall · gone.*unanswered", re.DOTALL)])
    page.get_by_label("Kind", exact=True).select_option("")
    page.get_by_text("Time", exact=True).click()
    page.get_by_label("Until").fill("2027-01-15T18:30")
    expect(page).to_have_url(f"{server.url}/?camera=gone&until=2027-01-15T09%3A30%3A00.000Z")
    expect(rows).to_have_text([re.compile("Running")])
    page.get_by_label("Until").fill("")

    unreviewed_count = server.http.get("/incidents/overview").json()["unreviewed"]
    get_button(page, f"{unreviewed_count} to review").click()
    expect(rows).to_have_count(2)
    rows.first.click()
    page.set_viewport_size({"width": 375, "height": 553})
    expect(get_button(page, "Acknowledge")).to_be_in_viewport(ratio=1)
    get_button(page, "Acknowledge").dblclick(delay=150)
    expect(page.get_by_role("button", name="Acknowledged at")).to_be_focused()
    get_button(page, "Mark as abnormal").click()
    get_button(page, "Mark as normal").click()
    expect(get_button(page, "Marked as normal")).to_be_visible()
    get_button(page, "Undo").click()
    expect(get_button(page, "Marked as abnormal")).to_be_visible()
    assert fetch_incident(server, fall_incident)["verdict"] == "abnormal"
    assert fetch_incident(server, fall_incident)["acknowledged_at"]
    expect(page.locator("#unreviewed-count")).to_have_text(f"{unreviewed_count - 1} to review")
    assert find_inaccessible_controls(page.locator("body")) == []

    page.keyboard.press("ArrowRight")
    expect(heading).to_have_text("Running · gone")
    assert page.url.endswith(f"verdict=unreviewed#incident={running_incident['id']}")
    heading.focus()
    page.keyboard.press("Space")
    expect(get_button(page, "Play")).to_be_visible()
    timeline = page.locator("#replay .timeline")
    timeline.click(position={"x": timeline.bounding_box()["width"] - 1, "y": 9})
    expect(page.locator("[data-part=frame]")).to_have_text("frame 74")
    get_button(page, "Previous").click()
    expect(get_button(page, "Marked as abnormal")).to_be_visible()
    get_button(page, "Previous").click()
    expect(page.get_by_text("That is the first in the list.")).to_be_visible()

    page.keyboard.press("Escape")
    expect(page).to_have_url(f"{server.url}/?camera=gone&verdict=unreviewed")
    page.go_back()
    expect(page).to_have_url(f"{server.url}/healthz")


def test_pending_or_failed_save_applies_to_originating_incident(server, page):
    older_incident, newer_incident = (
        create_incident(
            server, "slow", simulate_poses(3, "runs", 1), START_TIMESTAMP + offset_seconds
        )
        for offset_seconds in (0, 60)
    )
    pending_routes = []
    page.route(
        f"**/incidents/{newer_incident['id']}",
        lambda route: (
            pending_routes.append(route) if route.request.method == "PATCH" else route.fallback()
        ),
    )
    page.goto(f"{server.url}/?camera=slow#incident={newer_incident['id']}")
    get_button(page, "Mark as abnormal").click()
    expect(page.get_by_text("Saving…")).to_be_visible()
    pending_routes.pop().abort()
    expect(page.get_by_text("That was not saved. Cannot reach the server.")).to_be_visible()

    for route_method in ("abort", "continue_"):
        expect(page).to_have_url(re.compile(newer_incident["id"]))
        get_button(page, "Mark as abnormal").click()
        get_button(page, "Next").click()
        expect(get_button(page, "Mark as abnormal")).to_be_enabled()
        getattr(pending_routes.pop(), route_method)()
        expect(page.locator("#action-error")).to_contain_text("“Running · slow”")
        if route_method == "abort":
            get_button(page, "Previous").click()
    expect(page.locator("#incidents .badge").first).to_have_text("abnormal")
    expect(get_button(page, "Mark as abnormal")).to_be_enabled()
    assert fetch_incident(server, older_incident)["verdict"] is None
    assert fetch_incident(server, newer_incident)["verdict"] == "abnormal"


@pytest.mark.parametrize("should_pause_camera", [False, True])
def test_open_incident_replay_updates_and_ignores_outlier_joint(server, page, should_pause_camera):
    poses = simulate_poses(6, "runs", 1)
    poses[54::9, 9, 1] -= 900
    messages = make_messages(make_frames(poses), seq=True, flush=True)
    with server.connect_camera(f"growing {should_pause_camera}", session="s") as camera:
        [incident] = get_incident_changes(camera.request_replies(messages[:75]))
        page.goto(f"{server.url}/#incident={incident['id']}")
        slider = page.get_by_label("Frame")
        wait_until(lambda: find_colour_bounds(page.locator("[data-part=expected]"), NORMAL_RGBA))
        assert int(slider.get_attribute("max")) < 75
        if should_pause_camera:
            expect(page.locator("#replay [data-part=details]")).to_contain_text("went offline")
        camera.request_replies(messages[75:])
    expect(page.locator("#replay [data-part=details]")).to_contain_text("tracking restarted")
    expect(slider).to_have_attribute("max", "149")
    slider.fill("100")
    expect(page.locator("[data-part=frame]")).to_have_text("frame 100")
    _, top, _, bottom = find_colour_bounds(page.locator("[data-part=observed]"), ALARM_RGBA)
    assert bottom - top > 0.5


def test_fight_replay_draws_both_people(server, page):
    [clip] = read_clips(RECORDINGS_DIRECTORY / "demo-platform.jsonl.gz")
    with server.connect_camera("platform") as camera:
        camera.request_replies(make_messages(clip, flush=True))
    [fight] = server.http.get("/incidents?camera=platform&kind=fight").json()
    page.goto(f"{server.url}/#incident={fight['id']}")
    canvas = page.locator("[data-part=observed]")
    left, top, right, bottom = wait_until(lambda: find_colour_bounds(canvas, WARNING_RGBA))
    assert min(left, top) > 0
    assert max(right, bottom) < 0.99
    wait_until(lambda: find_colour_bounds(canvas, ALARM_RGBA))


@pytest.mark.slow
def test_list_paginates_past_1000_and_skips_fetch_when_unchanged(server, page):
    crowd_keypoints = (
        simulate_poses(1.5, "runs", 0, fps=10)[:, None]
        + np.float32([0, 600, 0]) * np.arange(350)[:, None, None]
    )
    messages = []
    for frame_index, frame_keypoints in enumerate(crowd_keypoints.round(1).tolist()):
        poses = [
            {"track_id": track_id, "keypoints": keypoints}
            for track_id, keypoints in enumerate(frame_keypoints)
        ]
        messages.append({"frame": frame_index, "poses": poses})
    with server.connect_camera("crowd", fps=10) as camera:
        for _ in range(3):
            camera.request_replies([*messages, {"flush": True}])
    page.goto(f"{server.url}/?camera=crowd")
    for row_count in range(50, 1050, 50):
        expect(page.locator("#incidents li")).to_have_count(row_count)
        page.locator("#load-older").dispatch_event("click")
    expect(page.locator("#incidents li")).to_have_count(1050)
    expect(page.locator("#load-older")).to_be_hidden()
    oldest_row = page.locator("#incidents li").last
    incident_id = oldest_row.locator("a").get_attribute("href").partition("=")[2]
    server.http.patch(f"/incidents/{incident_id}", json={"verdict": "abnormal"})
    expect(oldest_row).to_contain_text("abnormal")

    requested_urls = []
    page.on("request", lambda request: requested_urls.append(request.url))
    for _ in range(3):
        page.wait_for_event("request", lambda request: request.url.endswith("overview"))
    assert not [url for url in requested_urls if "/incidents?" in url]


def test_marking_fall_as_normal_offers_exempt_zone(server, page):
    incident = create_incident(server, "bedroom", simulate_lying(8), START_TIMESTAMP)
    page.goto(f"{server.url}/#incident={incident['id']}")
    expect(page.locator("#replay")).to_contain_text("found on the floor")
    zone_button = get_button(page, "Raise no falls at this spot")
    expect(zone_button).to_be_hidden()
    get_button(page, "Mark as normal").click()
    zone_button.click()
    wait_until(lambda: server.http.get("/cameras/bedroom/settings").json()["zones"])
    with server.connect_camera("bedroom") as camera:
        replies = camera.request_replies(make_messages(make_frames(simulate_lying(8)), flush=True))
    assert get_incident_changes(replies) == []
    elsewhere = simulate_lying(8) + np.float32([0, 400, 0])
    assert create_incident(server, "bedroom", elsewhere, START_TIMESTAMP)["kind"] == "fall"


def test_acknowledgement_has_name_and_note_and_is_exported(server, page):
    incident = create_incident(server, "=ward", simulate_poses(4, "falls"), START_TIMESTAMP)
    page.set_viewport_size({"width": 390, "height": 700})
    page.goto(f"{server.url}/?camera=%3Dward&unanswered=true#incident={incident['id']}")
    expect(page.get_by_label("Frame")).to_be_in_viewport(ratio=1)
    page.get_by_label("Your name").press_sequentially("Night nurse")
    page.get_by_label("Note").fill("=1+1; sat up")
    server.http.patch(f"/incidents/{incident['id']}", json={"note": "On my way"})
    get_button(page, "Acknowledge").press("Space")
    expect(page.get_by_label("Note")).to_have_value("On my way / =1+1; sat up")
    expect(page.locator("#replay")).to_contain_text("acknowledged by Night nurse")
    expect(page.locator("#incidents li")).to_have_count(0)
    get_button(page, "Undo").click()
    expect(page.locator("#incidents li")).to_have_count(1)
    page.get_by_label("Note").fill("=2+2")
    page.keyboard.press("Escape")
    wait_until(lambda: fetch_incident(server, incident)["note"] == "=2+2")
    with page.expect_download() as download:
        page.get_by_role("link", name="Export CSV").click()
    [row] = csv.DictReader(download.value.path().read_text().splitlines())
    assert (row["id"], row["camera"], row["note"]) == (incident["id"], "'=ward", "'=2+2")


def test_buttons_keep_position_and_history_restores_filters(server, page):
    name = "long " * 20 + "name"
    create_incident(server, name, simulate_poses(3, "runs", 1), START_TIMESTAMP)
    create_incident(server, name, simulate_poses(4, "falls"), START_TIMESTAMP + 60)
    page.set_viewport_size({"width": 390, "height": 844})
    page.goto(f"{server.url}/?camera={name}&since=2020-01-01T00:00:00Z")
    rows, heading = page.locator("#incidents li"), page.locator("#replay h2")
    expect(page.get_by_text("Time: filtered")).to_be_visible()
    settings_button = page.get_by_role("button", name=f"Settings of {name}")
    settings_button.scroll_into_view_if_needed()
    expect(settings_button).to_be_in_viewport(ratio=1)
    rows.first.click()
    expect(heading).to_contain_text("Fall")
    buttons = [get_button(page, label) for label in ("Next", "Acknowledge", "Mark as normal")]
    boxes = [button.bounding_box() for button in buttons]
    buttons[0].click()
    expect(heading).to_contain_text("Running")
    assert [button.bounding_box() for button in buttons] == boxes
    page.keyboard.press("Escape")
    expect(page).not_to_have_url(re.compile("#"))
    page.get_by_label("Kind", exact=True).select_option("fall")
    expect(rows).to_have_count(1)
    page.go_forward()
    expect(heading).to_be_visible()
    expect(rows).to_have_count(2)
