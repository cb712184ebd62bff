#include "server/engine/schedule/admission.h"

#include <algorithm>
#include <tuple>

namespace bitsift::engine {
namespace {

// Even the shortest sequence takes pages, and may have a recurrent state.
int64_t MemoryOf(int64_t tokens, int sequences) {
  return tokens + int64_t{4} * kPageTokens * sequences;
}

int64_t MemoryOf(const Share& share) { return MemoryOf(share.held_tokens, share.running); }

bool MayDisplace(const Sequence& victim, const Sequence& candidate, bool lacks_place) {
  const Share& from = victim.share();
  const Share& to = candidate.share();
  // Otherwise a large request could be computed again and again, and never get further.
  if (!lacks_place && !victim.has_progressed()) return false;
  if (&from == &to) return victim.priority() > candidate.priority();
  if (lacks_place) return from.running - 1 >= to.running + 1;
  const int64_t wanted = MemoryOf(to) + MemoryOf(candidate.size(), 1);
  return MemoryOf(from) - MemoryOf(victim.size(), 1) >= wanted || MemoryOf(from) >= 2 * wanted;
}

}  // namespace

Sequence* NextToAdmit(Sequences waiting, const Room& room, bool only_urgent) {
  const auto rank = [&room](const Sequence& sequence) {
    const Share& share = sequence.share();
    const double size =
        std::max(1.0 * share.running / room.sequences, 1.0 * share.held_tokens / room.tokens);
    return std::tuple(size, share.admission_turn, sequence.priority(), sequence.arrival());
  };
  Sequence* next = nullptr;
  for (const auto& sequence : waiting) {
    const Share& share = sequence->share();
    if (share.is_blocked || (only_urgent && sequence->priority() >= share.last_priority)) continue;
    if (next == nullptr || rank(*sequence) < rank(*next)) next = sequence.get();
  }
  return next;
}

Sequence* ChooseToDisplace(Sequences running, const Sequence& candidate, bool lacks_place) {
  const auto rank = [lacks_place](const Sequence& sequence) {
    const Share& share = sequence.share();
    return std::tuple(lacks_place ? share.running : MemoryOf(share), sequence.priority(),
                      sequence.arrival());
  };
  const bool is_overdue = std::ranges::all_of(running, [&candidate](const auto& sequence) {
    return sequence->passed() == candidate.arrival();
  });
  Sequence* chosen = nullptr;
  for (const auto& sequence : running) {
    if (sequence->ended() || !(is_overdue || MayDisplace(*sequence, candidate, lacks_place)))
      continue;
    if (chosen == nullptr || rank(*sequence) > rank(*chosen)) chosen = sequence.get();
  }
  return chosen;
}

// An account's last sequence goes only by its age, so that the oldest of all is sure to finish.
Sequence& ChooseToPreempt(Sequences running) {
  return **std::ranges::max_element(running, {}, [](const auto& sequence) {
    const Share& share = sequence->share();
    const bool is_last = share.running <= 1;
    return std::tuple(is_last ? 0 : MemoryOf(share), is_last ? 0 : sequence->priority(),
                      sequence->arrival());
  });
}

}  // namespace bitsift::engine
