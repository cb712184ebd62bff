#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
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

  // These need `mutex_`.
  absl::Status NoSuchModel(const std::string& name) const;
  bool Retire(const std::string& name);

  // Not absl::Mutex: ThreadSanitizer, which checks this class, cannot see into Debian's build of
  // it.
  std::mutex freeing_;        // held throughout FreeRetired
  mutable std::mutex mutex_;  // guards all below
  std::map<std::string, Lease> served_;
  std::vector<std::shared_ptr<Entry>> entries_;  // served and retired
  bool draining_ = false;
};

}  // namespace bitsift::serving
