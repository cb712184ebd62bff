#include "server/quantize/plan/budget.h"

#include <algorithm>
#include <tuple>

namespace bitsift::quantizer {

std::vector<size_t> SpendBudget(const std::vector<std::vector<Offer>>& lists, int64_t budget) {
  std::vector<size_t> picks;
  for (const std::vector<Offer>& offers : lists) {
    const auto smallest = std::ranges::min_element(
        offers, {}, [](const Offer& offer) { return std::pair(offer.bytes, offer.loss); });
    picks.push_back(smallest - offers.begin());
    budget -= smallest->bytes;
  }
  while (true) {
    double best_rate = 0;
    size_t best_list = 0;
    size_t best_offer = 0;
    for (size_t list = 0; list < lists.size(); ++list) {
      const Offer& held = lists[list][picks[list]];
      for (size_t i = 0; i < lists[list].size(); ++i) {
        const int64_t price = lists[list][i].bytes - held.bytes;
        if (price <= 0 || price > budget) continue;
        const double rate = (held.loss - lists[list][i].loss) / price;
        if (rate > best_rate)
          std::tie(best_rate, best_list, best_offer) = std::tuple(rate, list, i);
      }
    }
    if (best_rate == 0) return picks;
    budget -= lists[best_list][best_offer].bytes - lists[best_list][picks[best_list]].bytes;
    picks[best_list] = best_offer;
  }
}

}  // namespace bitsift::quantizer
