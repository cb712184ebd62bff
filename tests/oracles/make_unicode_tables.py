"""Writes the tokenizer's unicode_tables.h, by asking `tokenizers` about every character.

Needs Python 3.11, whose Unicode 14 is that of PCRE2 10.42.
"""

import sys
import unicodedata
from pathlib import Path

from tokenizers import Regex, normalizers

OUTPUT = Path(__file__).parents[2] / "server/text/tokenizer/components/unicode_tables.h"
CHARACTERS = [chr(code) for code in range(0x110000) if not 0xD800 <= code < 0xE000]
CATEGORIES = "Lu Ll Lt Lm Lo Mn Mc Me Nd Nl No Pc Pd Ps Pe Pi Pf Po Sm Sc Sk So Zs Cf"
MONGOLIAN_VOWEL_SEPARATOR = 0x180E

HEADER = """\
// Made by tests/oracles/make_unicode_tables.py.
#pragma once

namespace bitsift {{

struct CodeRange {{
  char32_t first;
  char32_t last;
  char32_t stand_in = 0;
}};

// clang-format off

// What PCRE2 10.42 classes otherwise than `tokenizers` does: characters newer than Unicode 14, and
// U+180E, which it takes for a space.
inline constexpr CodeRange kStandIns[] = {{
{stand_ins}}};

// What Unicode 14 normalizes and `tokenizers`, whose tables for this are older, does not.
inline constexpr CodeRange kUnnormalized[] = {{
{unnormalized}}};

// clang-format on

}}  // namespace bitsift
"""


def find_stand_ins() -> dict[int, int]:
    stand_ins = {}
    for category in CATEGORIES.split():
        keep_members = normalizers.Replace(Regex(rf"\P{{{category}}}+"), "")
        members = keep_members.normalize_str("".join(CHARACTERS))
        last_old = {len(c.encode()): c for c in members if unicodedata.category(c) == category}
        for member in members:
            is_new = unicodedata.category(member) != category
            if is_new or ord(member) == MONGOLIAN_VOWEL_SEPARATOR:
                stand_ins[ord(member)] = ord(last_old[len(member.encode())])
    return stand_ins


def find_unnormalized() -> set[int]:
    decompose = normalizers.NFKD()
    codes = set()
    for character in CHARACTERS:
        # Any combining mark changes places with one of these two, whose classes are the extremes.
        probe = f"a\u0345{character}\u0334"
        if decompose.normalize_str(probe) != unicodedata.normalize("NFKD", probe):
            codes.add(ord(character))
            # Nor may its parts be composed.
            codes.update(map(ord, unicodedata.normalize("NFD", character)))
    return codes


def format_ranges(entries: list[list[int]]) -> str:
    """Each entry is a code, and then any values that go with it."""
    ranges: list[list[int]] = []
    for code, *values in sorted(entries):
        if ranges and ranges[-1][1:] == [code - 1, *values]:
            ranges[-1][1] = code
        else:
            ranges.append([code, code, *values])
    cells = ["{" + ", ".join(f"0x{code:05X}" for code in entry) + "}," for entry in ranges]
    return "".join("    " + " ".join(cells[i : i + 3]) + "\n" for i in range(0, len(cells), 3))


def main() -> None:
    if unicodedata.unidata_version != "14.0.0":
        sys.exit(f"expected Python with Unicode 14.0.0, got {unicodedata.unidata_version}")
    OUTPUT.write_text(
        HEADER.format(
            stand_ins=format_ranges([list(entry) for entry in find_stand_ins().items()]),
            unnormalized=format_ranges([[code] for code in find_unnormalized()]),
        )
    )


if __name__ == "__main__":
    main()
