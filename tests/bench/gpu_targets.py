"""Measures the speed targets of docs/cuda.md on the first GPU, and says which are met.

python tests/bench/gpu_targets.py BITSIFT KERNEL_BENCH SHAPE [--rehearse]

SHAPE is the folder of Llama-3-8B's config.json. A rehearsal takes small sizes, for a simulator, and
its figures mean nothing. A missed target is no failure of the script.
"""

import argparse
import importlib.util
import json
import re
import subprocess
from collections import defaultdict
from typing import Any

# By tokens: how many times as fast as cuBLASLt in bf16 a layer's products should be.
PRODUCT_TARGETS = {1: 3.0, 8: 3.0, 16: 3.0, 17: 1.0, 64: 1.0, 65: 1.0, 128: 1.0}
PRODUCT_TARGETS |= {129: 0.75, 256: 0.75, 512: 0.75, 1024: 0.75, 4096: 0.9}
BYTE_TARGETS = {256: 1.2, 1024: 1.2, 4096: 1.2}
LAYER_SHAPES = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))
ROTATED_BYTES = 160 << 20


def run(*command: str) -> Any:
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def show(work: str, value: float, target: float) -> None:
    verdict = "met" if value >= target else "MISSED"
    print(f"{work:58} {value:10.2f}  target {target:g}: {verdict}", flush=True)


class Kernels:
    def __init__(self, program: str, rehearse: bool) -> None:
        pace = "--once" if rehearse else "--benchmark_min_time=0.05"
        self.command = [program, "--device=cuda", "--benchmark_format=json", pace]
        self.model = "smollm2_135m" if rehearse else "llama3_8b"
        self.most_tokens = 256 if rehearse else max(PRODUCT_TARGETS)

    def time(self, pattern: str, *flags: str) -> list[dict[str, Any]]:
        return list(run(*self.command, f"--benchmark_filter={pattern}", *flags)["benchmarks"])

    def layer_times(self, form: str, targets: dict[int, float], *flags: str) -> dict[int, float]:
        """Microseconds for a layer's four products, by tokens."""
        batches = "|".join(str(tokens) for tokens in targets if tokens <= self.most_tokens)
        times: dict[int, float] = defaultdict(float)
        for case in self.time(f"linear/{self.model}_.*_{form}_({batches})x", *flags):
            times[int(re.findall(r"_(\d+)x", case["name"])[0])] += case["real_time"]
        return times


def torch_layer_time(tokens: int) -> float:
    """The same for PyTorch's int4 kernel, from a graph, so that Python does not count."""
    import torch

    total = 0.0
    for rows, columns in LAYER_SHAPES:
        codes = torch.randint(256, (rows, columns // 2), dtype=torch.uint8, device="cuda")
        packed = torch._convert_weight_to_int4pack(codes, 8)
        terms = torch.rand(columns // 128, rows, 2, dtype=torch.bfloat16, device="cuda")
        copies = [
            (packed.clone(), terms.clone()) for _ in range(ROTATED_BYTES // codes.numel() + 1)
        ]
        inputs = torch.randn(tokens, columns, dtype=torch.bfloat16, device="cuda")
        torch._weight_int4pack_mm(inputs, packed, 128, terms)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for weights, scales in copies:
                torch._weight_int4pack_mm(inputs, weights, 128, scales)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()
        start.record()
        for _ in range(20):
            graph.replay()
        end.record()
        end.synchronize()
        total += 1000 * start.elapsed_time(end) / (20 * len(copies))
    return total


def check_model(program: str, shape: str, rehearse: bool) -> None:
    def bench(streams: int, prompt: int, *flags: str) -> Any:
        prompt, new, repeat = (4, 4, 1) if rehearse else (prompt, 128, 2)
        sizes = f"--streams {streams} --prompt-tokens {prompt} --new-tokens {new} --repeat {repeat}"
        weights = "--device cuda --random-weights --quantize int4g128"
        return run(program, "bench", shape, "--json", *weights.split(), *sizes.split(), *flags)

    show("decoding one stream, tokens a second", bench(1, 128)["decode_tokens_per_s"], 450)
    many = bench(64, 128)
    show("decoding 64 streams, tokens a second", many["decode_tokens_per_s"], 10_000)
    for sizes, usual in (((64, 128), many), ((1, 8000), bench(1, 8000))):
        steady = bench(*sizes, "--deterministic")
        for phase in ("prefill", "decode"):
            share = steady[f"{phase}_tokens_per_s"] / usual[f"{phase}_tokens_per_s"]
            print(f"--deterministic keeps {share:.2f} of {phase} at {sizes[0]} x {sizes[1]} tokens")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("bitsift", "kernel_bench", "shape"):
        parser.add_argument(name)
    parser.add_argument("--rehearse", action="store_true")
    arguments = parser.parse_args()
    check_model(arguments.bitsift, arguments.shape, arguments.rehearse)

    kernels = Kernels(arguments.kernel_bench, arguments.rehearse)
    baseline = kernels.layer_times("cublaslt_bf16", PRODUCT_TARGETS)
    ours = kernels.layer_times("int4g128", PRODUCT_TARGETS)
    for tokens, time in ours.items():
        work = f"int4g128, {tokens} tokens, against cuBLASLt"
        show(work, baseline[tokens] / time, PRODUCT_TARGETS[tokens])
    for kind in ("int8", "fp8"):
        flag = f"--activations={kind}"
        try:
            times = kernels.layer_times("int4g128", BYTE_TARGETS, flag)
        except subprocess.CalledProcessError:
            print(f"{kind} activations: not measured, for the reason above")
            continue
        for tokens, time in times.items():
            work = f"int4g128 with {kind} activations, {tokens} tokens, against cuBLASLt"
            show(work, baseline[tokens] / time, BYTE_TARGETS[tokens])
    (case,) = kernels.time(f"dequantize/{kernels.model}")
    show("dequantizing fp8 to bf16, TB/s read and written", case["GB/s"] / 1000, 2.6)

    if arguments.rehearse or importlib.util.find_spec("torch") is None:
        print("against PyTorch: not measured, as that needs it and a real GPU")
        return
    for tokens in (1, 8, 16):
        work = f"int4g128, {tokens} tokens, against _weight_int4pack_mm"
        show(work, torch_layer_time(tokens) / ours[tokens], 1)


if __name__ == "__main__":
    main()
