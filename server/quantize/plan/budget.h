#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace bitsift::quantizer {

struct Offer {
  int64_t bytes = 0;
  double loss = 0;
};

// Picks one offer from each list. It starts from the smallest, which must fit `budget` together,
// and keeps making the exchange that saves the most loss for each further byte.
std::vector<size_t> SpendBudget(const std::vector<std::vector<Offer>>& lists, int64_t budget);

}  // namespace bitsift::quantizer
