"""What scripts/bundle packed, and what it needs of this machine."""

from __future__ import annotations

import importlib.util
import os
import shutil
from pathlib import Path

ROOT = Path(__file__).absolute().parents[1]
GPU_BENCH = ROOT / "bin/gpu_bench"
BITSIFT = ROOT / "bin/bitsift"
MACHINE_LIMITS = ROOT / "bin/machine_limits"
TESTS = ROOT / "tests"
SHAPES = ROOT / "shapes"
FIXTURES = ROOT / "fixtures"


def unpack() -> None:
    """Every time, as a newer archive may have been unpacked over this one."""
    shutil.unpack_archive(ROOT / "programs.tar.xz", ROOT)


def version() -> str:
    return (ROOT / "VERSION").read_text().strip()


def toolkits() -> list[Path]:
    beside_nvcc = [Path(nvcc).resolve().parents[1] for nvcc in [shutil.which("nvcc")] if nvcc]
    home = Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda")
    return [*beside_nvcc, home, *Path("/usr/local").glob("cuda-13*")]


def find_tool(name: str) -> str | None:
    """A program of the CUDA toolkit, which need not be on the PATH."""
    folders = [toolkit / "bin" for toolkit in toolkits()]
    folders += Path("/opt/nvidia/nsight-compute").glob("*")
    return shutil.which(name, path=os.pathsep.join([*os.get_exec_path(), *map(str, folders)]))


def program_environment() -> dict[str, str]:
    """Adds this machine's CUDA libraries. Our programs find the bundled ones by their RPATH, so
    a profiler or a sanitizer that starts them keeps its own."""
    folders = [toolkit / part for toolkit in toolkits() for part in ("lib64", "extras/CUPTI/lib64")]
    if wheels := importlib.util.find_spec("nvidia"):
        folders += [Path(path) / "cu13/lib" for path in wheels.submodule_search_locations or []]
    paths = [os.environ.get("LD_LIBRARY_PATH", ""), *(str(f) for f in folders if f.is_dir())]
    return {
        **os.environ,
        "LD_LIBRARY_PATH": os.pathsep.join(dict.fromkeys(filter(None, paths))),
        "BITSIFT_FIXTURES": str(FIXTURES),
        "BITSIFT_REQUIRE_GPU": "1",
        "HF_HUB_OFFLINE": "1",
    }
