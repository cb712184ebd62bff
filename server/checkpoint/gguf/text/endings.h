// The tokens that end a reply. A GGUF file names only some, and often gives them the wrong type, so
// llama.cpp knows the others by their text, and files count on that.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "server/checkpoint/gguf/text/vocabulary.h"

namespace bitsift {

// Ascending. `named` are the ids that the file's keys give such a role.
std::vector<int64_t> FindEndings(const GgufVocabulary& vocabulary, std::vector<int64_t> named,
                                 std::string_view chat_template);

}  // namespace bitsift
