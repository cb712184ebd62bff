// Server-sent events, as the HTML standard defines them.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"

namespace bitsift {

struct ServerEvent {
  bool operator==(const ServerEvent&) const = default;

  std::string type;  // empty if the event names none
  std::string data;  // its lines of data, with line feeds between them
};

// Gives the same events wherever the stream is cut. An event counts once its blank line has come.
class EventStreamParser {
 public:
  using OnEvent = absl::FunctionRef<absl::Status(const ServerEvent&)>;

  explicit EventStreamParser(size_t max_event_bytes = size_t{16} << 20)
      : max_event_bytes_(max_event_bytes) {}

  // Stops at the first error of `on_event`, and is DATA_LOSS if an event is too large. The parser
  // is of no use after an error.
  absl::Status Feed(std::string_view bytes, OnEvent on_event);

 private:
  absl::Status TakeLine(std::string_view line, OnEvent on_event);

  const size_t max_event_bytes_;
  std::string line_;
  ServerEvent event_;  // each line of its data ends in a line feed, until the event does
  bool at_start_ = true;
  bool after_return_ = false;  // a line feed would be the rest of the last line's end
};

}  // namespace bitsift
