#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "server/hub/cache.h"
#include "server/hub/client.h"
#include "server/hub/hub.h"

namespace bitsift::hub {

// Which of a repository's files make a model, in one format. Files are asked for by commit, so that
// they belong together even if the branch moves meanwhile.
class HubModel {
 public:
  virtual ~HubModel() = default;

  // The folder or file to load, if the snapshot of `commit` holds all that is `wanted`.
  virtual std::optional<std::filesystem::path> FindCached(const std::string& commit,
                                                          const ResolveOptions& wanted) const = 0;

  // A file that the newest commit is likely to have, or "" if none is known. `cached` is a commit
  // for which FindCached succeeds.
  virtual std::string Probe(const std::optional<std::string>& cached) const = 0;

  // A `wanted` file that the snapshot of `older` has, and that nobody has asked for at `commit`.
  virtual std::optional<std::string> FindOverlooked(const std::string& commit,
                                                    const std::string& older,
                                                    const ResolveOptions& wanted) const = 0;

  // Downloads what the snapshot of `commit` lacks. A 404 that any proxy could have given is a
  // failure if the snapshot of `cached` has the file.
  virtual absl::Status Fetch(const std::string& commit, const std::optional<std::string>& cached,
                             const ResolveOptions& options) = 0;
};

// A model as transformers saves it. `client` and `cache` must outlive the result.
std::unique_ptr<HubModel> MakeSafetensorsHubModel(HubClient& client, const HubCache& cache);

// Every file but the weights that a safetensors model may need.
std::vector<std::string> SettingsAndTextFiles();

// The GGUF file that `tag` picks, with all its shards, whatever is wanted. An architecture,
// setting, tokenizer or type of tensor that we cannot run is refused after only the headers.
// `client` and `cache` must outlive the result.
std::unique_ptr<HubModel> MakeGgufHubModel(HubClient& client, const HubCache& cache,
                                           const std::string& tag);

}  // namespace bitsift::hub
