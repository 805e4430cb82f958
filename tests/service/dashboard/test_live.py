"""Camera cards, camera settings and sign-in, in headless Chromium."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from urllib.parse import quote

import pytest
import redis
from playwright.sync_api import expect

from mocodad_service.api.cookies import create_cookie
from tests.scenes import make_frames, simulate_poses
from tests.service.dashboard.page_helpers import (
    ALARM_RGBA,
    NORMAL_RGBA,
    WARNING_RGBA,
    find_colour_bounds,
    find_inaccessible_controls,
)
from tests.service.harness import (
    get_incident_changes,
    make_messages,
    run_process,
    run_server,
    wait_until,
)

AUTH_HEADERS = {"authorization": "Bearer sesame"}
FULL_VIEW_CORNERS = [[-1e4, -1e4], [1e4, -1e4], [1e4, 1e4], [-1e4, 1e4]]
ZONE_FILL_ALPHA = [0x26]


@pytest.mark.slow
def test_shows_other_replica_camera_and_reports_outages(tmp_path, redis_url, page, runner_clip):
    camera_name = f'<img src=x onerror="throw 1">/..{"-" * 80}east'
    options = ("--redis-url", redis_url)
    with (
        run_server(tmp_path, *options) as dashboard_replica,
        run_server(tmp_path, *options) as camera_replica,
    ):
        page.set_viewport_size({"width": 360, "height": 500})
        page.goto(dashboard_replica.url)
        expect(page.get_by_text("No incidents.", exact=True)).to_be_visible()
        camera_replica.http.patch(
            f"/cameras/{quote(camera_name, safe='')}/settings",
            json={"muted_until": "2999-01-01T00:00:00Z"},
        )
        with camera_replica.connect_camera(camera_name, width=1280, height=720) as camera:
            camera.request_replies(make_messages(runner_clip))
            card = page.locator(".camera")
            card.locator(".camera-view").scroll_into_view_if_needed()
            expect(card.locator(".badge")).to_have_text("Running")
            assert find_colour_bounds(card.locator(".camera-view"), ALARM_RGBA)
        for title in (card.locator("h2"), page.locator("#incidents strong")):
            expect(title).to_contain_text(camera_name)
            assert title.evaluate("(title) => title.scrollWidth <= title.clientWidth")
        expect(page.get_by_label("Legend")).to_contain_text("In an incident")
        assert page.evaluate("document.documentElement.scrollWidth") <= 360

        with redis.from_url(redis_url) as store:
            store.config_set("maxmemory", 1)
            expect(page.get_by_text("The store is unavailable: new incidents")).to_be_visible()
            store.config_set("maxmemory", 0)
        expect(page.locator("#status-error")).to_be_hidden()
        page.get_by_label("Legend").scroll_into_view_if_needed()
        dashboard_replica.process.send_signal(signal.SIGSTOP)
        try:
            expect(page.get_by_text("The server is not answering.")).to_be_in_viewport(
                timeout=15_000
            )
        finally:
            dashboard_replica.process.send_signal(signal.SIGCONT)
        expect(page.locator("#status-error")).to_be_hidden()
        dashboard_replica.process.terminate()
        expect(page.get_by_text("Cannot reach the server.")).to_be_in_viewport()


def test_zone_position_persists_and_concurrent_edits_merge(tmp_path, page):
    settings_path = "/cameras/bedroom/settings"
    walking_clip = make_frames(simulate_poses(2))

    def get_settings():
        return server.http.get(settings_path).json()

    def save_settings():
        page.get_by_role("button", name="Save").click()
        expect(page.locator("#settings")).to_be_hidden()

    with run_server(tmp_path, MOCODAD_OFFLINE_AFTER="2") as server:
        server.http.patch(settings_path, json={"pinned_threshold": 1e-6, "kinds": ["fall"]})
        card_canvas, editor_canvas = (
            page.locator(".camera .camera-view"),
            page.locator("#settings canvas"),
        )
        with server.connect_camera("bedroom") as camera:
            # The view covers the extent of all poses. A pose beyond the clip keeps it constant.
            outermost_pose = {
                "track_id": "far",
                "keypoints": (simulate_poses(2)[-1] * [1.2, 1.2, 1]).tolist(),
            }
            camera.request_reply({"frame": 500, "poses": [outermost_pose]})
            wait_until(lambda: server.http.get("/cameras").json()[0]["extent"])
            page.goto(server.url)

            def stream_and_find_bounds(colour):
                camera.request_replies(make_messages(walking_clip))
                page.wait_for_timeout(300)
                return find_colour_bounds(card_canvas, colour)

            left, _, right, bottom = wait_until(lambda: stream_and_find_bounds(WARNING_RGBA))
            camera.request_reply({"frame": 50, "poses": []})
            page.reload()
            page.get_by_role("button", name="Settings of bedroom").click()
            editor_canvas.evaluate("canvas => canvas.scrollIntoView({block: 'center'})")
            canvas_size = editor_canvas.bounding_box()
            zone_bounds = (left - 0.05, bottom - 0.1, right + 0.05, bottom + 0.05)
            corners = [
                {"x": x * canvas_size["width"], "y": y * canvas_size["height"]}
                for x, y in (zone_bounds[:2], zone_bounds[2:])
            ]
            editor_canvas.drag_to(
                editor_canvas, source_position=corners[0], target_position=corners[1]
            )
            page.keyboard.type("Bed")
            page.get_by_role("group", name="Fine here").get_by_label("Fall").check()
            save_settings()
            page.reload()
            assert wait_until(
                lambda: find_colour_bounds(card_canvas, ZONE_FILL_ALPHA)
            ) == pytest.approx(zone_bounds, abs=0.04)
            wait_until(lambda: stream_and_find_bounds(NORMAL_RGBA))
            assert not find_colour_bounds(card_canvas, WARNING_RGBA)

        page.get_by_role("button", name="Settings").click()
        page.get_by_role("button", name="Add zone").press("Enter")
        page.keyboard.type("Door")
        page.get_by_label("Left").last.fill("7")
        page.get_by_role("button", name="Remove zone").first.click()
        page.get_by_role("button", name="Add period").click()
        page.get_by_role("group", name="Starts on").get_by_label("Sun").uncheck()
        page.get_by_label("Alerts").select_option("1")
        page.get_by_label("Pinned threshold").fill("0.2")
        page.get_by_role("group", name="Raise").get_by_label("Running").check()
        assert find_inaccessible_controls(page.locator("#settings")) == []
        concurrent_zone = {"corners": FULL_VIEW_CORNERS, "exempt": [], "name": "Concurrent"}
        server.http.patch(
            settings_path,
            json={"zones": [*get_settings()["zones"], concurrent_zone], "sensitivity": 2},
        )
        save_settings()
        saved_settings = get_settings()
        assert [zone["name"] for zone in saved_settings["zones"]] == ["Concurrent", "Door"]
        assert (saved_settings["zones"][1]["corners"][0][0], saved_settings["sensitivity"]) == (
            7,
            2,
        )
        assert saved_settings["muted_until"]
        assert (saved_settings["kinds"], len(saved_settings["schedule"][0]["days"])) == (
            ["fall", "running"],
            6,
        )
        expect(page.locator(".camera")).to_contain_text(
            "0.10, pinned · does not raise: fight, unusual"
        )

        expect(page.locator(".camera")).to_contain_text("No frames since")
        page.get_by_role("button", name="Settings").click()
        page.once("dialog", lambda dialog: dialog.dismiss())
        page.get_by_role("button", name="Remove camera").click()
        assert server.http.get("/cameras").json()
        page.once("dialog", lambda dialog: dialog.accept())
        page.get_by_role("button", name="Remove camera").click()
        expect(page.get_by_text("No cameras yet")).to_be_visible()


def test_token_is_exchanged_for_same_origin_cookie(tmp_path, page, runner_clip):
    with run_server(tmp_path, MOCODAD_TOKEN="sesame") as server:
        with server.connect_camera("gate", AUTH_HEADERS) as camera:
            [incident] = get_incident_changes(camera.request_replies(make_messages(runner_clip)))
        page.goto(f"{server.url}/#incident={incident['id']}")
        page.get_by_label("Token").fill("open")
        page.keyboard.press("Enter")
        expect(page.get_by_text("not the server's token")).to_be_visible()
        page.get_by_label("Token").fill("sesame")
        page.keyboard.press("Enter")
        expect(page.locator("#replay h2")).to_have_text("Running · gate")

        [cookie] = page.context.cookies()
        assert cookie["sameSite"] == "Strict"
        assert cookie["httpOnly"]
        assert "sesame" not in cookie["value"]

        def get_status(cookie_value, **headers):
            return server.http.get(
                "/cameras", headers={"cookie": f"mocodad={cookie_value}", **headers}
            ).status_code

        assert get_status(cookie["value"]) == 200
        assert get_status(cookie["value"], origin="http://127.0.0.1:1") == 401
        assert get_status(cookie["value"], **{"sec-fetch-site": "same-site"}) == 401
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(time, "time", lambda: 1.0)
            expired_cookie = create_cookie("sesame")
        for invalid_cookie in (create_cookie("other"), expired_cookie, ""):
            assert get_status(invalid_cookie) == 401

        page.goto(f"{server.url}/docs")
        expect(page.get_by_text("/incidents/overview")).to_be_visible()
        page.goto(server.url)
        page.route(
            "**/session",
            lambda route: route.abort() if route.request.method == "DELETE" else route.fallback(),
        )
        page.get_by_role("button", name="Sign out").click()
        expect(page.get_by_text("Signing out failed, so you are still signed in.")).to_be_visible()
        page.unroute("**/session")
        page.get_by_role("button", name="Sign out").click()
        expect(page.get_by_label("Token")).to_be_visible()
        assert (page.context.cookies(), get_status(cookie["value"])) == ([], 401)


@pytest.mark.slow
def test_displayed_demo_command_starts_cameras(tmp_path, page):
    environment = os.environ | {"MOCODAD_TOKEN": "sesame"}
    environment["PATH"] = f"{Path(sys.executable).parent}:{environment['PATH']}"
    with run_server(tmp_path, MOCODAD_TOKEN="sesame") as server:
        page.goto(server.url)
        page.get_by_label("Token").fill("sesame")
        page.keyboard.press("Enter")
        demo_command = page.locator("[data-part=demo-command]")
        expect(demo_command).to_contain_text(server.url)
        with run_process(
            ["sh", "-c", f"exec {demo_command.text_content()}"],
            env=environment,
            stdout=subprocess.DEVNULL,
        ):
            expect(page.locator(".camera")).to_have_count(3)
