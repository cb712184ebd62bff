#include "server/serving/models/model_registry.h"

#include <algorithm>
#include <future>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/str_join.h"
#include "base/status.h"

namespace bitsift::serving {
namespace {

std::string QuotedNames(const std::map<std::string, ModelRegistry::Lease>& models) {
  if (models.empty()) return "none";
  return absl::StrJoin(models, ", ", [](std::string* out, const auto& entry) {
    absl::StrAppendFormat(out, "\"%s\"", entry.first);
  });
}

}  // namespace

struct ModelRegistry::Entry {
  std::shared_ptr<ServedModel> model;  // null while it is being freed
  int64_t device_bytes = 0;
  std::shared_future<void> last_lease_ended;
  bool retired = false;
};

ModelRegistry::ModelRegistry() = default;

ModelRegistry::~ModelRegistry() = default;

absl::StatusOr<ModelRegistry::Lease> ModelRegistry::Find(const std::string& name) const {
  const MutexLock lock(mutex_);
  if (name.empty() && served_.size() > 1) {
    return Invalid("the request must name a model; this server has %s", QuotedNames(served_));
  }
  const auto found = name.empty() ? served_.begin() : served_.find(name);
  if (found == served_.end()) return NoSuchModel(name);
  return found->second;
}

std::vector<ModelRegistry::Lease> ModelRegistry::List() const {
  std::vector<Lease> leases;
  const MutexLock lock(mutex_);
  leases.reserve(served_.size());
  for (const auto& [name, lease] : served_) leases.push_back(lease);
  return leases;
}

absl::StatusOr<bool> ModelRegistry::Install(std::unique_ptr<ServedModel> model) {
  std::promise<void> ended;
  const int64_t bytes = model->info().device_bytes;
  const auto entry = std::make_shared<Entry>(Entry{std::move(model), bytes, ended.get_future()});
  Lease lease(entry->model.get(),
              [ended = std::move(ended)](ServedModel*) mutable { ended.set_value(); });

  const MutexLock lock(mutex_);
  if (draining_) return absl::UnavailableError("the server is shutting down");
  const bool replaced = Retire(lease->name());
  served_.emplace(entry->model->name(), std::move(lease));
  entries_.push_back(entry);
  return replaced;
}

absl::Status ModelRegistry::Remove(const std::string& name) {
  const MutexLock lock(mutex_);
  return Retire(name) ? absl::OkStatus() : NoSuchModel(name);
}

void ModelRegistry::FreeRetired() {
  const MutexLock only_one(freeing_);
  std::vector<std::shared_ptr<Entry>> retired;
  {
    const MutexLock lock(mutex_);
    std::ranges::copy_if(entries_, std::back_inserter(retired), &Entry::retired);
  }
  // Waiting and freeing are slow, so neither holds `mutex_`. An entry stays, and its memory counts
  // as taken, until the model has been freed.
  for (const std::shared_ptr<Entry>& entry : retired) {
    entry->last_lease_ended.wait();
    entry->model->engine().Drain(absl::InfiniteFuture());
    std::shared_ptr<ServedModel> last_owner;
    {
      const MutexLock lock(mutex_);
      last_owner = std::move(entry->model);
    }
    last_owner.reset();
    const MutexLock lock(mutex_);
    std::erase(entries_, entry);
  }
}

ModelRegistry::Memory ModelRegistry::memory() const {
  const MutexLock lock(mutex_);
  Memory memory;
  for (const auto& entry : entries_)
    (entry->retired ? memory.retired : memory.served) += entry->device_bytes;
  return memory;
}

void ModelRegistry::Drain(absl::Time deadline) {
  std::vector<std::shared_ptr<ServedModel>> models;
  {
    const MutexLock lock(mutex_);
    draining_ = true;
    for (const auto& entry : entries_) {
      if (entry->model != nullptr) models.push_back(entry->model);
    }
  }
  for (const auto& model : models) model->engine().StartDraining(deadline);
  for (const auto& model : models) model->engine().Drain(deadline);
}

void ModelRegistry::Abort(const absl::Status& cause) {
  const MutexLock lock(mutex_);
  draining_ = true;
  for (const auto& entry : entries_) {
    if (entry->model != nullptr) entry->model->engine().Abort(cause);
  }
}

absl::Status ModelRegistry::NoSuchModel(const std::string& name) const {
  constexpr size_t kShownBytes = 200;
  return absl::NotFoundError(absl::StrFormat("no model is named \"%s\"; this server has %s",
                                             absl::CHexEscape(name.substr(0, kShownBytes)),
                                             QuotedNames(served_)));
}

bool ModelRegistry::Retire(const std::string& name) {
  if (served_.erase(name) == 0) return false;
  for (const auto& entry : entries_)
    entry->retired = entry->retired || entry->model->name() == name;
  return true;
}

}  // namespace bitsift::serving
