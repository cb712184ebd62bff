// Runs the cases of gpu-check that need our own code on a GPU.
//
//   gpu_bench FILE
//
// The file has a JSON object on each line, and each is answered by a line on standard output. A
// case that cannot be run ends the program, since CUDA's errors last as long as the process.

#include <fstream>
#include <functional>
#include <iostream>
#include <map>
#include <string>

#include "tests/bench/gpu_bench/kinds.h"
#include "tests/bench/gpu_bench/models.h"
#include "tests/bench/gpu_bench/products.h"

namespace bitsift::bench {
namespace {

void RunCases(std::istream& lines) {
  Products products;
  Models models;
  const std::map<std::string, std::function<Json(const Json&)>> kinds = {
      {"device", DescribeDevice},
      {"read", MeasureRead},
      {"latency", MeasureLatency},
      {"launch", MeasureLaunch},
      {"synchronization", MeasureSynchronization},
      {"cublas", MeasureCublas},
      {"attention", MeasureAttention},
      {"experts", MeasureExperts},
      {"sample", MeasureSample},
      {"dequantize", MeasureDequantize},
      {"product", std::bind_front(&Products::Measure, &products)},
      {"sweep", std::bind_front(&Products::Sweep, &products)},
      {"one_step", std::bind_front(&Models::RunOneStep, &models)},
      {"requests", std::bind_front(&Models::MeasureRequests, &models)},
      {"step", std::bind_front(&Models::MeasureStep, &models)},
      {"timeline", std::bind_front(&Models::TraceStep, &models)},
      {"repeats", std::bind_front(&Models::CheckRepeats, &models)},
      {"agreement", std::bind_front(&Models::CheckAgreement, &models)}};
  for (std::string line; std::getline(lines, line);) {
    const Json spec = Json::parse(line);
    const auto kind = kinds.find(spec.at("kind"));
    if (kind == kinds.end()) throw std::runtime_error("there is no kind " + spec["kind"].dump());
    std::cout << kind->second(spec) << '\n' << std::flush;
  }
}

}  // namespace
}  // namespace bitsift::bench

int main(int argc, char** argv) {
  try {
    if (argc != 2) throw std::runtime_error("usage: gpu_bench FILE");
    std::ifstream file(argv[1]);
    if (!file) throw std::runtime_error(std::string("cannot read ") + argv[1]);
    bitsift::bench::RunCases(file);
  } catch (const std::exception& error) {
    std::cerr << "gpu_bench: " << error.what() << '\n';
    return 1;
  }
}
