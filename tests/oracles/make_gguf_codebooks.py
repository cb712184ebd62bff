"""Writes codebooks.h, the grids of GGUF's IQ1, IQ2 and IQ3 types, from the `gguf` package."""

import textwrap
from pathlib import Path

from gguf import quants

OUTPUT = Path(__file__).parents[2] / "server/checkpoint/gguf/types/codebooks.h"
CODEBOOKS = {
    "kIq1Codebook": quants.IQ1_S,
    "kIq2XxsCodebook": quants.IQ2_XXS,
    "kIq2XsCodebook": quants.IQ2_XS,
    "kIq2SCodebook": quants.IQ2_S,
    "kIq3XxsCodebook": quants.IQ3_XXS,
    "kIq3SCodebook": quants.IQ3_S,
}

HEADER = """\
// Made by tests/oracles/make_gguf_codebooks.py. These grids define the IQ types of llama.cpp, by
// Iwan Kawrakow and the ggml authors (MIT license).
//
// An entry is a run of weights, in equal fields from its low bit. A field is the rank of its weight
// among the type's values.
#pragma once

#include <array>
#include <cstdint>

namespace bitsift::checkpoint::blocks {{

// clang-format off

{tables}
// clang-format on

}}  // namespace bitsift::checkpoint::blocks
"""


def format_codebook(name: str, runs: list[list[float]]) -> str:
    values = sorted({value for run in runs for value in run})
    bits = 16 // len(runs[0])
    entries = [sum(values.index(value) << bits * i for i, value in enumerate(run)) for run in runs]
    lines = textwrap.fill(" ".join(f"0x{entry:04X}," for entry in entries), 96)
    return (
        f"// Runs of {len(runs[0])}, of the values {', '.join(f'{x:g}' for x in values)}.\n"
        f"inline constexpr std::array<uint16_t, {len(entries)}> {name} = {{\n"
        f"{textwrap.indent(lines, '    ')}\n}};\n"
    )


def main() -> None:
    tables = []
    for name, kind in CODEBOOKS.items():
        kind.init_grid()
        tables.append(format_codebook(name, kind.grid.reshape(kind.grid_shape).tolist()))
    OUTPUT.write_text(HEADER.format(tables="\n".join(tables)))


if __name__ == "__main__":
    main()
