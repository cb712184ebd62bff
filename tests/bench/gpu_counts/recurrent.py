"""Convolutions and recurrences, for one sequence."""

from gpu_counts.profile import MULTIPROCESSORS, Figure, Report, count

# The floats that a sequence's decode step must move: its state each way, the weights, and the
# token's rows.
STATE_FLOATS = {
    "convolution/qwen3_5": (2 * 3 + 4 + 2) * 8192,
    "convolution/lfm2": (2 * 2 + 3 + 4) * 2048,
    "recurrence/qwen3_5": 2 * 32 * 128 * 128 + 2 * (16 + 32) * 128,
    "recurrence/nemotron3": 2 * 64 * 128 * 64 + 2 * (8 * 128 + 64 * 64),
}


def figures(program: str) -> Report:
    for case, floats in STATE_FLOATS.items():
        total = count(program, f"{case}_decode_1/", "Convolve|Recurrence")
        found = [
            Figure("local bytes", total["local_bytes"], 0),
            Figure("moved/needed", total["moved"] / (4 * floats), 1.1),
        ]
        if case.startswith("recurrence"):
            found += [
                # Each warp asks for the query and the key. A state read twice would add half.
                Figure("sectors/needed", total["sector_bytes"] / (4 * floats), 1.25),
                Figure("issue/memory", total["issue"] / total["memory"], 0.3),
            ]
        yield f"{case} x 1", found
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
