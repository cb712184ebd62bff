"""PyTorch's kernels for the same work, where it is installed."""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Iterator, Sequence

from gpu_check import bundle
from gpu_check.cases import layers, name_of
from gpu_check.running import Command, run_batch, write_specs
from gpu_check.stages.kernels import ATTENTION, BYTE_TOKENS, EXPERT_TOKENS, SMALL_ATTENTION
from gpu_check.visit import Case, Visit


def cases(visit: Visit) -> Iterator[Case]:
    def case(name: str, kind: str, **spec: object) -> Case:
        # ptxsim cannot run PyTorch.
        return Case(name, {"kind": kind, "device": visit.pick("cuda", "cpu"), **spec}, seconds=40)

    llama, qwen = layers(visit)
    for kind, batches in (("int4pack_mm", (1, 8, 16)), ("scaled_mm", BYTE_TOKENS)):
        for matrix, product in llama.products().items():
            shape = {"rows": sum(product["rows"]), "columns": product["columns"]}
            for tokens in visit.pick(batches, (16,)):
                yield case(f"llama_{matrix}/{kind}/{tokens}", kind, tokens=tokens, **shape)
    heads = {"heads": llama.heads, "kv_heads": llama.kv_heads, "head_size": llama.head_size}
    for backend in visit.pick(["flash", "cudnn"], ["flash"]):
        for runs in visit.pick(ATTENTION, SMALL_ATTENTION):
            if len(runs) == 1:
                name = f"llama_attention/{backend}/{name_of(runs)}"
                yield case(name, "sdpa", backend=backend, run=runs[0], **heads)
    for tokens in visit.pick(EXPERT_TOKENS, (4,)):
        shape = {"experts": qwen.experts, "width": qwen.hidden, "size": qwen.inner}
        name = f"qwen_experts/grouped_mm/{tokens}"
        yield case(name, "grouped_mm", tokens=tokens, choices=qwen.choices, **shape)


def run(visit: Visit) -> None:
    chosen = visit.chosen(cases(visit))
    if chosen and importlib.util.find_spec("torch") is None:
        return visit.record(Case("all"), {"skipped": "PyTorch is not installed"})

    def command(pending: Sequence[Case]) -> Command:
        return [
            sys.executable,
            bundle.ROOT / "gpu_check/torch_bench.py",
            write_specs(visit, pending),
        ]

    # PyTorch has CUDA libraries of its own.
    run_batch(visit, chosen, command, environment=os.environ)
