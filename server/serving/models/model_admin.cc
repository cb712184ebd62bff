#include "server/serving/models/model_admin.h"

#include <malloc.h>

#include <algorithm>
#include <utility>

#include "absl/strings/escaping.h"
#include "base/status.h"

namespace bitsift::serving {
namespace {

namespace fs = std::filesystem;

bool IsWithin(const fs::path& path, const fs::path& folder) {
  return std::ranges::mismatch(folder, path).in1 == folder.end();
}

std::string LastPart(const fs::path& path) {
  // The empty last part makes "a/b", "a/b/" and "a/b/." end alike.
  return (path / "").lexically_normal().parent_path().filename();
}

}  // namespace

ModelAdmin::ModelAdmin(ServerState& server, fs::path folder, LoadFunction loader)
    : server_(server), folder_(std::move(folder)), loader_(std::move(loader)) {}

absl::Status ModelAdmin::Load(LoadOrder order,
                              std::function<void(const absl::StatusOr<Loaded>&)> done) {
  ASSIGN_OR_RETURN(const fs::path path, Locate(order.path));
  if (order.name.empty()) order.name = LastPart(folder_ / order.path);
  order.path = path;
  return Enqueue([this, order = std::move(order), done = std::move(done)] {
    const absl::StatusOr<Loaded> loaded = LoadNow(order);
    Log::Fields fields = {{"model", order.name}, {"path", order.path}};
    if (loaded.ok()) {
      server_.log.Event(LogLevel::kInfo, loaded->replaced ? "replaced" : "loaded", fields);
    } else {
      fields.emplace_back("error", std::string(loaded.status().message()));
      server_.log.Event(LogLevel::kError, "load_failed", fields);
    }
    done(loaded);
  });
}

absl::Status ModelAdmin::Unload(std::string name, std::function<void(const absl::Status&)> done) {
  return Enqueue([this, name = std::move(name), done = std::move(done)] {
    absl::Status status = CheckRunning();
    if (status.ok()) status = server_.models.Remove(name);
    if (status.ok()) {
      server_.health.SetHasModels(!server_.models.List().empty());
      server_.log.Event(LogLevel::kInfo, "unloaded", {{"model", name}});
    }
    done(status);
  });
}

absl::Status ModelAdmin::Enqueue(std::function<void()> change) {
  RETURN_IF_ERROR(CheckRunning());
  if (++waiting_ > kMaxWaitingChanges) {
    --waiting_;
    return absl::ResourceExhaustedError(
        absl::StrFormat("%d changes of model are waiting; try again later", kMaxWaitingChanges));
  }
  worker_.Post([this, change = std::move(change)] {
    --waiting_;
    change();
    reaper_.Post([this] {
      server_.models.FreeRetired();
      malloc_trim(0);
    });
  });
  return absl::OkStatus();
}

absl::Status ModelAdmin::CheckRunning() const {
  return abandoned_ ? absl::UnavailableError("the server is shutting down") : absl::OkStatus();
}

absl::StatusOr<fs::path> ModelAdmin::Locate(const fs::path& path) const {
  constexpr size_t kMaxPathBytes = 4096;
  const std::string& text = path.native();
  if (text.empty() || text.size() > kMaxPathBytes || text.find('\0') != text.npos) {
    return Invalid("path must have from 1 to %d bytes, and no NUL", kMaxPathBytes);
  }
  const std::string shown = absl::Utf8SafeCHexEscape(text);
  // Checked before the disk is, or the answer would tell which files there are outside.
  if (path.is_absolute() || std::ranges::count(path, fs::path("..")) > 0) {
    return Invalid(R"(path must be relative to --admin-dir, with no "..", but is "%s")", shown);
  }
  std::error_code error;
  fs::path real = fs::canonical(folder_ / path, error);
  if (error) {
    return absl::NotFoundError(
        absl::StrFormat("\"%s\" in --admin-dir: %s", shown, error.message()));
  }
  if (!IsWithin(real, folder_)) return Invalid("\"%s\" is a link that leaves --admin-dir", shown);
  // A GGUF file is known by its name, which in a hub cache is that of the link.
  return is_directory(real, error) ? real : folder_ / path;
}

absl::StatusOr<ModelAdmin::Loaded> ModelAdmin::LoadNow(const LoadOrder& order) {
  RETURN_IF_ERROR(CheckRunning());
  const bool has_retired = server_.models.memory().retired > 0;
  absl::StatusOr<std::unique_ptr<ServedModel>> model = loader_(order, abandoned_);
  if (has_retired && absl::IsResourceExhausted(model.status())) {
    server_.log.Event(LogLevel::kInfo, "waiting_for_memory", {{"model", order.name}});
    server_.models.FreeRetired();
    model = loader_(order, abandoned_);
  }
  RETURN_IF_ERROR(CheckRunning());
  RETURN_IF_ERROR(model.status());
  ASSIGN_OR_RETURN(const bool replaced, server_.models.Install(*std::move(model)));
  server_.health.SetHasModels(true);
  ASSIGN_OR_RETURN(ModelRegistry::Lease lease, server_.models.Find(order.name));
  return Loaded{std::move(lease), replaced};
}

}  // namespace bitsift::serving
