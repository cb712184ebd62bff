"""Attention, at the sizes of published models."""

from collections import Counter

from gpu_counts.profile import MULTIPROCESSORS, Figure, Report, count, profile, total_of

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

# Steps with a context of 32,768 beside a prompt chunk, and that context's tiles of queries. All
# have heads of 128 in f16, so they run the same decode kernel.
MIXED_STEPS = {
    "llama3_8b_mixed": 8,
    "llama3_8b_crowded": 8,
    "qwen3_30b_mixed": 4,
    "qwen3_30b_crowded": 4,
    "one_kv_head_short_run": 2,
    "one_kv_head_large_group": 2,
}
MMA_FLOPS = 2 * 16 * 8 * 16
# For 16 queries and a page of one head of 128: the scores, the values, and the sum of the weights.
PAGE_MMAS = 16 + 16 + 1


def pages_read(counts: Counter[str]) -> float:
    return counts["matrix_flops"] / (PAGE_MMAS * MMA_FLOPS)


def busiest_share(counts: Counter[str]) -> float:
    return counts["busiest_block_instructions"] / counts["warp_instructions"]


def decode_blocks(program: str) -> Report:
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


def decode_rows(program: str) -> Report:
    total = count(program, "/llama3_8b_decode_8192", "Attention|KvWrite|MergeSplitKv")
    cache_bytes = 8192 * 2 * 8 * 128 * 2
    # A block with work leaves the sums of four queries. The output and the new token take the rest.
    working = (total["distinct_bytes_written"] - (64 << 10)) // (4 * (128 + 2) * 4)
    # Both contexts fill the same blocks, so they differ only in turns of the loop over pages. An
    # empty cache never raises a peak, so no turn is cheaper than these.
    shorter = count(program, "/llama3_8b_decode_4608", "DecodeAttention")
    page_instructions = (total["warp_instructions"] - shorter["warp_instructions"]) / (
        pages_read(total) - pages_read(shorter)
    )
    yield (
        "attention at 8,192",
        [
            Figure("requested/cache", total["requested_bytes"] / cache_bytes, 1.1),
            Figure("blocks/multiprocessors", working / MULTIPROCESSORS, 1, is_floor=True),
            Figure("blocks over the shorter's", abs(total["blocks"] - shorter["blocks"]), 0),
            Figure("instructions/page", page_instructions, 220),
            Figure("chain", total["load_chain"], 1),
        ],
    )
    for case, tiles in MIXED_STEPS.items():
        decode = count(program, f"/{case}_32768", "DecodeAttention")
        # A bound from above: it takes all of the busiest warp's instructions for work on pages.
        most_pages = decode["busiest_warp_instructions"] / page_instructions
        yield (
            case,
            [
                Figure("most pages of a warp", most_pages, 32),
                Figure("decoded/context", pages_read(decode) / (2048 * tiles), 1, is_floor=True),
            ],
        )


def other_long_contexts(program: str) -> Report:
    """Beside a chunk. A block that walked one of them would have most of the instructions."""
    kernels = profile(program, "/one_kv_head_long_run_32768")
    prefill = total_of(kernels, "PrefillAttention")
    mmas = prefill["matrix_flops"] / MMA_FLOPS
    yield (
        "prefill at 32,768",
        [
            Figure("busiest block's share", busiest_share(prefill), 0.02),
            Figure("instructions/mma", prefill["warp_instructions"] / mmas, 5),
            Figure("wavefronts/mma", prefill["shared_wavefronts"] / mmas, 1.7),
            Figure(
                "banks", prefill["shared_wavefronts"] / prefill["shared_wavefronts_ideal"], 1.01
            ),
            Figure("local bytes", total_of(kernels, "")["local_bytes"], 0),
        ],
    )
    for case in ("attention/one_kv_head_f32_8192", "latent/four_heads_mixed_8192"):
        share = busiest_share(count(program, case, "Attention"))
        yield case, [Figure("busiest block's share", share, 0.1)]


def figures(program: str) -> Report:
    yield from decode_blocks(program)
    yield from decode_rows(program)
    yield from other_long_contexts(program)
