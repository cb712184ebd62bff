"""Measures what a JSON Schema costs its own reply, and the replies beside it, on a running server.

Free and guided runs take turns. A new schema has no mask cached; a known one has.
"""

import argparse
import json
import statistics
import time
import urllib.request
import uuid
from concurrent.futures import ThreadPoolExecutor

TOKENS = 128
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "city": {"type": "string", "maxLength": 30},
        "role": {"enum": ["student", "teacher", "retired"]},
    },
    "required": ["name", "age", "city", "role"],
    "additionalProperties": False,
}


def guided(title: str) -> dict[str, object]:
    """It has too many items to end early, and the title tells the cache's entries apart."""
    schema = {"title": title, "type": "array", "items": PERSON, "minItems": 20}
    return {"structured_outputs": {"json": schema}}


def seconds(url: str, fields: dict[str, object]) -> float:
    body = {"prompt": "Some people, as JSON:\n", "max_tokens": TOKENS, "temperature": 0, **fields}
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    start = time.perf_counter()
    with direct.open(f"{url}/v1/completions", json.dumps(body).encode()) as response:
        assert json.load(response)["usage"]["completion_tokens"] == TOKENS
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--rounds", type=int, default=15)
    flags = parser.parse_args()
    free: dict[str, object] = {"ignore_eos": True}

    def alone(fields: dict[str, object]) -> float:
        return seconds(flags.url, fields)

    def three_others(fields: dict[str, object]) -> float:
        with ThreadPoolExecutor(4) as pool:
            return statistics.mean(list(pool.map(alone, [fields, free, free, free]))[1:])

    alone(guided("known"))
    for measure in (alone, three_others):
        known, new = [], []
        for _ in range(flags.rounds):
            before, base, after = map(measure, (guided("known"), free, guided(uuid.uuid4().hex)))
            known.append(base / before)
            new.append(base / after)
        for kind, ratios in (("known", known), ("new", new)):
            low, median, high = statistics.quantiles(ratios)
            print(f"{measure.__name__}, {kind}: {median:.2f} of free speed ({low:.2f}-{high:.2f})")


if __name__ == "__main__":
    main()
