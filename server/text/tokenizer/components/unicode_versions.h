// `tokenizers` has another version of Unicode in each of its parts, and PCRE2 and utf8proc have
// others again. Ids must not depend on those versions, so these functions bridge the gaps.
#pragma once

namespace bitsift::text {

// A character that our libraries class as `tokenizers` classes `code`, and that has the same length
// in UTF-8. For most it is the character itself.
char32_t StandInFor(char32_t code);

// Whether the character is too new for the normal forms of `tokenizers`, which so never move,
// compose or decompose it.
bool EscapesNormalization(char32_t code);

}  // namespace bitsift::text
