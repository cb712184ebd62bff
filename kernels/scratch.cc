#include "kernels/scratch.h"

#include <algorithm>
#include <string>
#include <utility>

#include "base/status.h"

namespace bitsift {

int64_t ScratchSizes::bytes() const {
  int64_t total = 0;
  for (const Entry& entry : entries_) total += entry.bytes;
  return total;
}

bool ScratchSizes::Covers(const ScratchSizes& other) const {
  return std::ranges::all_of(
      other.entries_, [this](const Entry& entry) { return entry.bytes <= BytesOf(*entry.name); });
}

void ScratchSizes::NeedBytes(const ScratchName& name, int64_t bytes) {
  if (auto* entry = std::ranges::find(entries_, &name, &Entry::name); entry != entries_.end()) {
    entry->bytes = std::max(entry->bytes, bytes);
  } else if (bytes > 0) {
    entries_.push_back({&name, bytes});
  }
}

int64_t ScratchSizes::BytesOf(const ScratchName& name) const {
  const auto* entry = std::ranges::find(entries_, &name, &Entry::name);
  return entry != entries_.end() ? entry->bytes : 0;
}

absl::StatusOr<bool> Scratch::Grow(const ScratchSizes& wanted, Allocator allocate) {
  RETURN_IF_ERROR(wanted.refusal_);
  ScratchSizes grown = sizes_;
  for (const auto& [name, bytes] : wanted.entries_) grown.NeedBytes(*name, bytes);
  std::vector<Buffer> buffers(grown.entries_.size());
  for (size_t i = 0; i < buffers.size(); ++i) {
    const auto& [name, bytes] = grown.entries_[i];
    if (bytes == sizes_.BytesOf(*name)) continue;
    absl::StatusOr<Buffer> buffer = allocate(bytes);
    RETURN_IF_ERROR(WithContext(buffer.status(), std::string("reserving ") + name->contents));
    buffers[i] = *std::move(buffer);
  }

  bool moved = false;
  for (size_t i = 0; i < buffers_.size(); ++i) {
    moved = moved || buffers[i] != nullptr;
    if (buffers[i] == nullptr) buffers[i] = std::move(buffers_[i]);
  }
  buffers_ = std::move(buffers);
  sizes_ = std::move(grown);
  return moved;
}

std::vector<std::span<std::byte>> Scratch::Counters() const {
  std::vector<std::span<std::byte>> counters;
  for (const auto& entry : sizes_.entries_) {
    if (entry.name->is_counter) counters.push_back(Find(*entry.name));
  }
  return counters;
}

std::span<std::byte> Scratch::Find(const ScratchName& name) const {
  for (size_t i = 0; i < buffers_.size(); ++i) {
    const auto& entry = sizes_.entries_[i];
    if (entry.name == &name) return {buffers_[i].get(), static_cast<size_t>(entry.bytes)};
  }
  return {};
}

}  // namespace bitsift
