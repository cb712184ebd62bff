"""Times PyTorch's kernels, with a line of output for each line of the file, as gpu_bench does.

python torch_bench.py FILE
"""

from __future__ import annotations

import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

Spec = dict[str, Any]
# Runs the work on a copy of its data, and how many bytes of weights or cache that reads.
Work = tuple[Callable[[], Any], int]

ROTATED_BYTES = 160 << 20
MOST_COPIES = 32
LEAST_RUNS = 32
GROUP_SIZE = 128


def random(spec: Spec, *shape: int) -> Any:
    return torch.randn(*shape, dtype=torch.bfloat16, device=spec["device"])


def int4pack_mm(spec: Spec) -> Work:
    rows, columns, device = spec["rows"], spec["columns"], spec["device"]
    inputs, terms = (
        random(spec, spec["tokens"], columns),
        random(spec, columns // GROUP_SIZE, rows, 2),
    )
    codes = torch.randint(256, (rows, columns // 2), dtype=torch.uint8, device=device)
    multiply = torch._weight_int4pack_mm_for_cpu if device == "cpu" else torch._weight_int4pack_mm
    packed = codes if device == "cpu" else torch._convert_weight_to_int4pack(codes, 8)
    return lambda: multiply(inputs, packed, GROUP_SIZE, terms), codes.nbytes + terms.nbytes


def scaled_mm(spec: Spec) -> Work:
    inputs = random(spec, spec["tokens"], spec["columns"]).to(torch.float8_e4m3fn)
    weights = random(spec, spec["rows"], spec["columns"]).to(torch.float8_e4m3fn).t()
    one = torch.ones((), device=spec["device"])
    return lambda: torch._scaled_mm(
        inputs, weights, one, one, out_dtype=torch.bfloat16
    ), weights.nbytes


def sdpa(spec: Spec) -> Work:
    sequences, position, length = spec["run"]
    queries = random(spec, sequences, spec["heads"], length, spec["head_size"])
    keys = random(spec, sequences, spec["kv_heads"], position + length, spec["head_size"])
    values = torch.randn_like(keys)
    backend = {"flash": SDPBackend.FLASH_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}

    def attend() -> Any:
        with sdpa_kernel(backend[spec["backend"]]):
            return torch.nn.functional.scaled_dot_product_attention(
                queries, keys, values, is_causal=length > 1, enable_gqa=True
            )

    return attend, 2 * keys.nbytes


def grouped_mm(spec: Spec) -> Work:
    """A layer's two products in bf16, on tokens that are already sorted by their experts."""
    experts, width, size = spec["experts"], spec["width"], spec["size"]
    routes = torch.rand(spec["tokens"], experts).topk(spec["choices"]).indices.flatten()
    counts = torch.bincount(routes, minlength=experts)
    ends = counts.cumsum(0).to(spec["device"], torch.int32)
    inputs, hidden = random(spec, len(routes), width), random(spec, len(routes), size)
    up = random(spec, experts, 2 * size, width).transpose(1, 2)
    down = random(spec, experts, width, size).transpose(1, 2)

    def multiply() -> Any:
        return torch._grouped_mm(inputs, up, ends), torch._grouped_mm(hidden, down, ends)

    return multiply, int(counts.count_nonzero()) * (up.nbytes + down.nbytes) // experts


KINDS = {work.__name__: work for work in (int4pack_mm, scaled_mm, sdpa, grouped_mm)}


def measure(spec: Spec) -> Spec:
    """From a graph, so that Python does not count."""
    first, size = KINDS[spec["kind"]](spec)
    if spec["device"] == "cpu":
        start = time.perf_counter()
        first()
        return {"us": 1e6 * (time.perf_counter() - start)}
    count = min(-(-ROTATED_BYTES // size), MOST_COPIES)
    copies = [first, *(KINDS[spec["kind"]](spec)[0] for _ in range(count - 1))]
    runs = copies * -(-LEAST_RUNS // count)
    first()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for run in runs:
            run()
    times = []
    for _ in range(7):
        begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        begin.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(1e3 * begin.elapsed_time(end) / len(runs))
    median = statistics.median(times)
    return {"us": median, "least_us": min(times), "gb_per_s": size / median / 1e3}


def main() -> None:
    for line in Path(sys.argv[1]).read_text().splitlines():
        try:
            result = measure(json.loads(line))
        except (AttributeError, RuntimeError) as error:
            # After a fault on the device this raises too, and the next case gets a new process.
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            result = {"skipped": f"PyTorch cannot run it: {str(error)[:300]}"}
        print(json.dumps(result | {"torch": torch.__version__}), flush=True)


if __name__ == "__main__":
    main()
