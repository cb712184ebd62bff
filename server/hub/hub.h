// From the MODEL that a user names to its folder or GGUF file.
#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/time/clock.h"
#include "base/progress.h"

namespace bitsift::hub {

// What the user is told about a model from the hub. Either function may be empty.
struct HubLog {
  std::function<void(const std::string&)> commit;  // The loaded commit, as owner/name@HASH.
  std::function<void(const std::string&)> warning;
};

// What is wrong with a model that has all its files.
struct ModelFaults {
  absl::Status loading;
  absl::Status chat;  // The model loads, but its chat template cannot be used.
};

struct ResolveOptions {
  // What is wanted besides config.json.
  bool text = false;     // tokenizer.json, and any chat template and generation settings.
  bool weights = false;  // model.safetensors, or its index and shards.
  // Refuses a model that cannot run, given its folder or GGUF file. A folder is checked as soon as
  // it has its configuration, so that nobody downloads gigabytes for nothing.
  std::function<absl::Status(const std::filesystem::path&)> check;
  // Checks the `wanted` parts of a complete model more deeply than `check`. That is slow, so it is
  // done only to choose between two commits.
  std::function<ModelFaults(const std::filesystem::path&, const ResolveOptions& wanted)> examine;
  Progress progress;  // Told of each download, in bytes.
  HubLog log;
  std::function<void(absl::Duration)> sleep = absl::SleepFor;  // Before each retry.
};

// `model` is a folder or a GGUF file, or a Hugging Face name with an optional @revision, whose
// snapshot folder in the hub cache is returned once it holds what is wanted. A name with a :tag, or
// a folder that has one GGUF model and no other, gives that file, whatever is wanted. If the newest
// commit cannot be had or cannot run, a commit that is complete in the cache serves, with a
// warning. Threads and processes may do this at the same time, beside huggingface_hub.
absl::StatusOr<std::filesystem::path> ResolveModel(std::string_view model,
                                                   const ResolveOptions& options);

// If `model` is a hub name without a tag, and its repository has GGUF files, lists those in
// `failure`.
absl::Status WithGgufChoices(const absl::Status& failure, std::string_view model);

}  // namespace bitsift::hub
