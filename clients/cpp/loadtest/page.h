#pragma once

#include <string>

#include "clients/cpp/loadtest/sweep.h"

namespace bitsift {

// Latency against throughput, as an HTML page that has no script and loads nothing.
std::string SweepAsPage(const Sweep& sweep);

}  // namespace bitsift
