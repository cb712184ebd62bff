// Keeps replies to their formats, without holding up the engine's thread.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "base/sharing/fair_pool.h"
#include "server/engine/reply/format_cache.h"
#include "server/text/model_text.h"

namespace bitsift::engine {

class Guides;

// One reply's masks. One thread at a time may use it, and no method waits.
class Guide : public std::enable_shared_from_this<Guide> {
 public:
  Guide(Guides& owner, Account account, text::grammar::Matcher start)
      : owner_(owner), account_(account), start_(std::move(start)), matcher_(start_) {}

  // A guide for another reply in the same format, from the reply's start.
  std::shared_ptr<Guide> StartAnother() const;

  // A guide that goes on from here, with only the masks that are cached. This one must have a mask.
  std::shared_ptr<Guide> Fork() const;

  // The next token's mask. Null while it is being built, or if building has failed.
  const text::grammar::TokenMask* mask() const {
    return !building_ && mask_.ok() ? mask_->get() : nullptr;
  }
  absl::Status status() const { return building_ ? absl::OkStatus() : mask_.status(); }

  // Moves past a token that mask() allows.
  void Accept(int32_t token);

 private:
  friend class Guides;

  void SeekMask();
  void BuildMask();
  void BuildForcedMasks() const;

  Guides& owner_;
  const Account account_;
  const text::grammar::Matcher start_;
  bool builds_ = true;
  std::atomic<bool> building_ = false;  // While it is set, a builder's thread owns all below.
  text::grammar::Matcher matcher_;
  absl::StatusOr<std::shared_ptr<const text::grammar::TokenMask>> mask_;
};

// A model's recent grammars, and the threads that build their masks. Thread-safe.
class Guides {
 public:
  // `on_mask` is called on a builder's thread, after each mask that is built.
  Guides(const text::ModelText* text, int vocabulary, std::function<void()> on_mask)
      : text_(text), vocabulary_(vocabulary), on_mask_(std::move(on_mask)) {}

  int vocabulary() const { return vocabulary_; }

  // Compiles on the caller's thread. The model must have text.
  absl::StatusOr<std::shared_ptr<const CompiledRules>> Compile(const text::ReplyRules& rules,
                                                               const Tenant& tenant,
                                                               Account account);

  // The last two arguments are those of Matcher.
  std::shared_ptr<Guide> Start(const CompiledRules& rules, bool drops_space,
                               std::string prefix = {});

 private:
  friend class Guide;

  std::shared_ptr<const text::grammar::TokenTrie> Tokens();

  const text::ModelText* const text_;
  const int vocabulary_;
  const std::function<void()> on_mask_;

  std::once_flag made_tokens_;  // at the first use, since most servers never need them
  std::shared_ptr<const text::grammar::TokenTrie> tokens_;

  FormatCache formats_;
  FairPool builders_{{}};  // last, so that it stops before what its tasks use
};

}  // namespace bitsift::engine
