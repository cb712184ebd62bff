#include "server/engine/reply/format_cache.h"

#include <algorithm>
#include <utility>

#include "base/sharing/fair_limit.h"
#include "base/status.h"

namespace bitsift::engine {
namespace {

constexpr size_t kMaskCacheBytes = size_t{8} << 20;
// The key, and the tools' types and the warnings, which are made from its text.
constexpr int64_t kBytesPerKeyByte = 4;

absl::Status TooManyFormats() {
  return absl::ResourceExhaustedError("too many large formats are in use; try again later");
}

}  // namespace

struct FormatCache::Memory {
  explicit Memory(int64_t max_bytes)
      : most(max_bytes), usual(max_bytes / 4 * 3), limit(usual, most - usual) {}

  int64_t used() {
    const MutexLock lock(mutex);
    return limit.used();
  }

  bool HasRoom(Account account, int64_t bytes) {
    const MutexLock lock(mutex);
    return limit.HasRoom(account, bytes);
  }

  // A whole cache of such accounts takes a quarter of the memory.
  bool HoldsLittle(Account account) {
    const MutexLock lock(mutex);
    return limit.held(account) <= most / 4 / int64_t{kMaxFormats};
  }

  const int64_t most;
  const int64_t usual;
  Mutex mutex;
  FairLimit limit ABSL_GUARDED_BY(mutex);
};

// Counts one format against its account, for as long as the format or any of its caches lives.
class FormatCache::Meter final : public text::grammar::CacheMeter {
 public:
  Meter(std::shared_ptr<Memory> memory, Account account, int64_t fixed_bytes)
      : memory_(std::move(memory)), account_(account), fixed_bytes_(fixed_bytes) {
    Add(fixed_bytes_);
  }
  ~Meter() override { Add(-fixed_bytes_); }

  void Add(int64_t bytes) override {
    const MutexLock lock(memory_->mutex);
    memory_->limit.Add(account_, bytes);
  }

  bool tight() const override { return !memory_->HasRoom(account_, 0); }

 private:
  const std::shared_ptr<Memory> memory_;
  const Account account_;
  const int64_t fixed_bytes_;
};

FormatCache::FormatCache(int64_t max_bytes) : memory_(std::make_shared<Memory>(max_bytes)) {}

absl::StatusOr<std::shared_ptr<const CompiledRules>> FormatCache::Compile(
    const text::ReplyRules& rules, const Tenant& tenant, Account account,
    std::shared_ptr<const text::grammar::TokenTrie> tokens) {
  std::string key = std::string(tenant.begin(), tenant.end()) + rules.Key();
  if (std::shared_ptr<const CompiledRules> known = Find(key)) return known;
  const int64_t text_bytes = kBytesPerKeyByte * std::ssize(key);
  if (!MakeRoom(account, text_bytes)) return TooManyFormats();

  auto compiled = std::make_shared<CompiledRules>(CompiledRules{.account = account});
  ASSIGN_OR_RETURN(text::grammar::Grammar grammar, rules.Compile(compiled->warnings));
  grammar.nodes.shrink_to_fit();
  const int64_t bytes = text_bytes + static_cast<int64_t>(std::span(grammar.nodes).size_bytes());
  if (!MakeRoom(account, bytes)) return TooManyFormats();
  compiled->language = std::make_shared<text::grammar::Language>(
      std::move(grammar), std::move(tokens), kMaskCacheBytes,
      std::make_shared<Meter>(memory_, account, bytes));
  compiled->tools =
      std::make_shared<text::CallableTools>(rules.tools(), rules.notation().arguments);

  const MutexLock lock(mutex_);
  entries_.push_front({std::move(key), compiled});
  if (entries_.size() > kMaxFormats) EvictOne([](const Entry& /*entry*/) { return true; });
  return compiled;
}

absl::Status FormatCache::CheckAfterMask(Account account) {
  MakeRoom(account, 0);
  const MutexLock lock(memory_->mutex);
  const FairLimit& limit = memory_->limit;
  // Half of the reserve stays for the formats of others.
  if (limit.used() <= (memory_->usual + memory_->most) / 2 || limit.IsWithinShare(account, 0))
    return absl::OkStatus();
  return TooManyFormats();
}

int64_t FormatCache::bytes() const { return memory_->used(); }

std::shared_ptr<const CompiledRules> FormatCache::Find(const std::string& key) {
  const MutexLock lock(mutex_);
  const auto found = std::ranges::find(entries_, key, &Entry::key);
  if (found == entries_.end()) return nullptr;
  entries_.splice(entries_.begin(), entries_, found);
  return found->rules;
}

bool FormatCache::MakeRoom(Account account, int64_t bytes) {
  // An account that holds little would lose its masks, and free next to nothing.
  const auto may_go = [&](const Entry& entry) {
    const Account owner = entry.rules->account;
    return entry.rules.use_count() == 1 && (owner == account || !memory_->HoldsLittle(owner));
  };
  const MutexLock lock(mutex_);
  while (memory_->used() + bytes > memory_->usual && EvictOne(may_go)) continue;
  return memory_->HasRoom(account, bytes);
}

// The least recently used format of the account that has the most.
bool FormatCache::EvictOne(absl::FunctionRef<bool(const Entry&)> may_go) {
  auto chosen = entries_.end();
  int64_t most = 0;
  for (auto entry = entries_.begin(); entry != entries_.end(); ++entry) {
    if (!may_go(*entry)) continue;
    const int64_t count = std::ranges::count(entries_, entry->rules->account,
                                             [](const Entry& one) { return one.rules->account; });
    if (count < most) continue;
    most = count;
    chosen = entry;
  }
  if (chosen == entries_.end()) return false;
  entries_.erase(chosen);
  return true;
}

}  // namespace bitsift::engine
