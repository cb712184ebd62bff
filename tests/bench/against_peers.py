"""Runs bitsift, llama.cpp and ik_llama.cpp in turns on the CPU, and prints the ratios of speeds.

Each round also measures the machine's limits. The exit status is 1 if a target is missed. The
targets assume each peer's best flags, such as -rtr for ik_llama.cpp.
"""

import argparse
import json
import re
import shlex
import statistics
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

FORMATS = {"int4": "q4_0.gguf", "int8": "q8_0.gguf"}
PEERS = ("llama.cpp", "ik_llama.cpp")
# A decode that reads no more than the peer, at this share of the limit, meets its target too.
AT_THE_LIMIT = 0.95


@dataclass(frozen=True)
class Work:
    prompt_tokens: int
    new_tokens: int  # 0 for prefill
    streams: int
    targets: tuple[float, float]  # against each peer


WORKS = {
    "prefill": Work(512, 0, 1, (2.0, 1.2)),
    "decode": Work(16, 64, 1, (1.3, 1.1)),
    "16-streams": Work(16, 16, 16, (2.0, 1.3)),
    "4096-context": Work(4096, 32, 1, (1.3, 1.1)),
}
# For a Llama's prefill, each format has a higher target against ik_llama.cpp.
PREFILL_OVER_IK = {"int4": 2.0, "int8": 1.5}
# Against either peer, for the shapes that are no Llama.
OTHER_TARGETS = {"prefill": 1.3, "decode": 1.1, "16-streams": 1.1, "4096-context": 1.1}


@dataclass(frozen=True)
class Shape:
    """The sizes of a Llama model."""

    config: dict[str, Any]

    def layer_weights(self) -> int:
        hidden = self.config["hidden_size"]
        widths = 2 * hidden + 2 * self.key_width() + 3 * self.config["intermediate_size"]
        return int(self.config["num_hidden_layers"] * hidden * widths)

    def key_width(self) -> int:
        head_size = self.config["hidden_size"] // self.config["num_attention_heads"]
        return int(head_size * self.config["num_key_value_heads"])

    def cache_bytes(self, work: Work) -> int:
        """Of the 16-bit keys and values that an average step reads."""
        positions = work.streams * (work.prompt_tokens + work.new_tokens // 2)
        return int(positions * self.config["num_hidden_layers"] * self.key_width() * 2 * 2)

    def operations(self, work: Work) -> int:
        """Of a token's products with weights. Prefill needs the head only once."""
        head = self.config["vocab_size"] * self.config["hidden_size"] if work.new_tokens else 0
        return int(2 * (self.layer_weights() + head))


@dataclass
class Row:
    shape: Path
    ggufs: Path
    format: str
    work: str
    # Tokens a second and shares of the limits, for each round.
    ours: list[float] = field(default_factory=list)
    peers: dict[str, list[float]] = field(default_factory=dict)
    read_shares: list[float] = field(default_factory=list)
    arithmetic_shares: list[float] = field(default_factory=list)
    limits: list[dict[str, float]] = field(default_factory=list)
    weight_bytes: int = 0  # that a decode step of ours reads

    def gguf(self) -> Path:
        return self.ggufs / FORMATS[self.format]

    def config(self) -> dict[str, Any]:
        return dict(json.loads((self.shape / "config.json").read_bytes()))

    def is_llama(self) -> bool:
        return bool(self.config()["model_type"] == "llama")

    def model_flags(self) -> list[object]:
        """`--quantize` cannot give gpt-oss's experts a format of their own, so it runs the GGUF."""
        if self.config()["model_type"] == "gpt_oss":
            return [self.gguf()]
        return [self.shape, "--random-weights", "--quantize", self.format]

    def name(self) -> str:
        return f"{self.shape.name}, `{self.format}`, {self.work}"


def run(*command: object, with_log: bool = False) -> str:
    words = [str(word) for word in command]
    try:
        done = subprocess.run(words, capture_output=True, text=True, errors="replace")
    except OSError as error:
        sys.exit(f"cannot run {words[0]}: {error.strerror}")
    if done.returncode != 0:
        sys.exit(f"{done.stderr[-2000:]}\nfailed: {shlex.join(words)}")
    return done.stdout + done.stderr if with_log else done.stdout


def time_bitsift(flags: argparse.Namespace, row: Row) -> float:
    work = WORKS[row.work]
    only = ["--decode-only"] if work.new_tokens else []
    report = json.loads(
        run(
            *(flags.build / "bitsift", "bench", *row.model_flags(), "--json"),
            *("--device", "cpu", "--threads", flags.threads),
            *("--prompt-tokens", work.prompt_tokens, "--new-tokens", work.new_tokens or 1),
            *("--streams", work.streams, "--repeat", 1, *only),
        )
    )
    row.weight_bytes = report["decode_weight_bytes_per_step"]
    return float(report["decode_tokens_per_s" if work.new_tokens else "prefill_tokens_per_s"])


def time_peer(command: list[str], threads: int, row: Row) -> float:
    """As ours, a short run is timed after one like it. A long prompt is its own warm-up."""
    work = WORKS[row.work]
    runs = 1 if work.prompt_tokens > 512 else 2
    context = work.streams * (work.prompt_tokens + 256)
    log = run(
        *(*command, "-m", row.gguf(), "-t", threads, "-tb", threads, "-c", context),
        *("-npp", work.prompt_tokens, "-ntg", work.new_tokens or 1),
        *("-npl", ",".join([str(work.streams)] * runs)),
        with_log=True,
    )
    table = re.findall(r"\|(?: *[\d.]+ *\|){10}", log)
    if len(table) != runs:
        sys.exit(f"{log[-2000:]}\n{command[0]} did not print llama-batched-bench's table")
    cells = table[-1].strip("|").split("|")
    return float(cells[7 if work.new_tokens else 5])


def measure(flags: argparse.Namespace, peers: dict[str, list[str]], row: Row) -> None:
    work = WORKS[row.work]
    shape = Shape(row.config())
    speed = time_bitsift(flags, row)
    step_bytes = row.weight_bytes + (shape.cache_bytes(work) if row.is_llama() else 0)
    program = flags.build / "tests/bench/machine_limits"
    limits = json.loads(run(program, flags.threads, max(step_bytes // 10**6, 1)))
    row.ours.append(speed)
    row.limits.append(limits)
    if work.new_tokens and row.is_llama():
        row.read_shares.append(speed / work.streams * step_bytes / limits["read_bytes_per_s"])
    if limits["int8_operations_per_s"] and row.is_llama():
        operations = speed * shape.operations(work)
        row.arithmetic_shares.append(operations / limits["int8_operations_per_s"])
    for name, command in peers.items():
        row.peers.setdefault(name, []).append(time_peer(command, flags.threads, row))


def compare(row: Row, peer: str) -> tuple[str, bool]:
    """The cell of the table, and whether the target is met."""
    target = (
        WORKS[row.work].targets[PEERS.index(peer)] if row.is_llama() else OTHER_TARGETS[row.work]
    )
    if row.is_llama() and (row.work, peer) == ("prefill", "ik_llama.cpp"):
        target = max(target, PREFILL_OVER_IK[row.format])
    ratios = [ours / theirs for ours, theirs in zip(row.ours, row.peers[peer], strict=True)]
    ratio = statistics.median(ratios)
    cell = (
        f"{statistics.median(row.peers[peer]):,.1f}: "
        f"{ratio:.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    )
    if ratio >= target:
        return cell, True
    at_the_limit = row.read_shares and statistics.median(row.read_shares) >= AT_THE_LIMIT
    if at_the_limit and row.weight_bytes <= row.gguf().stat().st_size:
        return f"{cell}, at the read limit", True
    return f"{cell}, **under {target}**", False


def print_tables(rows: list[Row], peers: list[str]) -> bool:
    def percent(shares: list[float]) -> str:
        return f"{statistics.median(shares):.0%}" if shares else ""

    def line(*cells: str) -> None:
        print("| " + " | ".join(cells) + " |")

    def heading(*cells: str) -> None:
        line(*cells)
        print("|---" * len(cells) + "|")

    met = True
    heading("Work", "bitsift", *(f"{peer}: ratio (range)" for peer in peers), "Read", "Arithmetic")
    for row in rows:
        cells = [compare(row, peer) for peer in peers]
        met &= all(good for _, good in cells)
        speeds = (f"{statistics.median(row.ours):,.1f}", *(cell for cell, _ in cells))
        line(row.name(), *speeds, percent(row.read_shares), percent(row.arithmetic_shares))

    print()
    heading("Work", "Our weights, MB a step", "The peers' file, MB", "Read, GB/s", "int8 GOP/s")
    for row in rows:
        limits = (
            statistics.median(limits[key] for limits in row.limits) / 1e9
            for key in ("read_bytes_per_s", "int8_operations_per_s")
        )
        sizes = (row.weight_bytes / 1e6, row.gguf().stat().st_size / 1e6)
        line(row.name(), *(f"{value:,.1f}" for value in (*sizes, *limits)))
    return met


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model",
        nargs=2,
        type=Path,
        action="append",
        required=True,
        metavar=("SHAPE", "GGUFS"),
        help="a folder with a config.json, and one with q4_0.gguf and q8_0.gguf",
    )
    for peer in PEERS:
        parser.add_argument(
            "--" + re.sub("[._]", "-", peer),
            dest=peer,
            type=shlex.split,
            metavar="COMMAND",
            help=f"the path of {peer}'s llama-batched-bench, and any flags for it",
        )
    parser.add_argument("--build", type=Path, default=Path("build"), help="ours (default: build)")
    parser.add_argument("--threads", type=int, default=2, help="(default: 2)")
    parser.add_argument("--rounds", type=int, default=5, help="(default: 5)")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--works", nargs="+", choices=WORKS, default=list(WORKS))
    flags = parser.parse_args()
    if not any(getattr(flags, peer) for peer in PEERS):
        parser.error("give at least one peer")
    if flags.rounds < 1:
        parser.error("--rounds must be at least 1")
    for shape, ggufs in flags.model:
        for path in (shape / "config.json", *(ggufs / FORMATS[name] for name in flags.formats)):
            if not path.is_file():
                parser.error(f"there is no file {path}")
    return flags


def main() -> int:
    flags = parse_flags()
    peers = {peer: getattr(flags, peer) for peer in PEERS if getattr(flags, peer)}
    rows = [
        Row(shape, ggufs, name, work)
        for shape, ggufs in flags.model
        for name in flags.formats
        for work in flags.works
    ]
    for number in range(1, flags.rounds + 1):
        for row in rows:
            measure(flags, peers, row)
            speeds = ", ".join(f"{runs[-1]:.1f}" for runs in (row.ours, *row.peers.values()))
            print(f"round {number}: {row.name()}: {speeds}", file=sys.stderr, flush=True)
    for peer, command in peers.items():
        print(f"{peer}: {shlex.join(command)}", end="\n\n")
    return 0 if print_tables(rows, list(peers)) else 1


if __name__ == "__main__":
    sys.exit(main())
