// Which waiting sequence starts next, and which running one makes way.
//
// Between accounts, the one that has less goes first. Within an account, the lower `priority` does,
// and then the earlier arrival. Every share must have been counted.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "server/engine/schedule/sequence.h"

namespace bitsift::engine {

using Sequences = std::span<const std::unique_ptr<Sequence>>;

// What all accounts together can hold.
struct Room {
  int sequences = 0;
  int64_t tokens = 0;
};

// An account's size is its share of the batch or of the cache, whichever is greater: dominant
// resource fairness. Blocked accounts are left out. With `only_urgent`, so is any sequence that is
// no more urgent than all that its account runs. Null if none is left.
Sequence* NextToAdmit(Sequences waiting, const Room& room, bool only_urgent);

// The sequence that gives up its place in the batch, or else its pages, to `candidate`. Null unless
// that leaves things fairer in a way that the next step would not undo, or all that run have passed
// the candidate.
Sequence* ChooseToDisplace(Sequences running, const Sequence& candidate, bool lacks_place);

// The sequence that gives up its pages when those that run cannot all grow.
Sequence& ChooseToPreempt(Sequences running);

}  // namespace bitsift::engine
