"""One list of launches, as Nsight Compute counts them on a GPU and as ptxsim does."""

from __future__ import annotations

import contextlib
import csv
import io
import json
import lzma
import re
import tarfile
from collections.abc import Iterator
from pathlib import Path

from gpu_check import bundle
from gpu_check.cases import GREEDY, LLAMA, QWEN, TOP_P, ZERO_POINT_FORMAT, Layer, Operations, layers
from gpu_check.results import Fields, shorten
from gpu_check.running import Command, cores, gpu_bench, run_command, why_unusable
from gpu_check.visit import Case, Visit

SECTIONS = (
    *("SpeedOfLight", "MemoryWorkloadAnalysis", "WarpStateStats", "SchedulerStats"),
    *("Occupancy", "LaunchStats"),
)
# Each with the nearest of ptxsim's counts.
METRICS = {
    "smsp__inst_executed.sum": "warp_instructions",
    "dram__bytes_read.sum": "distinct_bytes_read",
    "dram__bytes_write.sum": "distinct_bytes_written",
    "lts__t_bytes.sum": "sector_bytes",
}
# What is brought home from a borrowed machine may be limited to 16 MiB a file.
MOST_ARCHIVE_BYTES = 15 << 20


def launches(visit: Visit, llama: Layer, qwen: Layer) -> Iterator[Case]:
    """About 30 kernels. The first five cases also get counters for each instruction."""
    once = Operations(visit.gpu(["graphs"]), 0)
    for case in (
        once.product(llama, "up", 1),
        once.product(llama, "down", 1),
        once.product(llama, "up", 64),
        once.attention(llama, [(1, 8191, 1)]),
        once.attention(llama, [(1, 0, 512)]),
    ):
        yield Case(case.name, case.spec | {"source_counters": True})
    yield once.product(llama, "qkv", 1)
    yield once.product(llama, "out", 1)
    yield once.product(llama, "up", 1, ZERO_POINT_FORMAT)
    yield once.product(llama, "down", 8)
    yield once.product(llama, "up", 16)
    yield once.product(llama, "down", 64)
    yield once.product(llama, "qkv", 128)
    yield once.attention(llama, [(64, 255, 1)])
    yield once.experts(qwen, 1)
    yield once.experts(qwen, 64)
    yield once.sample(llama, 1, GREEDY)
    yield once.sample(llama, 1, TOP_P)
    yield once.product(llama, "out", 256, kernel="cublas")


def collecting_flags(report: Path, source_counters: bool = False) -> Command:
    sections = [*SECTIONS, "SourceCounters"] if source_counters else SECTIONS
    return [
        *("--clock-control", "none", "--profile-from-start", "off", "--metrics", ",".join(METRICS)),
        *(f"--section={section}" for section in sections),
        *("--force-overwrite", "--export", report),
    ]


def parse_raw_page(lines: list[str]) -> list[Fields]:
    """A row of names, one of units, and then one for each kernel."""

    def number(text: str) -> float | str:
        with contextlib.suppress(ValueError):
            return float(json.loads(text.replace(",", "")))
        return text

    names, _, *rows = csv.reader(line for line in lines if line.startswith('"'))
    return [
        {
            name: number(text) if "__" in name else text
            for name, text in zip(names, row)
            if not name.startswith("device__")
        }
        for row in rows
    ]


def keep(archive: Path, name: str, contents: bytes) -> bool:
    """Appends a compressed file, if there is room."""
    packed = lzma.compress(contents, preset=1)
    if len(packed) + (archive.stat().st_size if archive.exists() else 0) > MOST_ARCHIVE_BYTES:
        return False
    member = tarfile.TarInfo(f"{name}.xz")
    member.size = len(packed)
    with tarfile.open(archive, "a") as tar:
        tar.addfile(member, io.BytesIO(packed))
    return True


def profile(visit: Visit, case: Case) -> Fields:
    ncu = str(bundle.find_tool("ncu"))
    stem = case.name.replace("/", "_")
    report = visit.scratch / f"{stem}.ncu-rep"
    flags = collecting_flags(report, "source_counters" in case.spec)
    collected = run_command(visit, case, [ncu, *flags, *gpu_bench(visit, [case])])
    if collected.failure or not report.exists():
        return collected.failure or {"error": "no report", "output": shorten(collected.lines)}
    # The report comes first, as all the rest can be had from it at home.
    kept = keep(visit.results.folder / "reports.tar", report.name, report.read_bytes())
    reading = ["--import", str(report), "--csv", "--page", "raw", "--print-units", "base"]
    raw = run_command(visit, case, [ncu, *reading])
    if raw.failure:
        return raw.failure | {"report_kept": kept}
    keep(visit.results.folder / "tables.tar", f"{stem}.csv", "\n".join(raw.lines).encode())
    return {"report_kept": kept, "kernels": parse_raw_page(raw.lines)}


def run(visit: Visit) -> None:
    cases = visit.chosen(launches(visit, *layers(visit)))
    if not cases:
        return
    if unusable := why_unusable(visit, "ncu", collecting_flags(visit.scratch / "empty.ncu-rep")):
        return visit.record(Case("all"), unusable)
    visit.run_each(cases, lambda case: profile(visit, case))


def ratios(profiled: list[Fields], counted: list[Fields]) -> Fields:
    def total(kernels: list[Fields], key: str) -> float:
        return sum(kernel[key] for kernel in kernels if isinstance(kernel.get(key), (int, float)))

    return {
        metric: total(profiled, metric) / total(counted, count)
        for metric, count in METRICS.items()
        if total(counted, count)
    }


def count(visit: Visit, case: Case) -> Fields:
    counts = visit.scratch / f"{case.name.replace('/', '_')}.counts"
    environment = visit.environment | {"PTXSIM_PROFILE": str(counts), "PTXSIM_RACES": "0"}
    if failure := run_command(visit, case, gpu_bench(visit, [case]), environment).failure:
        return failure
    kernels = map(json.loads, counts.read_text().splitlines())
    # These two only make a case's data.
    counted = [k for k in kernels if not re.search("Repack|RecordTokens", k["kernel"])]
    profiled = visit.results.latest().get(f"profile/{case.name}")
    if profiled is None or "simulated" in profiled:
        return {"kernels": counted}
    return {"kernels": counted, "gpu_over_ptxsim": ratios(profiled["kernels"], counted)}


def run_counts(visit: Visit) -> None:
    """At full size, so that each case pairs with the one of its name from a GPU."""
    if not visit.simulated:
        return visit.record(Case("all"), {"skipped": "these counts come from ptxsim"})
    visit.run_each(launches(visit, LLAMA, QWEN), lambda case: count(visit, case), lanes=cores())
