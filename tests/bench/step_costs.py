"""Times steps of a few tokens on the CPU, in turns, and prints each one's cost in single steps.

A step has one token of each stream, and samples for all, as one that verifies a draft does. It
costs a little more than that, since each stream has a context of its own to read. The exit
status is 1 if a step of four tokens costs more than 1.3.
"""

import argparse
import statistics
import sys

from cpu_rounds import bench_decoding, median_and_range, parse_flags

TARGET_TOKENS = 4
TARGET_COST = 1.3


def step_seconds(flags: argparse.Namespace, tokens: int) -> float:
    sizes = ("--streams", tokens, "--prompt-tokens", flags.context, "--new-tokens", 8)
    report = bench_decoding(flags, "--quantize", flags.format, *sizes)
    return tokens / float(report["decode_tokens_per_s"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--format", default="int4", help="(default: int4)")
    parser.add_argument("--tokens", type=int, nargs="+", default=[2, 4, 8, 16])
    parser.add_argument("--context", type=int, default=1, help="earlier tokens (default: 1)")
    flags = parse_flags(parser)
    counts = sorted({1, *flags.tokens})
    rounds = [{count: step_seconds(flags, count) for count in counts} for _ in range(flags.rounds)]

    print("| Tokens | ms | Single steps (range) |")
    print("|---|---|---|")
    met = True
    for count in counts:
        milliseconds = 1000 * statistics.median(run[count] for run in rounds)
        costs = [run[count] / run[1] for run in rounds]
        met &= count != TARGET_TOKENS or statistics.median(costs) <= TARGET_COST
        print(f"| {count} | {milliseconds:.1f} | {median_and_range(costs)} |")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
