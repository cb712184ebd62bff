"""Replays one mixed workload of chats against bitsift and llama-server in turns, on the CPU.

Both serve the same GGUF file. Each run has a new server, so that no cache outlives its round.
Usage: chats_against_llama_server.py MODEL.gguf 'PATH/llama-server [FLAG...]'
"""

import argparse
import json
import shlex
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
CONTEXT = 1024  # of each chat
START_SECONDS = 120
SYSTEM = (
    "You are a helpful assistant. Answer in plain English, give your reasons, and say so when you "
    "are not sure. Prefer a concrete example to a general statement."
)
QUESTIONS = (
    "Why do we have seasons?",
    "Give me some advice for my first job interview.",
    "What is the difference between a process and a thread?",
    "How do I make a good tomato soup?",
    "Explain inflation to a ten-year-old.",
    "What should I see on a weekend in Lisbon?",
)
FOLLOW_UPS = ("Tell me more about that.", "What do people get wrong here?", "Give me an example.")
STORIES = ("a lighthouse keeper", "a lost glove", "the last train of the night")
PAGES = ("memory", "security", "devices")

Report = dict[str, Any]
# A figure's name, and where `loadtest --json` has it.
FIGURES = {
    "New tokens/s": ("tokens_per_s",),
    "First token, p50, ms": ("ttft_ms", "p50"),
    "First token, p90, ms": ("ttft_ms", "p90"),
    "First token of later turns, p50, ms": ("later_ttft_ms", "p50"),
    "Inter-token, p50, ms": ("itl_ms", "p50"),
    "Inter-token, p99, ms": ("itl_ms", "p99"),
    "Longest pause, ms": ("itl_ms", "max"),
}


def chat(questions: list[str], reply_tokens: int) -> dict[str, Any]:
    messages = [{"role": "system", "content": SYSTEM}]
    for question in questions:
        messages += [{"role": "user", "content": question}, {"role": "assistant", "content": ""}]
    return {"messages": messages, "max_tokens": reply_tokens}


def mixed_chats() -> Iterator[dict[str, Any]]:
    """Half are questions with follow-ups, a quarter summaries of a page, and a quarter stories."""
    for i, (story, page) in enumerate(zip(STORIES, PAGES, strict=True)):
        text = (ROOT / f"docs/operators/{page}.md").read_text()[:1500]
        yield chat([QUESTIONS[2 * i], *FOLLOW_UPS[:2]], 48)
        yield chat([f"{text}\n\nSummarize the text above.", FOLLOW_UPS[0]], 32)
        yield chat([QUESTIONS[2 * i + 1], *FOLLOW_UPS], 32)
        yield chat([f"Write a short story about {story}."], 128)


def server_command(flags: argparse.Namespace, name: str, port: int) -> list[object]:
    if name == "bitsift":
        return [
            *(flags.bitsift, "serve", flags.model, "--device", "cpu", "--threads", flags.threads),
            *("--context", CONTEXT, "--speculate", "off"),
            *("--grpc", "127.0.0.1:0", "--http", f"127.0.0.1:{port}"),
        ]
    # Its defaults keep each slot's prompt, and save it to memory when another chat takes the slot.
    program, *own_flags = flags.llama_server
    return [
        *(program, "--model", flags.model, "--threads", flags.threads),
        *("--parallel", flags.concurrency, "--ctx-size", flags.concurrency * CONTEXT),
        *("--host", "127.0.0.1", "--port", port, *own_flags),
    ]


def is_ready(url: str) -> bool:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        direct.open(url, timeout=START_SECONDS).close()
    except OSError:
        return False
    return True


@contextmanager
def serve(flags: argparse.Namespace, name: str, scratch: Path) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    command = [str(word) for word in server_command(flags, name, port)]
    log = scratch / "log"
    with log.open("w") as lines, subprocess.Popen(command, stdout=lines, stderr=lines) as process:
        try:
            limit = time.monotonic() + START_SECONDS
            while not is_ready(url + ("/readyz" if name == "bitsift" else "/health")):
                if process.poll() is not None or time.monotonic() > limit:
                    sys.exit(f"{log.read_text()[-2000:]}\nfailed: {shlex.join(command)}")
                time.sleep(0.1)
            yield url
        finally:
            process.terminate()


def measure(flags: argparse.Namespace, name: str) -> Report:
    with tempfile.TemporaryDirectory() as folder, serve(flags, name, Path(folder)) as url:
        chats = Path(folder, "chats.jsonl")
        chats.write_text("".join(json.dumps(one) + "\n" for one in mixed_chats()))
        command = [
            *(flags.bitsift, "loadtest", "--url", url, "--prompts", chats, "--turns", "all"),
            *("--concurrency", flags.concurrency, "--ignore-eos", "--temperature", 0),
            *("--warmup", 1, "--json"),
        ]
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(f"{done.stdout}{done.stderr}the load on {name} failed")
    report: Report = json.loads(done.stdout)
    if report["rejected"] or report["short_replies"] or report["without_usage"]:
        sys.exit(f"{done.stdout}{name} did not give every reply its full length")
    return report


def figure(report: Any, path: tuple[str, ...]) -> float:
    return figure(report[path[0]], path[1:]) if path else float(report)


def print_table(ours: list[Report], theirs: list[Report]) -> None:
    print("| | bitsift | llama-server | Times as good |\n|---|---|---|---|")
    for name, path in FIGURES.items():
        own, other = ([figure(report, path) for report in side] for side in (ours, theirs))
        ratios = [b / a if name.endswith("ms") else a / b for a, b in zip(own, other, strict=True)]
        print(
            f"| {name} | {statistics.median(own):,.1f} | {statistics.median(other):,.1f} "
            f"| {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) |"
        )
    for key in ("requests", "completion_tokens", "prompt_tokens", "cached_tokens"):
        medians = (statistics.median(report[key] for report in side) for side in (ours, theirs))
        print(f"| `{key}` | {' | '.join(f'{median:,.0f}' for median in medians)} | |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a GGUF file with a chat template")
    parser.add_argument("llama_server", type=shlex.split, help="its path, and any flags for it")
    parser.add_argument("--bitsift", default="build/bitsift", help="(default: build/bitsift)")
    parser.add_argument("--concurrency", type=int, default=4, help="in chats (default: 4)")
    parser.add_argument("--threads", type=int, default=2, help="(default: 2)")
    parser.add_argument("--rounds", type=int, default=5, help="(default: 5)")
    flags = parser.parse_args()
    if flags.rounds < 1:
        parser.error("--rounds must be at least 1")
    reports: dict[str, list[Report]] = {"bitsift": [], "llama-server": []}
    for number in range(flags.rounds):
        for name in sorted(reports, reverse=number % 2 == 1):
            reports[name].append(measure(flags, name))
            speed = reports[name][-1]["tokens_per_s"]
            print(f"round {number + 1}: {name}: {speed:.1f} tokens/s", file=sys.stderr, flush=True)
    print_table(*reports.values())


if __name__ == "__main__":
    main()
