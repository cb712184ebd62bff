# The library headers that most units include, compiled once. They would hide a missing include, and
# ccache and clang-tidy cannot use them, so only scripts/run's build has them.

file(CONFIGURE OUTPUT precompiled.cc CONTENT "")
add_library(bitsift_precompiled OBJECT ${PROJECT_BINARY_DIR}/precompiled.cc)
target_link_libraries(bitsift_precompiled PRIVATE absl::statusor nlohmann_json::nlohmann_json)
target_precompile_headers(bitsift_precompiled PRIVATE
  <algorithm> <atomic> <chrono> <cmath> <condition_variable> <filesystem> <functional> <map>
  <mutex> <random> <set> <span> <thread> <variant>
  <absl/container/flat_hash_map.h> <absl/status/statusor.h> <absl/strings/str_cat.h>
  <absl/strings/str_format.h> <absl/strings/str_join.h> <absl/strings/str_split.h>
  <absl/synchronization/mutex.h> <absl/time/time.h> <nlohmann/json.hpp>)
