// The tests that every back end must pass. A test program instantiates them:
//
//   INSTANTIATE_TEST_SUITE_P(Cpu, BackendTest, testing::Values(subject), SubjectName);
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "kernels/backend.h"
#include "tests/testing.h"

namespace bitsift {

// What a back end multiplies in, which decides how far from the reference it may be.
enum class Arithmetic {
  kInt8OrF32,  // int8 activations with integer codecs; float32 otherwise
  k16Bit,      // f16 operands, or bf16 with bf16 weights
  kInt8,       // a GPU's 8-bit activations, with weights rounded to the same type
  kFp8,
};

struct Subject {
  std::string name;
  std::function<absl::StatusOr<std::unique_ptr<Backend>>()> create;
  Arithmetic arithmetic;
  // Whether a device that cannot be opened fails the tests, or skips them.
  bool required = false;
};

inline std::string SubjectName(const testing::TestParamInfo<Subject>& info) {
  return info.param.name;
}

class BackendTest : public testing::TestWithParam<Subject> {
 protected:
  void SetUp() override;

  std::unique_ptr<Backend> backend;
  std::unique_ptr<Backend> reference;
};

// The linear cases of at least this many tokens.
void CheckLinearCases(Backend& backend, Arithmetic arithmetic, int least_tokens = 0);

// Dequantizes the far end of a stack of over 2^31 weights, which takes over a gigabyte.
void CheckHugeStack(Backend& backend);

}  // namespace bitsift
