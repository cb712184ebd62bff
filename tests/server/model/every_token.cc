#include "tests/server/model/every_token.h"

#include <algorithm>
#include <cmath>
#include <deque>

#include "kernels/devices.h"
#include "kernels/reference/reference.h"
#include "tests/kernels/device_data.h"
#include "tests/server/model/forwarding_backend.h"

namespace bitsift::model {
namespace {

// What a router made of one token.
struct Routing {
  std::vector<float> logits;
  std::vector<int32_t> experts;
  std::vector<float> weights;
};

Routing RoutingOf(Backend& backend, const RouteOp& op, int64_t token) {
  const DeviceData data(backend);
  const int choices = op.routes.choices;
  return {data.Get(op.logits + token * (op.experts + op.extra_width), op.experts),
          data.Get(op.routes.experts + token * choices, choices),
          data.Get(op.routes.weights + token * choices, choices)};
}

class RouteRecorder final : public ForwardingBackend {
 public:
  explicit RouteRecorder(std::deque<Routing>& routings)
      : ForwardingBackend(Require(OpenDevice("reference", 1)).backend), routings_(routings) {}

  bool loaded = false;  // how a model is probed at load depends on the device

  void Run(const Op& op) override {
    ForwardingBackend::Run(op);
    const auto* route = std::get_if<RouteOp>(&op);
    for (int token = 0; loaded && route != nullptr && token < route->tokens; ++token)
      routings_.push_back(RoutingOf(*this, *route, token));
  }

 private:
  std::deque<Routing>& routings_;
};

// The device under test, for the same steps as the recorder had.
class RouteFollower final : public ForwardingBackend {
 public:
  RouteFollower(const Trial& trial, std::deque<Routing> routings)
      : ForwardingBackend(Require(OpenDevice(trial.device, 2)).backend),
        trial_(trial),
        is_mixture_(!routings.empty()),
        routings_(std::move(routings)) {}

  bool loaded = false;

  // The most by which the reference preferred an expert to one that the device chose in its place.
  double widest_tie() const { return widest_tie_; }

  void Run(const Op& op) override {
    ForwardingBackend::Run(Planted(op));
    if (const auto* route = std::get_if<RouteOp>(&op)) Follow(*route);
  }

  void Replay(std::span<const Op> ops) override {
    // The host cannot look at routes in the middle of a graph.
    if (is_mixture_) return Backend::Replay(ops);  // NOLINT(bugprone-parent-virtual-call)
    std::vector<Op> planted;
    planted.reserve(ops.size());
    for (const Op& op : ops) planted.push_back(Planted(op));
    ForwardingBackend::Replay(planted);
  }

 private:
  void Follow(const RouteOp& op) {
    const int64_t choices = op.routes.choices;
    for (int token = 0; loaded && token < op.tokens; ++token, routings_.pop_front()) {
      const Routing& right = routings_.at(0);
      const Routing own = RoutingOf(*this, op, token);
      if (std::ranges::is_permutation(own.experts, right.experts)) continue;
      widest_tie_ = std::max(widest_tie_, TieOf(op, own, right));
      Upload(op.routes.experts + token * choices, right.experts.data(), choices * 4);
      Upload(op.routes.weights + token * choices, right.weights.data(), choices * 4);
      Require(Finish());
    }
  }

  double TieOf(RouteOp op, const Routing& own, const Routing& right) {
    double tie = 0;
    if (op.bias == nullptr && op.groups == 1) {
      for (int rank = 0; rank < op.routes.choices; ++rank)
        tie = std::max<double>(
            tie, right.logits[right.experts[rank]] - right.logits.at(own.experts[rank]));
      return tie;
    }
    // Logits alone do not rank these. The choice must follow from the device's own, which must lie
    // near the right ones.
    const std::vector<float> bias =
        DeviceData(*this).Get(op.bias, op.bias != nullptr ? op.experts : 0);
    Routing derived = own;
    op.tokens = 1;
    op.logits = own.logits.data();
    op.routes = {op.routes.choices, derived.experts.data(), derived.weights.data()};
    op.bias = bias.empty() ? nullptr : bias.data();
    op.factors = nullptr;
    reference::Run(op);
    if (!std::ranges::is_permutation(derived.experts, own.experts)) return INFINITY;
    for (int i = 0; i < op.experts; ++i)
      tie = std::max<double>(tie, std::abs(own.logits[i] - right.logits[i]));
    return tie;
  }

  Op Planted(Op op) const {
    auto* attention = std::get_if<AttentionOp>(&op);
    if (attention != nullptr && trial_.plants_wrong_position && attention->batch.longest_run == 1)
      attention->rope += attention->rope_size();
    return op;
  }

  const Trial& trial_;
  bool is_mixture_;
  std::deque<Routing> routings_;
  double widest_tie_ = 0;
};

}  // namespace

testing::AssertionResult ScoresEveryToken(const Trial& trial) {
  const std::vector<int32_t>& tokens = trial.expected.tokens;
  ModelOptions options{.weights = trial.weights, .max_batch = 2, .speculation = trial.speculation};
  std::deque<Routing> routings;
  const auto load = [&](auto backend) {
    bool& loaded = backend->loaded;
    auto model = Require(LoadModel(trial.model, std::move(backend), options));
    loaded = true;
    return model;
  };
  const auto score = [&](Model& model) {
    return trial.score ? trial.score(model, tokens) : ScoreDecoding(model, tokens, kDecodeSteps);
  };
  std::vector<float> expected = score(*load(std::make_unique<RouteRecorder>(routings)));
  if (!trial.expected.logprobs.empty()) expected = trial.expected.logprobs;

  auto backend = std::make_unique<RouteFollower>(trial, std::move(routings));
  const RouteFollower& follower = *backend;
  options.kv_type = trial.kv_type;
  const auto model = load(std::move(backend));
  const std::vector<float> actual = score(*model);
  for (size_t i = 0; i < actual.size(); ++i) {
    if (std::abs(actual[i] - expected.at(i)) <= trial.tolerance.each) continue;
    if (trial.score) {
      return testing::AssertionFailure()
             << "score " << i << " is " << actual[i] << ", expected " << expected[i];
    }
    return testing::AssertionFailure()
           << (i + 1 + kDecodeSteps < tokens.size() ? "the prompt" : "a decode step")
           << " gives token " << i + 1 << " the score " << actual[i] << ", expected "
           << expected[i];
  }
  if (const double mean = MeanDifference(actual, expected); mean >= trial.tolerance.mean)
    return testing::AssertionFailure() << "the scores are off by " << mean << " on average";
  if (follower.widest_tie() <= trial.tolerance.each) return testing::AssertionSuccess();
  return testing::AssertionFailure()
         << "a router chose an expert that is worse by " << follower.widest_tie();
}

testing::AssertionResult DecodesAsItScoresAPrompt(const std::filesystem::path& model,
                                                  const std::vector<int32_t>& tokens) {
  const auto cpu = Load(model, "cpu");
  if (ScoreDecoding(*cpu, tokens, kDecodeSteps) == ScoreDecoding(*cpu, tokens, 0))
    return testing::AssertionSuccess();
  return testing::AssertionFailure() << "decode steps give other bits than a prompt";
}

Expected Shortened(Expected expected, int tokens) {
  expected.tokens.resize(std::min<size_t>(tokens, expected.tokens.size()));
  expected.logprobs.resize(expected.tokens.size() - 1);
  return expected;
}

}  // namespace bitsift::model
