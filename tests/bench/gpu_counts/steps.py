"""Whole steps of one layer of Llama-3-8B or Qwen3-30B-A3B, as the server runs them."""

import json
import tempfile
from collections import Counter
from pathlib import Path

from gpu_counts.profile import MULTIPROCESSORS, Figure, Report, profile_command, total_of

SHAPES = Path(__file__).parents[1] / "shapes"
FORMATS = ("int4g128", "int4g128_zero", "q4_k", "nvfp4", "block_fp8")
# The head's matrix is the only one of int4+4.
LAYER_GEMMS = r"Gemm<(?!.*BothPlanesDecoder)"
# Those of a step that are not its layers': the tokens, the embedding, the head and sampling.
OUTER_KERNELS = 4
# Of the distinct bytes. Each block reads the token's whole input, which is faster than sharing it.
MOST_REQUESTED = 1.3

Kernels = dict[str, Counter[str]]


def step(
    program: str,
    shape: str,
    runs: list[tuple[int, int, int]],
    form: str = FORMATS[0],
    multiprocessors: int = MULTIPROCESSORS,
    **changes: int,
) -> Kernels:
    """`runs` are (sequences, position, tokens of each), and `changes` are to config.json."""
    config = json.loads((SHAPES / shape / "config.json").read_text())
    config |= {"num_hidden_layers": 1, "vocab_size": 1024, **changes}
    context = max(position + length for _, position, length in runs)
    config["max_position_embeddings"] = context
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(config))
        model = {
            "folder": folder,
            "format": form,
            "context": context,
            "max_batch": sum(count for count, _, _ in runs),
            "step_tokens": sum(count * length for count, _, length in runs),
            "kv_cache_mb": 512,
            "full_head": True,
            "self_check": False,
        }
        case = {"kind": "one_step", "model": model, "gpu": {}, "runs": runs, "sampling": {}}
        (Path(folder) / "cases").write_text(json.dumps(case))
        command = [str(Path(program).parent / "gpu_bench/gpu_bench"), f"{folder}/cases"]
        kernels = profile_command(command, PTXSIM_SMS=str(multiprocessors))
    return {name: counts for name, counts in kernels.items() if "Repack" not in name}


def decode_figures(kernels: Kernels, most_kernels: int) -> list[Figure]:
    everything = total_of(kernels, "")
    gemms = total_of(kernels, LAYER_GEMMS)
    return [
        Figure("kernels", everything["launches"] - OUTER_KERNELS, most_kernels),
        Figure("local bytes", everything["local_bytes"], 0),
        Figure("chain/GEMM", gemms["load_chain"] / gemms["launches"], 1.6),
    ]


def dense_decode(program: str) -> Report:
    for form in FORMATS:
        kernels = step(program, "llama3-8b", [(1, 127, 1)], form)
        gemms = total_of(kernels, LAYER_GEMMS)
        # As if the GEMMs' bytes were spread evenly over the multiprocessors.
        busiest = gemms["busiest_block_instructions"] * MULTIPROCESSORS / gemms["warp_instructions"]
        yield (
            f"llama {form} x 1",
            [
                *decode_figures(kernels, 5),
                Figure(
                    "requested/distinct", gemms["requested_bytes"] / gemms["moved"], MOST_REQUESTED
                ),
                Figure("issue/memory", gemms["issue"] / gemms["memory"], 0.7),
                Figure("busiest/even", busiest, 1.15),
            ],
        )


def mixture_decode(program: str) -> Report:
    """One token has only 16 experts, of their real size. A batch has all 128, but narrow."""
    kernels = step(program, "qwen3-30b-a3b", [(1, 127, 1)], num_experts=16)
    gemms = total_of(kernels, LAYER_GEMMS)
    requested = Figure(
        "requested/distinct", gemms["requested_bytes"] / gemms["moved"], MOST_REQUESTED
    )
    yield "qwen x 1", [*decode_figures(kernels, 6), requested]
    kernels = step(program, "qwen3-30b-a3b", [(16, 127, 1)], moe_intermediate_size=64)
    yield "qwen x 16", decode_figures(kernels, 6)


def prefill(program: str) -> Report:
    """With every width and the GPU cut to a sixteenth, the waves stay, and each pass over the
    activations moves a sixteenth of its bytes. Short prompts keep attention quick."""
    cut, tokens, hidden, inner, keys = 16, 2048, 256, 896, 64
    widths = {"hidden_size": hidden, "intermediate_size": inner, "head_dim": keys}
    heads = {"num_attention_heads": hidden // keys, "num_key_value_heads": 1}
    runs = [(32, 0, tokens // 32)]
    kernels = step(
        program, "llama3-8b", runs, FORMATS[0], MULTIPROCESSORS // cut, **widths, **heads
    )
    passes = total_of(kernels, "Prepare.*Operands|DequantizeSlice|CublasEpilogue")["moved"]
    # What the GEMMs write beyond their outputs is split-K's partial sums, which they read too.
    outputs = tokens * (4 * (3 * hidden + 2 * keys) + (2 + 4 / 32) * inner)
    partial = max(total_of(kernels, LAYER_GEMMS)["distinct_bytes_written"] - outputs, 0)
    yield "llama x 2,048", [Figure("GB in extra passes", cut * (passes + 2 * partial) / 1e9, 0.3)]


def figures(program: str) -> Report:
    yield from dense_decode(program)
    yield from mixture_decode(program)
    yield from prefill(program)
