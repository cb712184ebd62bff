"""Decodes one shape in every weight format, in turns, and prints how fast each reads its bytes.

The exit status is 1 if a format reads at under half of int4's rate.
"""

import argparse
import statistics
import sys

from cpu_rounds import bench_decoding, median_and_range, parse_flags

BASELINE = "int4"
FORMATS = (
    *(BASELINE, "int2", "int3", "int5", "int6", "int8", "int4+4", "iq4", "fp4", "nf4", "bnbfp4"),
    *("fp6", "fp8", "fp8e5m2", "fp12", "f16", "bf16"),
)
LEAST_SHARE = 0.5


def decode(flags: argparse.Namespace, name: str) -> tuple[float, float]:
    """Tokens a second and bytes a second. The head has the format too, so it hides nothing."""
    formats = ("--quantize", name, "--quantize-head", name, "--full-head")
    report = bench_decoding(flags, *formats, "--prompt-tokens", 16, "--new-tokens", 16)
    speed = report["decode_tokens_per_s"]
    return speed, speed * report["decode_weight_bytes_per_step"]


def main() -> int:
    flags = parse_flags(argparse.ArgumentParser(description=__doc__))
    rounds = [{name: decode(flags, name) for name in FORMATS} for _ in range(flags.rounds)]

    print(f"| Format | Tokens/s | GB/s | Share of `{BASELINE}`'s bytes/s (range) |")
    print("|---|---|---|---|")
    met = True
    for name in FORMATS:
        tokens, read = (statistics.median(run[name][i] for run in rounds) for i in (0, 1))
        shares = [run[name][1] / run[BASELINE][1] for run in rounds]
        met &= statistics.median(shares) >= LEAST_SHARE
        print(f"| `{name}` | {tokens:.1f} | {read / 1e9:.1f} | {median_and_range(shares)} |")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
