#include "kernels/cuda/runtime/tuner.h"

#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <numeric>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "base/files.h"

namespace bitsift::gpu {
namespace {

// Room for the cases of about a thousand models. A larger file is started anew.
constexpr uintmax_t kMostFileBytes = 16 << 20;

// Noise must not replace the built-in choice, as the winner stays on file for good.
constexpr double kLeastGain = 0.03;

std::map<std::string, std::string> ReadChoices(const std::filesystem::path& file) {
  std::map<std::string, std::string> choices;
  // Whatever is not a regular file has the largest size.
  std::error_code ignored;
  if (std::filesystem::file_size(file, ignored) > kMostFileBytes) return choices;
  const std::string text = ReadFile(file).value_or("");
  for (const absl::string_view line : absl::StrSplit(text, '\n')) {
    const std::pair<std::string, std::string> entry = absl::StrSplit(line, '\t');
    if (!entry.second.empty() &&
        std::ranges::all_of(entry.first + entry.second, absl::ascii_isprint))
      choices.insert(entry);
  }
  return choices;
}

}  // namespace

Tuner::Tuner(std::filesystem::path file, absl::Duration budget)
    : file_(std::move(file)), budget_(budget), choices_(ReadChoices(file_)) {}

absl::StatusOr<size_t> Tuner::Choose(const std::string& name,
                                     std::span<const std::string> candidates,
                                     const Trials& trials) {
  Tuning& tuning = tunings_.emplace_back(Tuning{.name = name});
  for (const std::string& candidate : candidates) tuning.candidates.push_back({candidate});
  const auto passes = [&](size_t index) {
    absl::Status& failure = tuning.candidates[index].failure;
    if (failure.ok()) failure = trials.check(index);
    if (failure.ok()) tuning.chosen = candidates[index];
    return failure.ok();
  };
  if (const auto known = choices_.find(name); known != choices_.end()) {
    const size_t index = std::ranges::find(candidates, known->second) - candidates.begin();
    if (index < candidates.size() && passes(index)) return index;
  }
  for (const size_t index : Rank(tuning, trials)) {
    if (!passes(index)) continue;
    if (tuning.candidates[index].time) choices_[name] = unsaved_[name] = tuning.chosen;
    return index;
  }
  return tuning.candidates.front().failure;
}

std::vector<size_t> Tuner::Rank(Tuning& tuning, const Trials& trials) {
  std::vector<size_t> order(tuning.candidates.size());
  std::iota(order.begin(), order.end(), 0);
  if (order.size() == 1) return order;
  std::vector<absl::Duration> times(order.size(), absl::InfiniteDuration());
  for (const size_t index : order) {
    // A winner among only some would stay on file for good.
    tuning.is_postponed = spent_ >= (trials.is_small_batch ? budget_ : budget_ / 2);
    if (tuning.is_postponed) return order;
    absl::Status& failure = tuning.candidates[index].failure;
    if (!failure.ok()) continue;
    const absl::Time start = absl::Now();
    const absl::StatusOr<absl::Duration> time = trials.time(index);
    spent_ += absl::Now() - start;
    failure = time.status();
    times[index] = time.value_or(absl::InfiniteDuration());
  }
  for (const size_t index : order) {
    if (tuning.candidates[index].failure.ok()) tuning.candidates[index].time = times[index];
  }
  times[0] *= 1 - kLeastGain;
  std::ranges::stable_sort(order, {}, [&](size_t index) { return times[index]; });
  return order;
}

absl::Status Tuner::Save() {
  if (file_.empty() || unsaved_.empty()) return absl::OkStatus();
  std::map<std::string, std::string> choices = std::exchange(unsaved_, {});
  choices.merge(ReadChoices(file_));
  std::error_code error;
  std::filesystem::create_directories(file_.parent_path(), error);
  // Containers that share the folder may have the same process id.
  const std::filesystem::path draft =
      absl::StrCat(file_.string(), ".", getpid(), ".", absl::GetCurrentTimeNanos());
  if (!error) {
    std::ofstream lines(draft);
    for (const auto& [name, choice] : choices) lines << name << '\t' << choice << '\n';
    lines.close();
    if (lines.fail()) error = {errno, std::generic_category()};
  }
  if (!error) std::filesystem::rename(draft, file_, error);
  if (!error) return absl::OkStatus();
  const std::string reason = error.message();
  std::filesystem::remove(draft, error);
  return absl::UnavailableError(absl::StrCat("cannot write ", file_.string(), ": ", reason));
}

}  // namespace bitsift::gpu
