// From the MODEL that a user names to its folder or GGUF file.
#pragma once

#include <filesystem>
#include <string_view>

#include "absl/status/statusor.h"
#include "base/progress.h"

namespace bitsift {

// What is wanted besides config.json. Resolve with neither first and check the configuration, so
// that nobody downloads gigabytes of a model that cannot run. Only that call asks the hub whether
// a cached branch has moved: those after it stay on the commit that it found.
struct ResolveOptions {
  bool text = false;     // tokenizer.json, and any chat template and generation settings.
  bool weights = false;  // model.safetensors, or its index and shards.
  Progress progress;     // Told of each download, in bytes.
};

// `model` is a folder or a GGUF file, or a Hugging Face name with an optional @revision, whose
// snapshot folder in the hub cache is returned once it holds what is wanted. A name with a :tag, or
// a folder that has one GGUF model and no other, gives that file, whatever is wanted.
// Threads and processes may do this at the same time, beside huggingface_hub.
absl::StatusOr<std::filesystem::path> ResolveModel(std::string_view model,
                                                   const ResolveOptions& options);

// Adds to the refusal of a name without a tag the GGUF files that it has, if any.
absl::Status WithGgufChoices(const absl::Status& failure, std::string_view model);

}  // namespace bitsift
