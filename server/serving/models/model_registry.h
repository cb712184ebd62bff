#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "base/locks.h"
#include "server/serving/models/served_model.h"

namespace bitsift::serving {

// The models of a server, by name. A model that is replaced or removed is *retired*: no new request
// finds it, but it takes those that already have, and finishes them. Thread-safe.
class ModelRegistry {
 public:
  // Keeps a model from retiring, so hold it only until a request is submitted.
  using Lease = std::shared_ptr<ServedModel>;

  ModelRegistry();
  // No lease may be left.
  ~ModelRegistry();

  // An empty name will do if there is one model. Fails with NOT_FOUND, or with INVALID_ARGUMENT if
  // the name is empty and there are several.
  absl::StatusOr<Lease> Find(const std::string& name) const;

  // In the order of their names.
  std::vector<Lease> List() const;

  // Serves `model` under its name, and says whether that retired another. Fails after Drain.
  absl::StatusOr<bool> Install(std::unique_ptr<ServedModel> model);

  absl::Status Remove(const std::string& name);

  // Waits for the retired models to finish their requests, and frees them.
  void FreeRetired();

  // The device memory that the models have planned on.
  struct Memory {
    int64_t served = 0;
    int64_t retired = 0;
  };
  Memory memory() const;

  // As Engine::Drain, for all the models at once.
  void Drain(absl::Time deadline);

  // Makes every request end with `cause`, and does not wait. An engine's thread may call it.
  void Abort(const absl::Status& cause);

 private:
  struct Entry;

  absl::Status NoSuchModel(const std::string& name) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool Retire(const std::string& name) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Mutex freeing_;  // held throughout FreeRetired
  mutable Mutex mutex_;
  std::map<std::string, Lease> served_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::shared_ptr<Entry>> entries_ ABSL_GUARDED_BY(mutex_);  // served and retired
  bool draining_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace bitsift::serving
