"""The settings dialog, in headless Chromium."""

import itertools

from playwright.sync_api import expect

from tests.service.harness import run_server, wait_until

SETTINGS_PATH = "/cameras/ward/settings"
CORNERS = [[0, 0], [90, 0], [90, 90], [0, 90]]


def test_edits_merge_in_order_and_errors_are_readable(tmp_path, page):
    zones = [{"corners": CORNERS, "name": name} for name in ("Room", "Bed")]
    night = {"kinds": ["fight"], "start": "01:00", "end": "02:00"}
    page.set_viewport_size({"width": 390, "height": 700})
    with run_server(tmp_path) as server:
        server.http.patch(SETTINGS_PATH, json={"zones": zones})
        page.goto(server.url)
        open_button = page.get_by_role("button", name="Settings of ward")
        save_button = page.get_by_role("button", name="Save")
        open_button.click()
        page.get_by_role("group", name="Raise").get_by_label("Running").uncheck()
        page.get_by_role("button", name="Add period").click()
        period_kind = page.get_by_role("group", name="Kinds").get_by_label("Running")
        period_kind.uncheck()
        page.locator("#zones [name=name]").first.fill("Bedroom")
        page.get_by_role("button", name="Add zone").click()
        expect(page.get_by_label("Bottom").last).to_be_in_viewport(ratio=1)
        save_button.click()
        expect(page.get_by_text("Tick at least one kind in each")).to_be_in_viewport(ratio=1)

        period_kind.check()
        concurrent_edits = {"schedule": [night], "kinds": ["fall", "fight", "running"]}
        server.http.patch(SETTINGS_PATH, json=concurrent_edits)
        save_button.click()
        expect(page.locator("#settings")).to_be_hidden()
        settings = server.http.get(SETTINGS_PATH).json()
        assert [zone["name"] for zone in settings["zones"]] == ["Bedroom", "Bed", None]
        assert [period["start"] for period in settings["schedule"]] == ["01:00", "22:00"]
        assert settings["kinds"] == ["fall", "fight"]

        open_button.click()
        expect(page.get_by_label("Pinned threshold")).to_be_in_viewport(ratio=1)
        server.http.delete("/cameras/ward").raise_for_status()
        save_button.click()
        expect(page.get_by_text("This camera has been removed.")).to_be_visible()
        assert server.http.get("/cameras").json() == []
        expect(page.locator("[data-part=watch-command]")).to_contain_text("--camera lobby --url")


def test_camera_that_cannot_see_is_not_live(tmp_path, page):
    with run_server(tmp_path) as server, server.connect_camera("ward", fps=2) as camera:
        frame_numbers = itertools.count()

        def send_frame_and_get_problems():
            camera.request_reply({"frame": next(frame_numbers), "poses": [], "problems": ["black"]})
            return any(info["problems"] for info in server.http.get("/cameras").json())

        wait_until(send_frame_and_get_problems)
        page.goto(server.url)
        expect(page.locator(".camera")).to_contain_text("the picture is black")
        expect(page.locator(".camera .badge")).to_have_text("impaired")
