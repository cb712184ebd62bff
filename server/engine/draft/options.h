#pragma once

namespace bitsift::engine {

struct SpeculationOptions {
  bool ngrams = true;
  // If not 0, every draft is as long as its sources allow, up to this, whatever it costs.
  int draft_tokens = 0;
};

}  // namespace bitsift::engine
