#include "clients/cpp/loadtest/openai/event_stream.h"

#include <algorithm>
#include <utility>

#include "base/status.h"

namespace bitsift {

absl::Status EventStreamParser::Feed(std::string_view bytes, OnEvent on_event) {
  while (!bytes.empty()) {
    if (std::exchange(after_return_, false) && bytes[0] == '\n') bytes.remove_prefix(1);
    const size_t length =
        std::ranges::find_if(bytes, [](char c) { return c == '\n' || c == '\r'; }) - bytes.begin();
    if (event_.data.size() + line_.size() + length > max_event_bytes_) {
      return absl::DataLossError(absl::StrFormat("an event has over %d bytes", max_event_bytes_));
    }
    line_ += bytes.substr(0, length);
    if (length == bytes.size()) break;
    after_return_ = bytes[length] == '\r';
    bytes.remove_prefix(length + 1);
    RETURN_IF_ERROR(TakeLine(line_, on_event));
    line_.clear();
  }
  return absl::OkStatus();
}

absl::Status EventStreamParser::TakeLine(std::string_view line, OnEvent on_event) {
  constexpr std::string_view kByteOrderMark = "\uFEFF";
  if (std::exchange(at_start_, false) && line.starts_with(kByteOrderMark)) {
    line.remove_prefix(kByteOrderMark.size());
  }
  if (line.empty()) {
    ServerEvent event = std::exchange(event_, {});
    if (event.data.empty()) return absl::OkStatus();
    event.data.pop_back();
    return on_event(event);
  }
  // A comment is a field with no name.
  const std::string_view name = line.substr(0, line.find(':'));
  std::string_view value = line.substr(std::min(name.size() + 1, line.size()));
  if (value.starts_with(' ')) value.remove_prefix(1);
  if (name == "event") event_.type = value;
  if (name == "data") event_.data.append(value).push_back('\n');
  return absl::OkStatus();
}

}  // namespace bitsift
