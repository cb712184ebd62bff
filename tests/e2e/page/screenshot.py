"""Takes the README's picture of the page, from a running server of an int4+4 model.

Usage: screenshot.py URL PICTURE.png
"""

import sys

from browser import ask, chromium

PROMPT = "Why is the sky blue?"


def main(url: str, picture: str) -> None:
    with chromium() as browser:
        page = browser.new_page(viewport={"width": 1200, "height": 700}, color_scheme="dark")
        page.goto(url)
        ask(page, PROMPT)
        page.screenshot(path=picture)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
