"""Quantizes one model in several ways, and prints what each loses as a Markdown table.

Arguments after `--` go to every `bitsift quantize`, and must give the texts.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

METHODS = ("round", "smoothquant", "awq", "rotate", "distill", "gptq", "default")
TABLES = {
    "methods": {
        f"`{method}`": [f"--method {method} --quantize {name}" for name in ("int3", "int4", "int8")]
        for method in METHODS
    },
    "smaller": {
        "The original": ["--method none"],
        "W8A8": ["--method int8_sq"],
        "10 layers, only dropped": ["--method none --keep-layers 10 --no-distill"],
        "10 layers, distilled": ["--method none --keep-layers 10"],
        "W8A8 and 10 layers, distilled": ["--method int8_sq --keep-layers 10"],
    },
}


def cell(command: list[str]) -> str:
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(
            [*command, "--output", f"{folder}/model", "--json"], capture_output=True, text=True
        )
    if done.returncode != 0:
        sys.exit(done.stderr)
    report = json.loads(done.stdout)
    if report["kl"] is None:
        sys.exit("nothing was scored: give --calibration or --eval-text after --")
    return f"{report['perplexity']:.2f}, {report['kl']:.4f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=Path("build"), help="(default: build)")
    parser.add_argument("table", choices=TABLES, help="methods: at 3, 4 and 8 bits")
    parser.add_argument("model")
    parser.add_argument("common", nargs="*")
    flags = parser.parse_args()
    start = [str(flags.build / "bitsift"), "quantize", flags.model, *flags.common]
    for name, recipes in TABLES[flags.table].items():
        cells = [cell(start + recipe.split()) for recipe in recipes]
        print("|", " | ".join([name, *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
