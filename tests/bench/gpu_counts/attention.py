"""Attention, at the sizes of published models."""

from gpu_counts.profile import MULTIPROCESSORS, Figure, Report, count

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


def figures(program: str) -> Report:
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
