// When requests start. Times are seconds since the start of a run; nothing here reads a clock.
#pragma once

#include <cstdint>
#include <optional>
#include <random>

namespace bitsift {

// One of `concurrency` and `rate` is set, and one or both of `requests` and `duration`. A chat of
// several turns counts as one request here, and is open from its first turn to its last.
struct OfferedLoad {
  int concurrency = 0;
  double rate = 0;  // requests a second
  int64_t requests = 0;
  double duration = 0;    // of the sending; replies may end later
  double timeout = 0;     // of each request, from its intended start
  double think_time = 0;  // from a reply's end to the next turn
  uint64_t seed = 0;
};

// At a concurrency, a request starts whenever fewer are open. At a rate, the starts are those of a
// Poisson process, whatever the server does. Their number is fixed at rate × time, so that a short
// run too has the rate that it claims.
class ArrivalSchedule {
 public:
  explicit ArrivalSchedule(const OfferedLoad& load);

  // The intended start of the next request, if that is `now` or earlier.
  std::optional<double> TakeDue(double now, int64_t open);

  bool Ended(double now) const;

  // At a rate: the next start, the number of all, and the time over which they are spread.
  double next() const { return next_; }
  int64_t total() const { return total_; }
  double span() const { return span_; }

 private:
  void DrawNext();

  OfferedLoad load_;
  std::mt19937_64 random_;
  int64_t total_ = 0;
  int64_t taken_ = 0;
  double span_ = 0;
  double next_ = 0;
};

}  // namespace bitsift
