"""Checks how the sources are laid out. scripts/lint runs it, from the repository's root.

Usage: check_layout.py folders|includes|names
"""

import re
import subprocess
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

MOST_FILES_IN_A_FOLDER = 25
NAMESPACE_OF_FOLDER = {"quantize": "quantizer"}

INCLUDE = re.compile(r'#include "(.+?)"')
NAMESPACE_START = re.compile(r"namespace (?:([\w:]+) )?\{$")
# clang-format leaves only what is directly in a namespace unindented.
TYPE_DEFINITION = re.compile(
    r"(?:class|struct|union|enum class|enum) (?:\[\[.*?\]\] |alignas\(.*?\) )?"
    r"(\w+)(?: final)?(?: [:{]|$)|(?:using|concept) (\w+) ="
)


def repository_files(*patterns: str) -> list[Path]:
    """The files that Git tracks or would track."""
    command = ["git", "ls-files", "--cached", "--others", "--exclude-standard", "--", *patterns]
    paths = map(Path, subprocess.check_output(command, text=True).splitlines())
    return sorted(path for path in paths if path.is_file())


def check_folders() -> Iterator[str]:
    for folder, count in Counter(file.parent for file in repository_files()).items():
        if count > MOST_FILES_IN_A_FOLDER:
            yield f"{folder}: has {count} files, expected at most {MOST_FILES_IN_A_FOLDER}"


def named_types(file: Path) -> Iterator[str]:
    """The qualified names of the file's types and aliases, but for those in unnamed namespaces."""
    namespaces: list[str] = []
    for line in file.read_text().splitlines():
        if start := NAMESPACE_START.match(line):
            namespaces.append(start[1] or "")
        elif line.startswith("}  // namespace"):
            namespaces.pop()
        elif (definition := TYPE_DEFINITION.match(line)) and all(namespaces):
            yield "::".join([*namespaces, definition[1] or definition[2]])


def check_namespaces() -> Iterator[str]:
    """Each folder of server/ has a namespace of its own, so short names can't clash across them."""
    for file in repository_files("server/*.h"):
        folder = NAMESPACE_OF_FOLDER.get(file.parts[1], file.parts[1])
        for name in named_types(file):
            if not name.startswith(f"bitsift::{folder}::"):
                yield f"{file}: {name} is outside the namespace bitsift::{folder}"


def check_names() -> Iterator[str]:
    """Two types of one name link without an error, and then share their inline functions."""
    yield from check_namespaces()
    files_of: dict[str, set[str]] = defaultdict(set)
    for file in repository_files("*.h", "*.cuh", "*.cc", "*.cu", ":!tests"):
        for name in named_types(file):
            files_of[name].add(str(file))
    for name, files in files_of.items():
        # Of the headers in kernels/cpu/isa, each instruction set's namespace gets only one.
        if len(files) > 1 and "::BITSIFT_ISA::" not in name:
            yield f"{name} is defined in {' and '.join(sorted(files))}"


@dataclass
class Target:
    folder: Path
    sources: list[Path]
    links: list[str]
    inherited_links: list[str]  # PUBLIC and INTERFACE


def link_names(links: str) -> list[str]:
    return [re.sub(r"^\$<BUILD_INTERFACE:(.*)>$", r"\1", link) for link in links.split(";")]


class Build:
    """The targets of a configured folder, as bitsift_list_targets in Targets.cmake writes them."""

    def __init__(self, folder: Path) -> None:
        self.targets: dict[str, Target] = {}
        for line in (folder / "targets.tsv").read_text().splitlines():
            name, home, sources, links, inherited = line.split("\t")
            paths = [Path(home, source).resolve() for source in sources.split(";") if source]
            self.targets[name] = Target(
                Path(home).resolve(), paths, link_names(links), link_names(inherited)
            )

        self._homes = {target.folder for target in self.targets.values()}
        self._by_stem: dict[Path, set[str]] = defaultdict(set)
        self._by_home: dict[Path | None, set[str]] = defaultdict(set)
        for name, target in self.targets.items():
            for source in target.sources:
                self._by_stem[source.with_suffix("")].add(name)
                self._by_home[self._home_of(source)].add(name)

    def _home_of(self, file: Path) -> Path | None:
        return next((folder for folder in file.parents if folder in self._homes), None)

    def owners(self, include: str) -> set[str]:
        """The targets that offer a header. Another library's header has none."""
        header = Path(include).resolve()
        if not header.is_file():
            generated = f"/{Path(include).with_suffix('')}"
            stems = (stem for stem in self._by_stem if str(stem).endswith(generated))
            return set().union(*(self._by_stem[stem] for stem in stems))
        # A header with no source of its name belongs to every target of its CMakeLists.txt.
        return self._by_stem.get(header.with_suffix("")) or self._by_home[self._home_of(header)]

    def visible_from(self, name: str) -> set[str]:
        """The target, those that it links, and those that they pass on."""
        visible = {name}
        pending = list(self.targets[name].links)
        while pending:
            # A PRIVATE link is passed on as $<LINK_ONLY:...>, which is no target's name.
            link = pending.pop()
            if link in self.targets and link not in visible:
                visible.add(link)
                pending += self.targets[link].inherited_links
        return visible


@cache
def includes_of(file: Path) -> list[tuple[int, str]]:
    matches = map(INCLUDE.match, file.read_text().splitlines())
    return [(number, match[1]) for number, match in enumerate(matches, 1) if match]


def check_includes() -> Iterator[str]:
    """Follows includes through headers too, so a PRIVATE link that a header needs is found."""
    build = Build(Path("build"))
    owners_of = cache(build.owners)
    ours = {file.resolve(): file for file in repository_files()}
    reported: set[tuple[Path, str]] = set()
    for name, target in build.targets.items():
        visible = build.visible_from(name)
        pending = [ours[source] for source in target.sources if source in ours]
        seen = set(pending)
        while pending:
            file = pending.pop()
            for line, include in includes_of(file):
                owners = owners_of(include)
                header = Path(include)
                if owners and owners.isdisjoint(visible):
                    if (file, include) not in reported:
                        reported.add((file, include))
                        missing = " or ".join(sorted(owners))
                        fault = f"includes {include}, but {name} does not link {missing}"
                        yield f"{file}:{line}: {fault}"
                elif header.is_file() and header not in seen:
                    seen.add(header)
                    pending.append(header)


def main() -> None:
    checks = {"folders": check_folders, "includes": check_includes, "names": check_names}
    if len(sys.argv) != 2 or sys.argv[1] not in checks:
        sys.exit(__doc__)
    if faults := list(checks[sys.argv[1]]()):
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
