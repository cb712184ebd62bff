"""Compares the decoding speed of running OpenAI-compatible servers on real text, in turns.

Usage: speculation.py NAME=URL NAME=URL..., such as off=http://127.0.0.1:8000. Ratios are to the
first. No prompt is sent twice, so a server gains nothing from remembering its replies.
"""

import argparse
import json
import statistics
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
QUESTIONS = (
    "Why do we have seasons?",
    "Give me some advice for my first job interview.",
    "What is the difference between a process and a thread?",
    "Write a short story about a lighthouse keeper.",
    "How do I make a good tomato soup?",
    "Explain inflation to a ten-year-old.",
    "What should I see on a weekend in Lisbon?",
)
# A file, the first of the lines that are shown, and a name in them.
EDITS = (
    ("tests/bench/decode_in_turns.py", "def tokens_a_second", "request"),
    ("server/engine/cache/page_pool.cc", "PageId PagePool::Allocate", "page"),
    ("server/model/run/plan_builder.cc", "int32_t PlanBuilder::Pool::Take", "freed"),
    ("tests/e2e/harness.py", "def run(", "result"),
    ("server/model/heads/scan_policy.cc", "bool ScanPolicy::ShouldScan", "history"),
    ("scripts/setup", "install_packages()", "missing"),
    ("server/engine/cache/prefix_tree.cc", "NodeId PrefixTree::Allocate", "node"),
)
PAGES = ("memory", "security", "serving", "monitoring", "deployment", "devices", "loadtest")
PEOPLE = ("a baker", "a pilot", "a nurse", "a violinist", "a farmer", "a judge", "a diver")
FIELDS = {
    "first_name": {"type": "string"},
    "last_name": {"type": "string"},
    "year_of_birth": {"type": "integer"},
    "city_of_residence": {"type": "string"},
    "years_of_experience": {"type": "integer"},
    "is_self_employed": {"type": "boolean"},
    "favorite_hobbies": {"type": "array", "items": {"type": "string"}, "maxItems": 3},
}


def fields_for(work: str, number: int) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    lap, turn = divmod(number, len(QUESTIONS))
    if work == "chat":
        prompt = QUESTIONS[turn]
    elif work == "random":
        prompt = QUESTIONS[turn]
        fields = {"temperature": 100, "seed": number, "ignore_eos": True}
    elif work == "edit":
        path, start, name = EDITS[turn]
        source = (ROOT / path).read_text()
        code = "\n".join(source[source.index(start) :].splitlines()[:20])
        prompt = f"```\n{code}\n```\n\nRename `{name}` to `item`, and print all the code again."
    elif work == "summary":
        page = (ROOT / f"docs/operators/{PAGES[turn]}.md").read_text()
        prompt = f"{page[:1500]}\n\nSummarize the text above in one paragraph."
    else:
        prompt = f"Invent {PEOPLE[turn]}, and describe that person in JSON."
        schema = {
            "type": "object",
            "properties": FIELDS,
            "required": list(FIELDS),
            "additionalProperties": False,
        }
        fields["response_format"] = {
            "type": "json_schema",
            "json_schema": {"name": "person", "schema": schema},
        }
    prompt = f"{lap}. {prompt}" if lap else prompt
    return fields | {"messages": [{"role": "user", "content": prompt}]}


@dataclass
class Reply:
    text: str
    tokens_a_second: float
    usage: dict[str, Any]


def ask(url: str, fields: dict[str, Any]) -> Reply:
    """The rate is that of the tokens after the first."""
    body = fields | {"stream": True, "stream_options": {"include_usage": True}}
    request = urllib.request.Request(
        f"{url}/v1/chat/completions",
        json.dumps(body).encode(),
        {"Content-Type": "application/json"},
    )
    text = ""
    usage: dict[str, Any] = {}
    start = 0.0
    with urllib.request.urlopen(request) as response:
        for line in response:
            if not line.startswith(b"data: {"):
                continue
            chunk = json.loads(line.removeprefix(b"data: "))
            usage = chunk.get("usage") or usage
            text += "".join(choice["delta"].get("content") or "" for choice in chunk["choices"])
            if text and not start:
                start = time.perf_counter()
    return Reply(text, (usage["completion_tokens"] - 1) / (time.perf_counter() - start), usage)


def describe(own: list[Reply], first: list[Reply], streams: int) -> str:
    def rates(replies: list[Reply]) -> list[float]:
        rounds = (replies[i : i + streams] for i in range(0, len(replies), streams))
        return [sum(reply.tokens_a_second for reply in together) for together in rounds]

    pairs = list(zip(own, first, strict=True))
    ratios = [a / b for a, b in zip(rates(own), rates(first), strict=True)]
    drafts, accepted, tokens = (
        sum(reply.usage.get(key, 0) for reply in own)
        for key in ("draft_tokens", "accepted_draft_tokens", "completion_tokens")
    )
    return (
        f"{statistics.median(rates(own)):.1f} tokens/s, "
        f"{statistics.median(ratios):.2f} times the first "
        f"({min(ratios):.2f} to {max(ratios):.2f}), "
        f"{sum(a.text == b.text for a, b in pairs)} of {len(own)} replies as the first's, "
        f"{tokens} tokens" + (f", {accepted} of {drafts} guesses accepted" if drafts else "")
    )


def main() -> None:
    works = ["chat", "edit", "summary", "json"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("servers", nargs="+", metavar="NAME=URL")
    parser.add_argument("--works", nargs="+", choices=[*works, "random"], default=works)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--streams", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--json", type=Path, help="Also write every rate and reply here")
    flags = parser.parse_args()
    urls = dict(server.split("=", 1) for server in flags.servers)
    settings = {"max_tokens": flags.tokens, "temperature": flags.temperature, "seed": 1}
    record: dict[str, Any] = {}
    for work in flags.works:
        replies: dict[str, list[Reply]] = {name: [] for name in urls}
        for turn in range(flags.rounds):
            numbers = range(turn * flags.streams, (turn + 1) * flags.streams)
            requests = [settings | fields_for(work, number) for number in numbers]
            for name in list(urls)[:: 1 if turn % 2 == 0 else -1]:
                with ThreadPoolExecutor(flags.streams) as pool:
                    replies[name] += pool.map(partial(ask, urls[name]), requests)
        for name, own in replies.items():
            first = next(iter(replies.values()))
            print(f"{work}, {name}: {describe(own, first, flags.streams)}", flush=True)
        record[work] = {name: list(map(vars, own)) for name, own in replies.items()}
    if flags.json:
        flags.json.write_text(json.dumps(record, indent=1))


if __name__ == "__main__":
    main()
