"""Compares the decoding speed of running servers, in many short turns.

A shared machine's speed drifts over seconds, which whole runs of `bitsift bench` cannot cancel.
Usage: decode_in_turns.py URL URL..., such as http://127.0.0.1:8000. Ratios are to the first.
"""

import argparse
import json
import statistics
import time
import urllib.request

PROMPTS = (
    "The history of the city",
    "def main():",
    "Once upon a time",
    "In physics, energy is",
    "The president said on Monday that",
)


def tokens_a_second(url: str, prompt: str, tokens: int) -> float:
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    request = urllib.request.Request(
        f"{url}/v1/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    start = time.perf_counter()
    with urllib.request.urlopen(request) as response:
        response.read()
    return tokens / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("urls", nargs="+")
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument("--tokens", type=int, default=32)
    flags = parser.parse_args()
    rates: dict[str, list[float]] = {url: [] for url in flags.urls}
    for turn in range(flags.rounds):
        for url in flags.urls[:: 1 if turn % 2 == 0 else -1]:
            rates[url].append(tokens_a_second(url, PROMPTS[turn % len(PROMPTS)], flags.tokens))
    for url, own in rates.items():
        ratios = [a / b for a, b in zip(own, rates[flags.urls[0]], strict=True)]
        low, median, high = statistics.quantiles(ratios)
        print(
            f"{url}: {statistics.median(own):.1f} tokens/s, "
            f"{median:.3f} times the first (quartiles {low:.3f} and {high:.3f})"
        )


if __name__ == "__main__":
    main()
