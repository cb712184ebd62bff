import contextlib

import pytest
from browser import TIMEOUT_MS, chromium


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def visit(browser):
    """Opens a new profile for a `with` block, in which no script may fail or break the policy."""

    @contextlib.contextmanager
    def visit(url, prepare=lambda page: None, **options):
        faults = []

        def on_console(message):
            # The browser also logs each call that the server refuses.
            if message.type == "error" and "Failed to load resource" not in message.text:
                faults.append(message.text)

        with browser.new_context(**options) as context:
            context.set_default_timeout(TIMEOUT_MS)
            page = context.new_page()
            page.on("pageerror", lambda error: faults.append(error.message))
            page.on("console", on_console)
            page.faults = faults
            page.calls = []
            page.on("request", lambda request: page.calls.append(request))
            prepare(page)
            page.goto(url)
            yield page
        assert faults == []

    return visit
