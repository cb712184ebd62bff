// Keeps replies to their formats, without holding up the engine's thread.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "base/locks.h"
#include "base/worker_pool.h"
#include "server/engine/request/tokenized_request.h"
#include "server/text/grammar/matcher.h"
#include "server/text/model_text.h"
#include "server/text/notation/call_reader.h"
#include "server/text/reply/reply_grammar.h"

namespace bitsift::engine {

class Guides;

struct CompiledRules {
  std::shared_ptr<text::grammar::Language> language;
  std::shared_ptr<const text::CallableTools> tools;
  std::vector<std::string> warnings;
  size_t bytes = 0;  // of the grammar, and of its key in the cache
};

// One reply's masks. One thread at a time may use it, and no method waits.
class Guide : public std::enable_shared_from_this<Guide> {
 public:
  Guide(Guides& owner, text::grammar::Matcher start)
      : owner_(owner), start_(std::move(start)), matcher_(start_) {}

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
  void BuildForcedMasks() const;

  Guides& owner_;
  const text::grammar::Matcher start_;
  bool builds_ = true;
  std::atomic<bool> building_ = false;  // While it is set, the builder's thread owns all below.
  text::grammar::Matcher matcher_;
  absl::StatusOr<std::shared_ptr<const text::grammar::TokenMask>> mask_;
};

// A model's recent grammars, and the thread that builds their masks. Thread-safe.
class Guides {
 public:
  // `on_mask` is called on the builder's thread, after each mask that is built.
  Guides(const text::ModelText* text, int vocabulary, std::function<void()> on_mask)
      : text_(text), vocabulary_(vocabulary), on_mask_(std::move(on_mask)) {}

  int vocabulary() const { return vocabulary_; }

  // Compiles on the caller's thread. The model must have text.
  absl::StatusOr<std::shared_ptr<const CompiledRules>> Compile(const text::ReplyRules& rules,
                                                               const Tenant& tenant);

  // The arguments are those of Matcher.
  std::shared_ptr<Guide> Start(std::shared_ptr<text::grammar::Language> language, bool drops_space,
                               std::string prefix = {});

 private:
  friend class Guide;

  static constexpr size_t kCachedLanguages = 32;
  static constexpr size_t kMaxGrammarBytes = size_t{256} << 20;
  // So that idle grammars leave room for those in use.
  static constexpr size_t kMaxCachedBytes = kMaxGrammarBytes / 2;

  std::shared_ptr<const CompiledRules> Find(const std::string& key);
  std::shared_ptr<const text::grammar::TokenTrie> Tokens();

  const text::ModelText* const text_;
  const int vocabulary_;
  const std::function<void()> on_mask_;

  std::once_flag made_tokens_;  // at the first use, since most servers never need them
  std::shared_ptr<const text::grammar::TokenTrie> tokens_;

  // The size of all grammars that are alive. Shared, as a grammar may outlive this object.
  const std::shared_ptr<std::atomic<size_t>> grammar_bytes_ =
      std::make_shared<std::atomic<size_t>>();

  Mutex mutex_;
  // An LRU cache by tenant and rules, the most recent first.
  std::list<std::pair<std::string, std::shared_ptr<const CompiledRules>>> languages_
      ABSL_GUARDED_BY(mutex_);

  WorkerPool builder_{1};  // last, so that it stops before what its tasks use
};

}  // namespace bitsift::engine
