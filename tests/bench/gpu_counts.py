"""Counts what the GPU kernels do on layers of real sizes, and fails if a count is past its limit.

ptxsim/run python tests/bench/gpu_counts.py KERNEL_BENCH [MATRIX...]

The matrices are Llama-3-8B's qkv, out, up and down; all by default. A bound is the least time that
one resource of an H100 would allow, as in ptxsim's own report. It is no measurement.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

MULTIPROCESSORS, CLOCK, BYTES_A_SECOND, FLOPS = 132, 1.755e9, 3.0e12, 8.0e14
SKIPPED = 77
# Rows, columns, and the floats of a token that are read and written.
MATRICES = {
    "qkv": (6144, 4096, 4096 + 6144),
    "out": (4096, 4096, 4096 + 2 * 4096),
    "up": (28672, 4096, 4096 + 14336),
    "down": (4096, 14336, 14336 + 2 * 4096),
}
# Bits and group size.
FORMATS = {"int4g128": (4, 128), "int8g32": (8, 32), "fp8g128": (8, 128)}

# The floats that a sequence's decode step must move: its state each way, the weights, and the
# token's rows.
STATE_FLOATS = {
    "convolution/qwen3_5": (2 * 3 + 4 + 2) * 8192,
    "convolution/lfm2": (2 * 2 + 3 + 4) * 2048,
    "recurrence/qwen3_5": 2 * 32 * 128 * 128 + 2 * (16 + 32) * 128,
    "recurrence/nemotron3": 2 * 64 * 128 * 64 + 2 * (8 * 128 + 64 * 64),
}

# For a decode step at 8,192 tokens: the f16 elements that a token has in the cache, the weights
# that the operation itself reads, and those of the block's projections.
ATTENTION_BLOCKS = {
    "attention/qwen3_5_35b": (2 * 2 * 256, 0, 2048 * (3 * 4096 + 1024)),
    "attention/gemma4_31b": (2 * 4 * 512, 0, 5376 * (2 * 16384 + 2048)),
    "attention/gpt_oss": (2 * 8 * 64, 0, 2880 * (2 * 4096 + 1024)),
    "latent/deepseek_v3": (576, 128 * 256 * 512, 7168 * (1536 + 576 + 16384) + 1536 * 24576),
    "latent/glm4_7_flash": (576, 20 * 448 * 512, 2048 * (768 + 576 + 5120) + 768 * 5120),
    "latent/mistral_small4": (320, 32 * 192 * 256, 4096 * (1024 + 320 + 4096) + 1024 * 4096),
}


@dataclass
class Figure:
    name: str
    value: float
    limit: float
    is_floor: bool = False

    def holds(self) -> bool:
        return self.value >= self.limit if self.is_floor else self.value <= self.limit

    def __str__(self) -> str:
        return f"{self.name} {self.value:.3f}" + ("" if self.holds() else f" (LIMIT {self.limit})")


def count(program: str, case: str, kernels: str) -> Counter[str]:
    """Adds up the kernels of one run. Bounds are in microseconds."""
    with tempfile.TemporaryDirectory() as folder:
        profile = Path(folder) / "profile"
        settings = {"PTXSIM_PROFILE": str(profile), "PTXSIM_ARCH": "90", "PTXSIM_RACES": "0"}
        command = [program, "--device=cuda", "--once", f"--benchmark_filter={case}"]
        subprocess.run(command, env=os.environ | settings, check=True, capture_output=True)
        launched = [json.loads(line) for line in profile.read_text().splitlines()]
    total: Counter[str] = Counter()
    for kernel in launched:
        name = kernel.pop("kernel")
        if not re.search(kernels, name):
            continue
        busy = min(MULTIPROCESSORS, kernel["blocks"])
        moved = kernel["distinct_bytes_read"] + kernel["distinct_bytes_written"]
        # ptxsim leaves out what the bulk copies write to shared memory and wgmma reads: with blocks
        # of 128 rows, one wavefront and two for each 16,384 operations.
        unseen = 3 * kernel["matrix_flops"] / 16384 if "HopperGemm" in name else 0
        total.update(
            kernel
            | {
                "moved": moved,
                "memory": 1e6 * moved / BYTES_A_SECOND,
                "issue": 1e6 * kernel["warp_instructions"] / (4 * busy * CLOCK),
                "shared": 1e6 * (kernel["shared_wavefronts"] + unseen) / (busy * CLOCK),
                "tensor": 1e6 * kernel["matrix_flops"] / (FLOPS * busy / MULTIPROCESSORS),
            }
        )
    return total


def product_figures(program: str, matrix: str, form: str, tokens: int) -> list[Figure]:
    total = count(program, f"/llama3_8b_{matrix}_{form}_{tokens}x", "Gemm|PrepareOperands")
    figures = [Figure("local bytes", total["local_bytes"], 0)]
    rows, columns, floats = MATRICES[matrix]
    bits, group = FORMATS[form]
    needed = rows * (columns * bits // 8 + 2 * columns // group + 4) + 4 * tokens * floats
    if tokens > 8:
        # Not the bytes that were moved, or waste would raise the limit.
        largest = max(total["tensor"], 1e6 * needed / BYTES_A_SECOND)
        return figures + [
            Figure(f"{bound}/largest", total[bound] / largest, 1) for bound in ("issue", "shared")
        ]
    return figures + [
        Figure("moved/needed", total["moved"] / needed, 1.03),
        Figure("issue/memory", total["issue"] / total["memory"], 0.6),
        Figure("sectors", total["sector_bytes"] / total["requested_bytes"], 1.05),
        Figure("banks", total["shared_wavefronts"] / total["shared_wavefronts_ideal"], 1.05),
    ]


def state_figures(program: str) -> Iterator[tuple[str, list[Figure]]]:
    for case, floats in STATE_FLOATS.items():
        total = count(program, f"{case}_decode_1/", "Convolve|Recurrence")
        figures = [
            Figure("local bytes", total["local_bytes"], 0),
            Figure("moved/needed", total["moved"] / (4 * floats), 1.1),
        ]
        if case.startswith("recurrence"):
            figures += [
                # Each warp asks for the query and the key. A state read twice would add half.
                Figure("sectors/needed", total["sector_bytes"] / (4 * floats), 1.25),
                Figure("issue/memory", total["issue"] / total["memory"], 0.3),
            ]
        yield f"{case} x 1", figures
    for case, operations in {"recurrence/qwen3_5": 4, "recurrence/nemotron3": 3}.items():
        total = count(program, f"{case}_prefill_64/", "RecurrencePrefill")
        # Both have states of 2^19 floats, and an instruction works on 32.
        arithmetic = 64 * operations * 2**19 / 32
        yield (
            f"{case} x 64",
            [
                Figure("local bytes", total["local_bytes"], 0),
                Figure("issued/arithmetic", total["warp_instructions"] / arithmetic, 1.6),
                Figure(
                    "banks", total["shared_wavefronts"] / total["shared_wavefronts_ideal"], 1.05
                ),
                Figure("chain", total["load_chain"], 4),
                Figure(
                    "blocks/multiprocessors", total["blocks"] / MULTIPROCESSORS, 1, is_floor=True
                ),
            ],
        )


def attention_figures(program: str) -> Iterator[tuple[str, list[Figure]]]:
    for case, (elements, own_weights, projections) in ATTENTION_BLOCKS.items():
        total = count(program, f"{case}_decode_8192", "Attention|MergeSplitKv|Prepare|Gemm")
        cache_bytes = 8192 * 2 * elements
        # The operation's weights are int8g32. The projections are counted, and not run, at 4 bits.
        needed = cache_bytes + own_weights * (1 + 2 / 32)
        block_needed = needed + projections / 2
        # One more reading of the cache would add 1. The rest is the parts' queries and sums, and
        # DeepSeek's 128 heads are two blocks that each read the cache.
        most_requested = 4.9 if "deepseek" in case else 1.9
        requested = total["requested_bytes"] - (needed - cache_bytes)
        yield (
            f"{case} x 1",
            [
                Figure("local bytes", total["local_bytes"], 0),
                Figure(
                    "moved/needed", total["moved"] / needed, 1.4 if "deepseek" in case else 1.25
                ),
                Figure("with projections", 1 + (total["moved"] - needed) / block_needed, 1.1),
                Figure("requested/cache", requested / cache_bytes, most_requested),
                Figure("banks", total["shared_wavefronts"] / total["shared_wavefronts_ideal"], 1.2),
            ],
        )


def all_figures(program: str, matrices: list[str]) -> Iterator[tuple[str, list[Figure]]]:
    yield from state_figures(program)
    yield from attention_figures(program)
    for tokens in (1, 8, 128):
        for matrix in matrices:
            for form in FORMATS:
                yield f"{matrix} {form} x {tokens}", product_figures(program, matrix, form, tokens)
    total = count(program, "/llama3_8b_decode_8192", "Attention|KvWrite|MergeSplitKv")
    cache_bytes = 8192 * 2 * 8 * 128 * 2
    # A block with work leaves the sums of four queries. The output and the new token take the rest.
    working = (total["distinct_bytes_written"] - (64 << 10)) // (4 * (128 + 2) * 4)
    yield (
        "attention at 8,192",
        [
            Figure("requested/cache", total["requested_bytes"] / cache_bytes, 1.1),
            Figure("blocks/multiprocessors", working / MULTIPROCESSORS, 1, is_floor=True),
        ],
    )


def main() -> int:
    program, *matrices = sys.argv[1:]
    if "ptxsim" not in os.environ.get("LD_LIBRARY_PATH", ""):
        print("These counts come from ptxsim, which is not in use.")
        return SKIPPED
    missed = False
    for case, figures in all_figures(program, matrices or list(MATRICES)):
        print(f"{case:26}", *figures, sep="  ", flush=True)
        missed |= not all(figure.holds() for figure in figures)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
