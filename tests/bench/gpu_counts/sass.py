"""The machine code, in which the assembler may have undone what the source asks for."""

import importlib.metadata
import os
import re
import subprocess
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from gpu_counts.profile import Figure, Report

ARCHITECTURE = "sm_90a"
# The decoders of the small-batch kernel, as their names are mangled: the codec, the size of a
# group, and the numbers of the ScaleType and the Shift.
PLAIN = ("Int4", 32, 0, 0)
DOWNLOADED = {"AWQ": ("Int4", 32, 0, 1), "Q4_K": ("Int4", 32, 4, 2), "NVFP4": ("Fp4", 16, 3, 0)}
BLOCK_FP8, PLAIN_FP8 = ("Fp8", 32, 2, 0), ("Fp8", 32, 0, 0)


def cuobjdump(*arguments: str) -> str:
    """It finds nvdisasm on the PATH, and both come in NVIDIA's Python packages."""
    folders = [
        str(Path(file.locate()).parent)
        for tool in ("cuobjdump", "nvdisasm")
        for file in importlib.metadata.files(f"nvidia-cuda-{tool}") or []
        if file.name == tool
    ]
    environment = os.environ | {"PATH": os.pathsep.join(folders)}
    command = ["cuobjdump", *arguments]
    return subprocess.run(
        command, env=environment, check=True, capture_output=True, text=True
    ).stdout


@cache
def stacks(program: str) -> list[tuple[str, int]]:
    """Each kernel's name and bytes of stack, for every architecture of the build."""
    usage = cuobjdump("--dump-resource-usage", program)
    return [
        (name, int(size)) for name, size in re.findall(r"Function (\S+):\s+.*STACK:(\d+)", usage)
    ]


class Kernel:
    """The one whose mangled name matches a pattern."""

    def __init__(self, program: str, pattern: str) -> None:
        (name,) = {name for name, _ in stacks(program) if re.search(pattern, name)}
        listing = cuobjdump(
            "--dump-sass", "--gpu-architecture", ARCHITECTURE, "--function", name, program
        )
        self.addresses: list[int] = []
        self.code: list[str] = []
        for address, instruction in re.findall(r"/\*([0-9a-f]{4,5})\*/\s+(.*?);", listing):
            self.addresses.append(int(address, 16))
            self.code.append(instruction)

    def loops(self) -> Iterator[list[str]]:
        for end, instruction in enumerate(self.code):
            target = re.search(r"BRA .*0x([0-9a-f]+)", instruction)
            if target and (start := self.addresses.index(int(target[1], 16))) < end:
                yield self.code[start : end + 1]

    def main_loop(self) -> list[str]:
        """The shortest with matrix instructions. Plain scales have another, for groups of 32."""
        return min((loop for loop in self.loops() if count(loop, "MMA")), key=len)

    def early_constant_loads(self) -> int:
        """The assembler may lift a load of read-only data above the wait for earlier kernels."""
        wait = next(i for i, instruction in enumerate(self.code) if "ACQBULK" in instruction)
        return count(self.code[:wait], r"LDG.*CONSTANT")


def count(code: list[str], pattern: str) -> int:
    return sum(re.search(pattern, instruction) is not None for instruction in code)


def longest_run(code: list[str], wanted: str, breaks: str) -> int:
    runs = re.split(f"(?m)^.*(?:{breaks}).*", "\n".join(code))
    return max(count(run.splitlines(), wanted) for run in runs)


def stored(codec: str, group: int, scales: int, shift: int) -> str:
    return rf"Stored.*{codec}DecoderELi{group}E.*ScaleTypeE{scales}E.*ShiftE{shift}EEE"


def small_batch(program: str, decoder: tuple[str, int, int, int], tokens: int = 8) -> Kernel:
    return Kernel(program, f"SmallBatchGemm.*{stored(*decoder)}.*TilingILi{tokens}E")


def gemm_figures(program: str) -> Report:
    plain = small_batch(program, PLAIN)
    step = len(plain.main_loop())
    yield (
        "small batch, int4",
        [
            Figure("instructions a step", step, 160),
            Figure(
                "input loads in a row",
                longest_run(plain.code, r"LDG\.E\.128", r"\bST"),
                8,
                is_floor=True,
            ),
            Figure("early constant loads", plain.early_constant_loads(), 0),
        ],
    )
    # One whose number is in a register reserves all 16, and then only one block fits on sm_120.
    barriers = count(small_batch(program, PLAIN, 16).main_loop(), r"BAR\.SYNC\S* R")
    yield "small batch, int4 x 16", [Figure("barriers named by a register", barriers, 0)]
    for name, decoder in DOWNLOADED.items():
        ratio = len(small_batch(program, decoder).main_loop()) / step
        yield f"small batch, {name}", [Figure("step/int4's", ratio, 1.25)]
    block, fp8 = (len(small_batch(program, one).main_loop()) for one in (BLOCK_FP8, PLAIN_FP8))
    yield "small batch, block FP8", [Figure("step/fp8's", block / fp8, 1.25)]
    for tokens, most in ((64, 215), (256, 275)):
        loop = Kernel(program, f"HopperGemm.*{stored(*PLAIN)}Li{tokens}E").main_loop()
        yield (
            f"Hopper, int4 x {tokens}",
            [
                Figure("instructions a step", len(loop), most),
                # If the assembler serializes the products, each has a wait for all.
                Figure("waits for all", count(loop, r"WARPGROUP\.DEPBAR.*0x0"), 0),
                Figure("products", count(loop, "HGMMA"), tokens / 8, is_floor=True),
            ],
        )


def attention_figures(program: str) -> Report:
    """For heads of 128 in f16."""
    decode = Kernel(program, "DecodeAttention.*DecodeLayoutILi4E6__half")
    pages = decode.main_loop()
    yield (
        "decode attention",
        [
            Figure("instructions a page", len(pages), 400),
            Figure("copies in a row", longest_run(pages, "LDGSTS", "HMMA"), 16, is_floor=True),
            Figure(
                "merge loads in a row",
                longest_run(decode.code, r"LDG\.", r"\bST|BAR"),
                20,
                is_floor=True,
            ),
        ],
    )
    keys = Kernel(program, "PrefillAttention.*PrefillLayoutILi4EE").main_loop()
    yield "prefill attention", [Figure("instructions/HMMA", len(keys) / count(keys, "HMMA"), 8.5)]


def figures(program: str) -> Report:
    kernels = stacks(program)
    with_stack = [name for name, size in kernels if size > 0]
    yield (
        "all kernels",
        [
            Figure("listed", len(kernels), 300, is_floor=True),
            Figure(" ".join(["with a stack", *with_stack]), len(with_stack), 0),
        ],
    )
    yield from gemm_figures(program)
    yield from attention_figures(program)
