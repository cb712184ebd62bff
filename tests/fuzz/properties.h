// What must hold of a parser's result, whichever kind of file it came from.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "server/checkpoint/common/contents.h"
#include "server/model/families/families.h"
#include "server/text/model_text.h"

namespace bitsift::fuzz {

inline constexpr std::string_view kSampleText = "the  e\u0301th\u4f60 12\n<s> the</s> <|im_end|>t";

// Whether a token is among the few that examples keep. So are the parts of any that is.
bool IsSampleToken(std::string_view token);

// Returns the ids of `text`, or none if it is refused.
std::vector<int32_t> CheckModelText(const text::ModelText& model, std::string_view text);

void CheckModelSpec(const model::ModelSpec& model);

// Imports and decodes it.
void CheckWeight(const checkpoint::StoredWeight& weight);

}  // namespace bitsift::fuzz
