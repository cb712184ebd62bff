"""Choosing a token from a large vocabulary."""

from collections import Counter

from gpu_counts.profile import Figure, Report, profile, total_of

LLAMA3_LOGITS = 128256
# The warp instructions of the busiest block, over all the kernels that choose one token.
BUSIEST = 30_000
# Settings that need one pass over the logits, or two, must stay well under that.
SETTINGS = {
    "greedy": 4_000,
    "forced": 4_000,
    "temperature": 9_000,
    "min_p": 9_000,
    "top_k": BUSIEST,
    "top_p": BUSIEST,
    "everything": BUSIEST,
    "tied": BUSIEST,
    "flat": BUSIEST,
    "equal": BUSIEST,
}
ONE_ROW = {
    **{
        f"sample/{model}_{settings}": limit
        for model in ("llama3", "qwen3")
        for settings, limit in SETTINGS.items()
    },
    "shortlist/llama3_20": BUSIEST,
    "shortlist/qwen3_flat": BUSIEST,
    "shortlist/qwen3_equal": BUSIEST,
    "logprobs/qwen3_20": 4_000,
}
# The warp instructions of all blocks, for each 32 logits of a batch.
BATCHES = {"sample/llama3_greedy_64": 16, "sample/llama3_everything_64": 95}


def of_operation(program: str, case: str) -> Counter[str]:
    """Every kernel of a case, but the one that fills its history."""
    return total_of(profile(program, f"{case}/"), "^(?!.*RecordTokens)")


def selective_head(program: str) -> Report:
    """Llama-3-8B's head, with 64 of its columns, and then with 2,048 of its rows."""
    kernels = profile(program, "selective/llama3_rows/")
    total = total_of(kernels, "Rescore")
    leaders = total_of(kernels, "RescoreLeaders")
    yield (
        "selective/llama3_rows",
        [
            Figure("local bytes", total["local_bytes"], 0),
            Figure("busiest", total["busiest_block_instructions"], 4_000),
            Figure("leaders' sectors/logits", leaders["sector_bytes"] / (4 * LLAMA3_LOGITS), 0.1),
        ],
    )
    leaders = total_of(profile(program, "selective/llama3_columns/"), "RescoreLeaders")
    yield (
        "selective/llama3_columns",
        [Figure("leaders' busiest warp", leaders["busiest_warp_instructions"], 700)],
    )


def figures(program: str) -> Report:
    for case, limit in ONE_ROW.items():
        total = of_operation(program, case)
        yield (
            case,
            [
                Figure("local bytes", total["local_bytes"], 0),
                Figure("launches", total["launches"], 1),
                Figure("busiest", total["busiest_block_instructions"], limit),
            ],
        )
    for case, limit in BATCHES.items():
        issued = of_operation(program, case)["warp_instructions"]
        yield case, [Figure("issued/32 logits", issued / (64 * LLAMA3_LOGITS / 32), limit)]
    yield from selective_head(program)
