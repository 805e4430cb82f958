import pytest
from playwright.sync_api import expect, sync_playwright

from tests.service.harness import require_program

OFFLINE_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
expect.set_options(timeout=30_000)


@pytest.fixture
def page():
    """A Chromium page. An uncaught error, CSP violation or non-loopback request fails the test."""
    page_errors = []

    def record_csp_violation(console_message):
        if "Content Security" in console_message.text:
            page_errors.append(console_message.text)

    def record_non_loopback_request(request):
        if "//127.0.0.1:" not in request.url:
            page_errors.append(request.url)

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=require_program("chromium"), args=OFFLINE_FLAGS
        )
        page = browser.new_page(timezone_id="Asia/Tokyo")
        page.on("pageerror", page_errors.append)
        page.on("console", record_csp_violation)
        page.on("request", record_non_loopback_request)
        yield page
        browser.close()
    assert page_errors == []
