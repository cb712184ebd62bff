// GGUF fixtures with changes made to their bytes.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "absl/strings/str_join.h"
#include "base/files.h"
#include "server/checkpoint/checkpoint.h"
#include "server/checkpoint/gguf/metadata.h"
#include "tests/server/gguf/fixtures.h"

namespace bitsift::checkpoint {

template <typename T>
std::string BytesOf(T number) {
  return {reinterpret_cast<const char*>(&number), sizeof(number)};
}

inline std::string Counted(const std::string& text) {
  return BytesOf<uint64_t>(text.size()) + text;
}

// Values, each after its type.
inline std::string Number(uint32_t number) {
  return BytesOf(GgufValueType::kU32) + BytesOf(number);
}
inline std::string Real(float number) { return BytesOf(GgufValueType::kF32) + BytesOf(number); }
inline std::string Text(const std::string& text) {
  return BytesOf(GgufValueType::kString) + Counted(text);
}

inline std::string List(GgufValueType type, const std::vector<std::string>& items) {
  return BytesOf(GgufValueType::kArray) + BytesOf(type) + BytesOf<uint64_t>(items.size()) +
         absl::StrJoin(items, "");
}

// A copy of a fixture, to change.
class Edited {
 public:
  explicit Edited(const std::string& name) : bytes_(Require(ReadFile(GgufFixture(name).path))) {}

  Edited& Overwrite(size_t at, const std::string& bytes) {
    bytes_.replace(at, bytes.size(), bytes);
    return *this;
  }

  // Overwrites what lies `skip` bytes after a key or a tensor's name.
  Edited& After(const std::string& name, size_t skip, const std::string& bytes) {
    return Overwrite(bytes_.find(Counted(name)) + Counted(name).size() + skip, bytes);
  }

  Edited& Rename(const std::string& name, const std::string& other) {
    return Overwrite(bytes_.find(Counted(name)), Counted(other));
  }

  // Hides any such key under another name. A second key keeps the data aligned.
  Edited& Set(const std::string& key, const std::string& value) {
    constexpr size_t kKeyCount = 16;
    if (bytes_.find(Counted(key)) != std::string::npos) Rename(key, "_" + key.substr(1));
    std::string added = Counted(key) + value + Counted("padding." + key);
    added += Text(std::string(32 - (added.size() + Text("").size()) % 32, ' '));
    bytes_.insert(kKeyCount + 8, added);
    bytes_[kKeyCount] += 2;
    return *this;
  }

  const std::string& bytes() const { return bytes_; }
  std::filesystem::path path() const { return folder_.Write("model.gguf", bytes_); }
  absl::Status Load() const { return model::TryLoad(path(), "reference").status(); }
  Json Config() const { return Require(ReadCheckpointConfig(path())); }

 private:
  TempFolder folder_;
  std::string bytes_;
};

inline auto IsInvalid(const char* text) {
  return IsError(absl::StatusCode::kInvalidArgument, text);
}
inline auto IsUnsupported(const char* text) {
  return IsError(absl::StatusCode::kUnimplemented, text);
}

}  // namespace bitsift::checkpoint
