"""Opens an HTML report in headless Chromium."""

import shutil
from contextlib import contextmanager

import pytest

_NO_BACKGROUND_NETWORK_FLAGS = [
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@contextmanager
def open_in_browser(path, **page_options):
    """Yield an offline Playwright page with the file `path` loaded.

    On exit, assert that the page logged no error, raised no exception, opened no dialog and requested no other URL.
    """
    playwright = pytest.importorskip("playwright.sync_api")
    chromium_path = shutil.which("chromium")
    if not chromium_path:
        pytest.skip("needs Chromium, which tests/run.sh --all installs")
    unexpected_events = []

    def record_console_error(message):
        if message.type == "error":
            unexpected_events.append(message.text)

    def record_external_request(request):
        if not request.url.startswith(("data:", path.as_uri())):
            unexpected_events.append(request.url)

    def record_event(event):
        unexpected_events.append(str(event))

    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium_path, args=_NO_BACKGROUND_NETWORK_FLAGS)
        page = browser.new_page(offline=True, **page_options)
        page.on("console", record_console_error)
        page.on("request", record_external_request)
        page.on("pageerror", record_event)
        page.on("dialog", record_event)
        page.goto(path.as_uri())
        yield page
        assert unexpected_events == []
