"""Times steps of a few tokens on the CPU, in turns, and prints each one's cost in single steps.

A step has one token of each stream, and samples for all, as one that verifies a draft does. The
exit status is 1 if a step of four tokens costs more than 1.3.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path

TARGET_TOKENS = 4
TARGET_COST = 1.3


def step_seconds(flags: argparse.Namespace, tokens: int) -> float:
    command = (
        *(flags.build / "bitsift", "bench", flags.shape, "--random-weights", "--json"),
        *("--device", "cpu", "--threads", flags.threads, "--quantize", flags.format),
        *("--decode-only", "--streams", tokens, "--prompt-tokens", 1),
        *("--new-tokens", 8, "--repeat", 3),
    )
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(done.stderr)
    return tokens / float(json.loads(done.stdout)["decode_tokens_per_s"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", type=Path, help="a folder with a config.json")
    parser.add_argument("--format", default="int4", help="(default: int4)")
    parser.add_argument("--tokens", type=int, nargs="+", default=[2, 4, 8, 16])
    parser.add_argument("--build", type=Path, default=Path("build"), help="(default: build)")
    parser.add_argument("--threads", type=int, default=2, help="(default: 2)")
    parser.add_argument("--rounds", type=int, default=5, help="(default: 5)")
    flags = parser.parse_args()
    if flags.rounds < 1:
        parser.error("--rounds must be at least 1")
    counts = sorted({1, *flags.tokens})
    rounds = [{count: step_seconds(flags, count) for count in counts} for _ in range(flags.rounds)]

    print("| Tokens | ms | Single steps (range) |")
    print("|---|---|---|")
    met = True
    for count in counts:
        milliseconds = 1000 * statistics.median(run[count] for run in rounds)
        costs = [run[count] / run[1] for run in rounds]
        cost = statistics.median(costs)
        met &= count != TARGET_TOKENS or cost <= TARGET_COST
        spread = f"{min(costs):.2f} to {max(costs):.2f}"
        print(f"| {count} | {milliseconds:.1f} | {cost:.2f} ({spread}) |")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
