"""The four GEMMs of a Llama-3-8B layer."""

from gpu_counts.profile import BYTES_A_SECOND, Figure, Report, count

# Rows, columns, and the floats of a token that are read and written.
MATRICES = {
    "qkv": (6144, 4096, 4096 + 6144),
    "out": (4096, 4096, 4096 + 2 * 4096),
    "up": (28672, 4096, 4096 + 14336),
    "down": (4096, 14336, 14336 + 2 * 4096),
}
# A warp of the first two has only eight steps to spread its set-up over.
MOST_ISSUE = {"qkv": 0.8, "out": 0.8, "up": 0.6, "down": 0.6}
# Bits and group size.
FORMATS = {"int4g128": (4, 128), "int8g32": (8, 32), "fp8g128": (8, 128)}


def product_figures(program: str, matrix: str, form: str, tokens: int) -> list[Figure]:
    total = count(program, f"/llama3_8b_{matrix}_{form}_{tokens}x", "Gemm|Prepare.*Operands")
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
        Figure("issue/memory", total["issue"] / total["memory"], MOST_ISSUE[matrix]),
        Figure("sectors", total["sector_bytes"] / total["requested_bytes"], 1.05),
        Figure("banks", total["shared_wavefronts"] / total["shared_wavefronts_ideal"], 1.05),
    ]


def figures(program: str) -> Report:
    for tokens in (1, 8, 128):
        for matrix in MATRICES:
            for form in FORMATS:
                yield f"{matrix} {form} x {tokens}", product_figures(program, matrix, form, tokens)
