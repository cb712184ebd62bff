"""Writes server/text/tokenizer/stand_ins.h, by asking `tokenizers` about every character.

Needs Python 3.11, whose Unicode 14 is that of PCRE2 10.42.
"""

import sys
import unicodedata
from pathlib import Path

from tokenizers import Regex, normalizers

OUTPUT = Path(__file__).parents[2] / "server/text/tokenizer/stand_ins.h"
CATEGORIES = "Lu Ll Lt Lm Lo Mn Mc Me Nd Nl No Pc Pd Ps Pe Pi Pf Po Sm Sc Sk So Zs Cf"
MONGOLIAN_VOWEL_SEPARATOR = 0x180E

HEADER = """\
// Made by tests/oracles/make_stand_ins.py.
#pragma once

namespace bitsift {

// Characters that PCRE2 10.42 classes otherwise than `tokenizers` does: those newer than Unicode 14,
// and U+180E, which it takes for a space. A regular expression sees an old character of the same
// category and length in their place.
struct StandIn {
  char32_t first;
  char32_t last;
  char32_t stand_in;
};

// clang-format off
inline constexpr StandIn kStandIns[] = {
"""
FOOTER = "};\n// clang-format on\n\n}  // namespace bitsift\n"


def find_stand_ins() -> dict[int, int]:
    characters = [chr(code) for code in range(0x110000) if not 0xD800 <= code < 0xE000]
    stand_ins = {}
    for category in CATEGORIES.split():
        keep_members = normalizers.Replace(Regex(rf"\P{{{category}}}+"), "")
        members = keep_members.normalize_str("".join(characters))
        last_old = {len(c.encode()): c for c in members if unicodedata.category(c) == category}
        for member in members:
            is_new = unicodedata.category(member) != category
            if is_new or ord(member) == MONGOLIAN_VOWEL_SEPARATOR:
                stand_ins[ord(member)] = ord(last_old[len(member.encode())])
    return stand_ins


def main() -> None:
    if unicodedata.unidata_version != "14.0.0":
        sys.exit(f"expected Python with Unicode 14.0.0, got {unicodedata.unidata_version}")
    ranges: list[list[int]] = []
    for code, stand_in in sorted(find_stand_ins().items()):
        if ranges and ranges[-1][1:] == [code - 1, stand_in]:
            ranges[-1][1] = code
        else:
            ranges.append([code, code, stand_in])
    entries = ["{" + ", ".join(f"0x{code:05X}" for code in entry) + "}," for entry in ranges]
    rows = ["    " + " ".join(entries[i : i + 3]) + "\n" for i in range(0, len(entries), 3)]
    OUTPUT.write_text(HEADER + "".join(rows) + FOOTER)


if __name__ == "__main__":
    main()
