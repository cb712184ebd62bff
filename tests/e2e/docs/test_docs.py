"""The links, anchors, source paths and C++ names in the docs all exist."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[3]
MANUAL = sorted((ROOT / "docs").rglob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *MANUAL]
TOP_FOLDERS = "base|clients|cmake|docker|docs|examples|kernels|proto|scripts|server|tests|\\.ci"
# Examples write what the reader supplies in capitals, as in server/model/families/NAME.cc.
PLACEHOLDER = re.compile(r"\b[A-Z]{4,}\b(?<!README)")


def without_code_blocks(text):
    return re.sub(r"^ *```.*?^ *```", "", text, flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """The fragments that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.+)", without_code_blocks(page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def links(page):
    """Each relative link's target file and fragment."""
    prose = re.sub(r"`[^`\n]*`", "", without_code_blocks(page.read_text()))
    for link in re.findall(r"\]\(([^):\s]+)\)", prose):
        path, _, fragment = link.partition("#")
        yield (page.parent / path).resolve() if path else page, fragment


def broken_links(page):
    return [
        f"{target}#{fragment}"
        for target, fragment in links(page)
        if not target.exists() or (fragment and fragment not in anchors(target))
    ]


def missing_paths(text):
    paths = re.findall(rf"(?<![\w./-])(?:\./)?((?:{TOP_FOLDERS})/[\w./*-]*[\w*])", text)
    return [path for path in paths if not PLACEHOLDER.search(path) and not any(ROOT.glob(path))]


def unknown_names(text, known):
    """The names in backquotes, such as `Call::Take` or `kSettings`, that the sources lack."""
    names = re.findall(r"`((?:k|[A-Z][a-z0-9]+)(?:[A-Z]|::)[\w:]*)`", text)
    return [name for name in names if not known.issuperset(name.split("::"))]


@pytest.fixture(scope="module")
def source_words():
    folders = ("base", "clients", "kernels", "proto", "server", "tests")
    suffixes = {".h", ".cc", ".cu", ".cuh", ".proto", ".py"}
    files = [f for name in folders for f in (ROOT / name).rglob("*") if f.suffix in suffixes]
    files.remove(Path(__file__).resolve())
    return set(re.findall(r"\w+", "\n".join(file.read_text() for file in files)))


def name_of(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    assert broken_links(page) == []


# The changelog may name a file that is gone.
@pytest.mark.parametrize("page", [ROOT / "README.md", *MANUAL], ids=name_of)
def test_source_paths_exist(page):
    assert missing_paths(page.read_text()) == []


@pytest.mark.parametrize("page", sorted((ROOT / "docs/contributors").glob("*.md")), ids=name_of)
def test_names_are_in_the_sources(page, source_words):
    assert unknown_names(page.read_text(), source_words) == []


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    assert set(MANUAL) - {target for target, _ in links(index)} == {index}


def test_only_the_contributors_pages_mention_the_simulator():
    pages = [page for page in PAGES if "ptxsim" in page.read_text().lower()]
    assert {page.parent for page in pages} == {ROOT / "docs/contributors"}


def test_the_checks_find_planted_faults(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# A `b`: c\n```sh\n# d\n```\n[1](#a-b-c) [2](page.md#d) [3](gone.md)")
    assert broken_links(page) == [f"{page}#d", f"{tmp_path / 'gone.md'}#"]
    text = "`base/json.h`, `base/gone.h`, base/NAME.h, build/tests/gone and ./scripts/gone."
    assert missing_paths(text) == ["base/gone.h", "scripts/gone"]
    text = "`Call::Take`, `Call::Gone`, `kGone`, `GoneType` and `gone`"
    assert unknown_names(text, {"Call", "Take"}) == ["Call::Gone", "kGone", "GoneType"]
