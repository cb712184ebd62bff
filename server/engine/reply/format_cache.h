// A model's compiled formats, and the memory that they take.
#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "base/locks.h"
#include "base/sharing/account.h"
#include "server/engine/request/tokenized_request.h"
#include "server/text/grammar/matcher.h"
#include "server/text/notation/call_reader.h"
#include "server/text/reply/reply_grammar.h"

namespace bitsift::engine {

struct CompiledRules {
  Account account = 0;
  std::shared_ptr<text::grammar::Language> language;
  std::shared_ptr<const text::CallableTools> tools;
  std::vector<std::string> warnings;
};

// Counts grammars, states and masks, whether in use or only cached. Thread-safe.
class FormatCache {
 public:
  static constexpr int64_t kMaxBytes = int64_t{256} << 20;
  static constexpr size_t kMaxFormats = 32;

  explicit FormatCache(int64_t max_bytes = kMaxBytes);

  // Compiles on the caller's thread, unless the tenant has used these rules lately. Fails with
  // RESOURCE_EXHAUSTED if the account has no room for them.
  absl::StatusOr<std::shared_ptr<const CompiledRules>> Compile(
      const text::ReplyRules& rules, const Tenant& tenant, Account account,
      std::shared_ptr<const text::grammar::TokenTrie> tokens);

  // To be called when a mask has been built. Fails if that took the account's formats past all
  // bounds.
  absl::Status CheckAfterMask(Account account);

  int64_t bytes() const;

 private:
  struct Memory;
  class Meter;

  struct Entry {
    std::string key;
    std::shared_ptr<const CompiledRules> rules;
  };

  std::shared_ptr<const CompiledRules> Find(const std::string& key);
  // Evicts unused formats until `bytes` more would fit without the reserve, and says if the account
  // has room for them.
  bool MakeRoom(Account account, int64_t bytes);
  bool EvictOne(absl::FunctionRef<bool(const Entry&)> may_go) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::shared_ptr<Memory> memory_;  // shared, as a format may outlive the cache
  Mutex mutex_;
  std::list<Entry> entries_ ABSL_GUARDED_BY(mutex_);  // the most recent first
};

}  // namespace bitsift::engine
