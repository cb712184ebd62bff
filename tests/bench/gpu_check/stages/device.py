"""Opens the GPU, and says what machine this is. Every run starts with it."""

from __future__ import annotations

import platform
import re
import time
from pathlib import Path

from gpu_check import bundle
from gpu_check.running import cores, gpu_bench, run_command
from gpu_check.visit import Case, Visit

QUERY = "name,driver_version,clocks.max.sm,clocks.max.memory,power.limit,memory.used"


def run(visit: Visit) -> None:
    visit.stage = "device"
    case = Case("open", {"kind": "device", "gpu": visit.gpu()}, seconds=60)
    found = run_command(visit, case, gpu_bench(visit, [case])).json()
    if "description" in found:
        visit.device = found
    smi = run_command(
        visit, Case("", seconds=5), ["nvidia-smi", f"--query-gpu={QUERY}", "--format=csv"]
    )
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    machine = {
        "version": bundle.version(),
        "time": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
        "system": platform.platform(),
        "processor": processor and processor[1],
        "cores": cores(),
        "nvidia_smi": smi.lines,
    }
    visit.record(case, found | machine)
