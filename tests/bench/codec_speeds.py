"""Decodes one shape in every weight format, in turns, and prints how fast each reads its bytes.

The exit status is 1 if a format reads at under half of int4's rate.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path

BASELINE = "int4"
FORMATS = (
    *(BASELINE, "int2", "int3", "int5", "int6", "int8", "int4+4", "iq4", "fp4", "nf4", "bnbfp4"),
    *("fp6", "fp8", "fp8e5m2", "fp12", "f16", "bf16"),
)
LEAST_SHARE = 0.5


def decode(flags: argparse.Namespace, name: str) -> tuple[float, float]:
    """Tokens a second and bytes a second. The head has the format too, so it hides nothing."""
    command = (
        *(flags.build / "bitsift", "bench", flags.shape, "--random-weights", "--json"),
        *("--device", "cpu", "--threads", flags.threads, "--quantize", name),
        *("--quantize-head", name, "--full-head", "--decode-only", "--prompt-tokens", 16),
        *("--new-tokens", 16, "--repeat", 3),
    )
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(done.stderr)
    report = json.loads(done.stdout)
    speed = report["decode_tokens_per_s"]
    return speed, speed * report["decode_weight_bytes_per_step"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", type=Path, help="a folder with a config.json")
    parser.add_argument("--build", type=Path, default=Path("build"), help="(default: build)")
    parser.add_argument("--threads", type=int, default=2, help="(default: 2)")
    parser.add_argument("--rounds", type=int, default=5, help="(default: 5)")
    flags = parser.parse_args()
    if flags.rounds < 1:
        parser.error("--rounds must be at least 1")
    rounds = [{name: decode(flags, name) for name in FORMATS} for _ in range(flags.rounds)]

    print(f"| Format | Tokens/s | GB/s | Share of `{BASELINE}`'s bytes/s (range) |")
    print("|---|---|---|---|")
    met = True
    for name in FORMATS:
        tokens, read = (statistics.median(run[name][i] for run in rounds) for i in (0, 1))
        shares = [run[name][1] / run[BASELINE][1] for run in rounds]
        share = statistics.median(shares)
        met &= share >= LEAST_SHARE
        spread = f"{min(shares):.2f} to {max(shares):.2f}"
        print(f"| `{name}` | {tokens:.1f} | {read / 1e9:.1f} | {share:.2f} ({spread}) |")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
