"""An unanswered fall is never out of sight, and its alert leads to it. In headless Chromium."""

import re

from playwright.sync_api import expect

from tests.scenes import make_frames, simulate_poses
from tests.service.harness import get_incident_changes, make_messages, run_server, wait_until

COUNT_BEEPS_SCRIPT = """
window.beepCount = 0;
const { start } = OscillatorNode.prototype;
OscillatorNode.prototype.start = function () { window.beepCount++; start.call(this); };
"""


def send_fall(server, camera_name):
    messages = make_messages(make_frames(simulate_poses(4, "falls")), flush=True)
    with server.connect_camera(camera_name) as camera:
        return get_incident_changes(camera.request_replies(messages))[-1]


def test_ended_fall_stays_in_bar_card_and_title_until_acknowledged(tmp_path, page):
    page.add_init_script(COUNT_BEEPS_SCRIPT)
    page.set_viewport_size({"width": 390, "height": 700})
    with run_server(tmp_path) as server:
        for index in range(12):
            server.http.put(f"/cameras/room {index}/registration")
        page.goto(f"{server.url}/?kind=running")
        page.get_by_role("button", name="Sound off").click()
        page.locator("#legend").scroll_into_view_if_needed()
        page.evaluate(
            "Object.defineProperty(document, 'hidden', {value: true, configurable: true})"
        )
        send_fall(server, "hall")
        expect(page).to_have_title("(1) Fall, unanswered · mocodad")
        wait_until(lambda: page.evaluate("beepCount") > 1)
        page.evaluate("delete document.hidden")
        expect(page.locator("#falls")).to_be_in_viewport(ratio=1)
        expect(page.locator(".camera", has_text="hall")).to_contain_text("Fall, unanswered")
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")

        page.get_by_role("button", name="Settings of hall").click()
        page.locator("#falls a").click()
        page.get_by_role("button", name="Acknowledge", exact=True).click()
        expect(page.locator("#falls")).to_be_hidden()
        expect(page).to_have_title("mocodad")
        assert server.get_metric("mocodad_acknowledgement_seconds_count") == 1
        assert server.get_metric("mocodad_incidents_total", camera="hall", kind="fall") == 1


def test_mute_uses_server_clock_and_alert_links_to_incident(tmp_path, page, webhook_receiver):
    page.clock.set_system_time("2020-01-01")
    with run_server(tmp_path, **webhook_receiver.variables) as server:
        server.http.put("/cameras/gym/registration")
        page.goto(server.url)
        page.get_by_role("button", name="Settings of gym").click()
        page.get_by_label("Alerts").select_option("1")
        page.get_by_role("button", name="Save").click()
        expect(page.locator(".camera")).to_contain_text("muted until")
        assert send_fall(server, "gym")["muted"]
        send_fall(server, "hall")

        def get_incident_events():
            return [event for event in webhook_receiver.get_accepted_events() if event["incident"]]

        page.goto(wait_until(get_incident_events)[0]["link"])
        expect(page.locator("#replay h2")).to_have_text("Fall · hall")
        expect(page.locator("#falls a")).to_have_text([re.compile("hall")])
        assert {event["camera"] for event in get_incident_events()} == {"hall"}
