"""Starts headless Chromium, and does on the page what a user would."""

import contextlib
import shutil
from collections.abc import Iterator

from playwright.sync_api import Browser, Page, expect, sync_playwright

# Only turns a hang into a failure.
TIMEOUT_MS = 60_000
# Names under .test lead to loopback, and no other name leads anywhere.
FLAGS = [
    "--disable-background-networking",
    "--disable-gpu",
    "--disable-lcd-text",
    "--no-proxy-server",
    "--host-resolver-rules=MAP *.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]

expect.set_options(timeout=TIMEOUT_MS)


@contextlib.contextmanager
def chromium() -> Iterator[Browser]:
    """Debian's, or else the one that scripts/setup has Playwright install."""
    program = shutil.which("chromium-headless-shell")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=program, args=FLAGS) as browser,
    ):
        yield browser


def send(page: Page, text: str) -> None:
    button = page.get_by_role("button", name="Send")
    page.get_by_role("textbox", name="Message").fill(text)
    button.click()


def await_answer(page: Page) -> None:
    expect(page.get_by_role("button", name="Send")).to_be_attached()
    expect(page.get_by_role("button", name="Try again")).to_be_visible()


def ask(page: Page, text: str) -> None:
    send(page, text)
    await_answer(page)


def save_settings(page: Page, fields: dict[str, str]) -> None:
    page.get_by_role("button", name="Settings").click()
    for label, value in fields.items():
        page.get_by_label(label).fill(value)
    page.get_by_role("button", name="Save").click()
