"""results.jsonl, and the console."""

from __future__ import annotations

import contextlib
import json
import threading
from pathlib import Path
from typing import Any

Fields = dict[str, Any]

STATUSES = ("passed", "failed", "unfinished", "skipped")
MOST_OUTPUT = 6000
# The figures that the console shows.
HEADLINES = (
    *("description", "ns", "us", "step_us", "gb_per_s", "tflop_per_s", "tokens_per_s"),
    *("prefill_tokens_per_s", "decode_tokens_per_s", "read_bytes_per_s", "worst_error"),
    *("differing", "best", "value", "target", "met"),
)


def say(text: str) -> None:
    # Losing the console is no reason to stop measuring.
    with contextlib.suppress(OSError):
        print(text, flush=True)


def shorten(lines: list[str]) -> str:
    """The first fault is usually at the start of a program's output, and its verdict at the end."""
    text = "\n".join(lines)
    if len(text) <= MOST_OUTPUT:
        return text
    return f"{text[: MOST_OUTPUT // 2]}\n[...]\n{text[-MOST_OUTPUT // 2 :]}"


def describe(line: Fields) -> str:
    figures = [
        f"{key}={line[key]:.5g}" if isinstance(line[key], float) else f"{key}={line[key]}"
        for key in HEADLINES
        if line.get(key) is not None
    ]
    figures += [
        f"\n{'':13}{one['us']:10.2f} us  {one['name']}" for one in line.get("candidates", [])
    ]
    reason = [line["reason"]] if "reason" in line else []
    return " ".join([f"{line['status']:10} {line['stage']}/{line['case']}", *reason, *figures])


class Results:
    """Appends to the folder's file. Any thread may add a line."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.path = folder / "results.jsonl"
        self.added: list[Fields] = []
        self._file = self.path.open("ab", buffering=0)
        self._lock = threading.Lock()

    def add(self, line: Fields) -> None:
        # One write and no buffer, so that a line is in the file as soon as it is known.
        with self._lock:
            self._file.write(json.dumps(line).encode() + b"\n")
            self.added.append(line)
            say(describe(line))

    def latest(self) -> dict[str, Fields]:
        """By STAGE/CASE, the last line of any run into this folder, if the case passed."""
        lines = {}
        for text in self.path.read_text().splitlines():
            # SIGKILL can cut a write short.
            with contextlib.suppress(ValueError):
                line = json.loads(text)
                lines[f"{line['stage']}/{line['case']}"] = line
        return {name: line for name, line in lines.items() if line["status"] == "passed"}

    def summarize(self) -> None:
        """It comes last, for those who see only the end of the console."""
        say("")
        for line in [line for line in self.added if line["status"] == "failed"][:20]:
            say(describe(line))
        for stage in dict.fromkeys(line["stage"] for line in self.added):
            statuses = [line["status"] for line in self.added if line["stage"] == stage]
            counts = [f"{statuses.count(one)} {one}" for one in STATUSES if one in statuses]
            say(f"{stage:12} {', '.join(counts)}")
        say(f"The results are in {self.path}")

    def all_well(self) -> bool:
        return all(line["status"] in ("passed", "skipped") for line in self.added)
