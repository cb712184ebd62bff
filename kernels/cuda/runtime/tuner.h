// Chooses among kernels by timing them, and keeps its choices in a file between runs.
#pragma once

#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "kernels/gpu_backend.h"

namespace bitsift::gpu {

// How a candidate, given by its index, is tried. An error rules the candidate out.
struct Trials {
  absl::FunctionRef<absl::StatusOr<absl::Duration>(size_t)> time;
  absl::FunctionRef<absl::Status(size_t)> check;  // of its results
  // Half of the time is kept for such cases, which come last.
  bool is_small_batch = false;
};

class Tuner {
 public:
  // Timing stops once it has taken `budget` in all. `file` may be empty, missing or damaged: a line
  // counts only if it names a case and one of its candidates.
  Tuner(std::filesystem::path file, absl::Duration budget);

  // The candidate that is on file for the case, or else the fastest, among those that pass their
  // check. The first is preferred to any that is less than 3% faster. With no time left, the choice
  // is the first that passes. Fails if none does.
  absl::StatusOr<size_t> Choose(const std::string& name, std::span<const std::string> candidates,
                                const Trials& trials);

  // Writes the file, if anything was timed. Other processes' lines stay, and they see all of it or
  // none.
  absl::Status Save();

  // Each call of Choose since the last call of this.
  std::vector<Tuning> TakeTunings() { return std::exchange(tunings_, {}); }

 private:
  // Returns the indexes of the candidates, the fastest first, or as they are if time runs out.
  std::vector<size_t> Rank(Tuning& tuning, const Trials& trials);

  std::filesystem::path file_;
  absl::Duration budget_;
  absl::Duration spent_;
  std::map<std::string, std::string> choices_;
  std::map<std::string, std::string> unsaved_;
  std::vector<Tuning> tunings_;
};

}  // namespace bitsift::gpu
