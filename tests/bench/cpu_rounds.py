"""What the scripts share that run `bitsift bench` on one shape's random weights, in rounds."""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any


def parse_flags(parser: argparse.ArgumentParser) -> argparse.Namespace:
    parser.add_argument("shape", type=Path, help="a folder with a config.json")
    parser.add_argument("--build", type=Path, default=Path("build"), help="(default: build)")
    parser.add_argument("--threads", type=int, default=2, help="(default: 2)")
    parser.add_argument("--rounds", type=int, default=5, help="(default: 5)")
    flags = parser.parse_args()
    if flags.rounds < 1:
        parser.error("--rounds must be at least 1")
    return flags


def bench_decoding(flags: argparse.Namespace, *more: object) -> dict[str, Any]:
    command = (
        *(flags.build / "bitsift", "bench", flags.shape, "--random-weights", "--json"),
        *("--device", "cpu", "--threads", flags.threads, "--decode-only", "--repeat", 3, *more),
    )
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(done.stderr)
    return dict(json.loads(done.stdout))


def median_and_range(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"
