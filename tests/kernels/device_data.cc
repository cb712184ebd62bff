#include "tests/kernels/device_data.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <numeric>

#include "kernels/random.h"

namespace bitsift {

Batch DeviceData::PutBatch(const std::vector<RunCase>& runs,
                           const std::vector<std::vector<int32_t>>& tables, int window) {
  Batch batch;
  std::vector<int32_t> positions;
  std::vector<int32_t> token_sequences;
  std::vector<int32_t> run_starts = {0};
  std::vector<int32_t> page_starts;
  std::vector<int32_t> pages;
  for (const RunCase& run : runs) {
    for (int i = 0; i < run.length; ++i) {
      positions.push_back(run.position + i);
      token_sequences.push_back(batch.sequences);
    }
    batch.tokens += run.length;
    batch.longest_run = std::max(batch.longest_run, run.length);
    batch.longest_context = std::max(batch.longest_context, run.position + run.length);
    run_starts.push_back(batch.tokens);
    const int freed = AttentionOp{.window = window}.FirstSeenFrom(run.position) / kPageTokens;
    page_starts.push_back(static_cast<int32_t>(pages.size()) - freed);
    const std::vector<int32_t>& table = tables[batch.sequences++];
    pages.insert(pages.end(), table.begin() + freed, table.begin() + PagesOf({run}));
  }
  batch.positions = Put(positions);
  batch.token_sequences = Put(token_sequences);
  batch.run_starts = Put(run_starts);
  batch.page_starts = Put(page_starts);
  batch.pages = window > 0 ? PutAfterGuardPage(pages) : Put(pages);
  return batch;
}

const int32_t* DeviceData::PutAfterGuardPage(const std::vector<int32_t>& values) {
  // On a GPU, a memory checker sees any access outside an allocation.
  if (!backend_.device().shares_host_memory) return Put(values);
  const size_t guard_bytes = sysconf(_SC_PAGESIZE);
  const size_t guard_entries = guard_bytes / sizeof(int32_t);
  std::vector<int32_t> guarded(guard_entries);
  guarded.insert(guarded.end(), values.begin(), values.end());
  int32_t* guard = Put(guarded);
  if (mprotect(guard, guard_bytes, PROT_NONE) != 0) throw std::runtime_error("mprotect failed");
  return guard + guard_entries;
}

int64_t PagesOf(const std::vector<RunCase>& runs) {
  int64_t pages = 0;
  for (const RunCase& run : runs) pages += CeilDiv(run.position + run.length, kPageTokens);
  return pages;
}

std::vector<std::vector<int32_t>> ShuffledTables(const std::vector<RunCase>& runs) {
  std::vector<int32_t> pages(PagesOf(runs));
  std::iota(pages.begin(), pages.end(), 0);
  std::ranges::sort(pages, {}, [](int32_t page) { return RandomBits(0, page); });
  std::vector<std::vector<int32_t>> tables;
  auto next = pages.begin();
  for (const RunCase& run : runs) {
    next += std::ssize(tables.emplace_back(next, next + PagesOf({run})));
  }
  return tables;
}

std::vector<float> RandomFloats(int64_t count, uint64_t seed, float low, float high) {
  std::vector<float> values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = low + (high - low) * RandomUnit(seed, i);
  return values;
}

}  // namespace bitsift
