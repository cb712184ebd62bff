#include "server/model/spec/rope.h"

#include <cmath>

namespace bitsift::model {

// The angle is rounded to float, as in `transformers`: far into a context the difference shows.
void WriteRopeRow(std::span<const float> frequencies, float magnitude, int64_t position,
                  float* row) {
  for (size_t i = 0; i < frequencies.size(); ++i) {
    const float angle = static_cast<float>(position) * frequencies[i];
    row[i] = magnitude * std::cos(angle);
    row[frequencies.size() + i] = magnitude * std::sin(angle);
  }
}

std::vector<float> RopeTable(std::span<const float> frequencies, float magnitude, int positions,
                             ThreadPool& pool) {
  const int64_t size = 2 * std::ssize(frequencies);
  std::vector<float> table(positions * size);
  pool.ParallelFor(positions, 256, [&](int64_t begin, int64_t end, int /*thread*/) {
    for (int64_t position = begin; position < end; ++position)
      WriteRopeRow(frequencies, magnitude, position, &table[position * size]);
  });
  return table;
}

}  // namespace bitsift::model
