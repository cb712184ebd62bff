"""scripts/check_layout.py, on small projects with planted faults."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture(autouse=True)
def repository(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    subprocess.run(["git", "init", "--quiet"], check=True)
    write({".gitignore": "/build/"})


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text + "\n")


def faults(check):
    command = [sys.executable, ROOT / "scripts/check_layout.py", check]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == (1 if result.stderr else 0)
    return result.stderr.splitlines()


def configure_layers(middle_link):
    """top links middle, which links low."""
    links = {"low": "", "middle": f"{middle_link} bitsift_low", "top": "PRIVATE bitsift_middle"}
    project = [
        "cmake_minimum_required(VERSION 3.25)",
        "project(layers CXX)",
        f"include({ROOT}/cmake/Targets.cmake)",
        "set(BITSIFT_UNITY ON)",
        *(f"add_subdirectory({name})" for name in links),
        "bitsift_list_targets()",
    ]
    write({"CMakeLists.txt": "\n".join(project), "low/parts/inline.h": ""})
    for name, link in links.items():
        write({f"{name}/CMakeLists.txt": f"bitsift_library({name} {link})"})
        write({f"{name}/{name}.cc": f'#include "{name}/{name}.h"', f"{name}/{name}.h": ""})
    subprocess.run(["cmake", "-G", "Ninja", "-B", "build"], check=True, capture_output=True)


def test_a_public_link_is_passed_on_and_none_points_back():
    configure_layers("PUBLIC")
    write({"top/top.cc": '#include "low/low.h"\n#include "absl/status/status.h"'})
    assert faults("includes") == []

    write({"low/low.cc": '\n#include "top/top.h"'})
    assert faults("includes") == [
        "low/low.cc:2: includes top/top.h, but bitsift_low does not link bitsift_top"
    ]


def test_a_private_link_serves_only_its_own_target():
    configure_layers("PRIVATE")
    write({"middle/middle.h": '#include "low/low.h"'})
    assert faults("includes") == []

    write({"top/top.cc": '#include "middle/middle.h"\n#include "low/parts/inline.h"'})
    assert faults("includes") == [
        "top/top.cc:2: includes low/parts/inline.h, but bitsift_top does not link bitsift_low",
        "middle/middle.h:1: includes low/low.h, but bitsift_top does not link bitsift_low",
    ]


def test_a_folder_holds_25_files():
    write({f"heap/{number}.h": "" for number in range(25)} | {"heap/below/more.h": ""})
    assert faults("folders") == []
    write({"heap/25.h": ""})
    assert faults("folders") == ["heap: has 26 files, expected at most 25"]


@pytest.mark.parametrize(
    ("namespace", "text", "collides"),
    [
        ("a ", "using Name = int;", True),
        ("a ", "class Name final : Base {};", True),
        ("a ", "enum class Name {};", True),
        ("a ", "struct Name;", False),
        ("a ", "struct Outer {\n  struct Name {};\n};", False),
        ("b ", "struct Name {};", False),
        ("", "struct Name {};", False),
    ],
)
def test_a_namespace_has_one_type_of_a_name(namespace, text, collides):
    write({"one.h": "namespace a {\nstruct Name {};\n}  // namespace a"})
    write({"two.cc": f"namespace {namespace}{{\n{text}\n}}  // namespace {namespace}"})
    assert faults("names") == ["a::Name is defined in one.h and two.cc"] * collides
