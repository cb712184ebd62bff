#include "server/model/checks/kv_format.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "kernels/quant/float_formats.h"
#include "kernels/reference/reference.h"

namespace bitsift::model {
namespace {

// The deviation that rounding may give any head's scores, in nats, and the layer's values, as a
// share of their own. Even if all layers reach these, perplexity rises by about half a percent.
constexpr double kMostScoreError = 0.1;
constexpr double kMostValueError = 0.1;

// The least precise first. With smoothed keys, int8 is about four times as precise as fp8.
constexpr std::array kTypes = {KvType::kFp8, KvType::kInt8, KvType::kF16, KvType::kF32};

void Round(KvType type, std::span<float> head) {
  reference::RoundToBytes(type, head);
  if (type != KvType::kF16) return;
  for (float& element : head) element = F16ToFloat(FloatToF16(element));
}

// Each channel's statistics over the tokens. Heads count through queries, keys and values.
class Channels {
 public:
  explicit Channels(const AttentionSample& sample)
      : sample_(sample), means_(sample.shape.qkv_width()), squares_(means_), ranges_(means_) {
    const auto tokens = static_cast<double>(sample.tokens());
    for (int64_t token = 0; token < sample.tokens(); ++token) {
      const float* row = Head(token, 0).data();
      for (size_t i = 0; i < means_.size(); ++i) {
        means_[i] += row[i] / tokens;
        squares_[i] += double{row[i]} * row[i] / tokens;
      }
    }
    for (int64_t token = 0; token < sample.tokens(); ++token) {
      const float* row = Head(token, 0).data();
      for (size_t i = 0; i < means_.size(); ++i)
        ranges_[i] =
            std::max(ranges_[i], std::abs(row[i] - (sample.needs_plain_scores ? 0 : means_[i])));
    }
  }

  bool AreFinite() const {
    return std::ranges::all_of(squares_, [](double square) { return std::isfinite(square); });
  }

  // A score's error grows with both the largest scaled key and the length of the scaled query, and
  // the root of their ratio balances the two, as in SmoothQuant.
  KvFormat Smoothed() const {
    // Queries stay within f16 if no scale is above 1, and keys if none is far below.
    constexpr double kLeastScale = 0x1p-8;
    constexpr double kTiny = 1e-20;
    KvFormat format;
    for (int kv_head = 0; kv_head < shape().kv_heads; ++kv_head) {
      const int64_t first = FirstOf(shape().heads + kv_head);
      const std::vector<double> query_squares = QuerySquares(kv_head);
      const double least_square = std::ranges::max(query_squares) * 1e-6 + kTiny;
      std::vector<double> scales(size());
      for (int i = 0; i < size(); ++i) {
        const double query = std::sqrt(std::max(query_squares[i], least_square));
        scales[i] = std::sqrt((ranges_[first + i] + kTiny) / query);
      }
      const double largest = std::ranges::max(scales);
      for (int i = 0; i < size(); ++i) {
        format.means.push_back(sample_.needs_plain_scores ? 0
                                                          : static_cast<float>(means_[first + i]));
        format.scales.push_back(static_cast<float>(std::max(scales[i] / largest, kLeastScale)));
      }
    }
    return format;
  }

  // Whether rounding stays within this share of both limits.
  bool Take(const KvFormat& format, double share = 1) const {
    for (int kv_head = 0; kv_head < shape().kv_heads; ++kv_head) {
      if (!(ScoreError(format, kv_head) <= share * kMostScoreError)) return false;
    }
    return ValueError(format.type) <= share * kMostValueError;
  }

 private:
  const AttentionShape& shape() const { return sample_.shape; }
  int size() const { return shape().head_size; }
  int64_t FirstOf(int head) const { return int64_t{head} * size(); }
  std::span<const float> Head(int64_t token, int head) const {
    return std::span(sample_.qkv).subspan(token * shape().qkv_width() + FirstOf(head), size());
  }

  // Of each channel, over the queries that share the KV head.
  std::vector<double> QuerySquares(int kv_head) const {
    const int group = shape().heads / shape().kv_heads;
    std::vector<double> squares(size());
    for (int head = kv_head * group; head < (kv_head + 1) * group; ++head) {
      for (int i = 0; i < size(); ++i) squares[i] += squares_[FirstOf(head) + i] / group;
    }
    return squares;
  }

  // Rounding errors are independent, so their variances add up over the channels.
  double ScoreError(const KvFormat& format, int kv_head) const {
    const std::vector<double> query_squares = QuerySquares(kv_head);
    std::vector<float> means(size(), 0);
    std::vector<float> scales(size(), 1);
    if (!format.scales.empty()) {
      std::copy_n(&format.means[FirstOf(kv_head)], size(), means.begin());
      std::copy_n(&format.scales[FirstOf(kv_head)], size(), scales.begin());
    }
    std::vector<float> rounded(size());
    double variance = 0;
    for (int64_t token = 0; token < sample_.tokens(); ++token) {
      const std::span<const float> key = Head(token, shape().heads + kv_head);
      for (int i = 0; i < size(); ++i) rounded[i] = (key[i] - means[i]) / scales[i];
      Round(format.type, rounded);
      for (int i = 0; i < size(); ++i) {
        const double error = double{rounded[i]} * scales[i] + means[i] - key[i];
        variance += query_squares[i] * error * error;
      }
    }
    return std::abs(sample_.scale) * std::sqrt(variance / static_cast<double>(sample_.tokens()));
  }

  // Relative to how the values differ from token to token, which an offset does not add to.
  double ValueError(KvType type) const {
    const int first_head = shape().heads + shape().kv_heads;
    std::vector<float> rounded(size());
    double errors = 0;
    double spread = 0;
    for (int64_t token = 0; token < sample_.tokens(); ++token) {
      for (int head = first_head; head < first_head + shape().kv_heads; ++head) {
        const std::span<const float> value = Head(token, head);
        std::ranges::copy(value, rounded.begin());
        Round(type, rounded);
        for (int i = 0; i < size(); ++i) {
          errors += std::pow(double{rounded[i]} - value[i], 2);
          spread += std::pow(value[i] - means_[FirstOf(head) + i], 2);
        }
      }
    }
    return errors == 0 ? 0 : std::sqrt(errors / spread);
  }

  const AttentionSample& sample_;
  std::vector<double> means_;
  std::vector<double> squares_;  // their means
  std::vector<double> ranges_;   // the farthest that a token is from what smoothing subtracts
};

KvFormat FirstHarmless(const Channels& channels, KvFormat format) {
  for (const auto* next = std::ranges::find(kTypes, format.type); *next != KvType::kF32; ++next) {
    format.type = *next;
    if (channels.Take(format)) return format;
  }
  return {KvType::kF32};
}

}  // namespace

bool TakesPlainF16(const AttentionSample& sample) {
  const Channels channels(sample);
  return !channels.AreFinite() || channels.Take({KvType::kF16}, 0.5);
}

KvFormat ChooseKvFormat(const AttentionSample& sample, KvType wanted) {
  const Channels channels(sample);
  // No type would mend such weights, and their requests fail with the reason.
  if (!channels.AreFinite()) return {wanted};
  KvFormat format = channels.Smoothed();
  format.type = wanted;
  return FirstHarmless(channels, format);
}

KvFormat WidenKvFormat(const AttentionSample& sample, const KvFormat& format) {
  const Channels channels(sample);
  return channels.AreFinite() ? FirstHarmless(channels, format) : format;
}

std::optional<std::string> DescribeExceptions(std::span<const KvFormat> layers, KvType wanted) {
  std::vector<std::string> parts;
  for (const KvType type : kTypes) {
    std::vector<size_t> numbers;
    for (size_t layer = 0; layer < layers.size(); ++layer) {
      if (layers[layer].type == type && type != wanted) numbers.push_back(layer);
    }
    if (numbers.empty()) continue;
    parts.push_back(absl::StrFormat("%s in layer%s %s", KvTypeName(type),
                                    numbers.size() > 1 ? "s" : "", absl::StrJoin(numbers, ", ")));
  }
  if (parts.empty()) return std::nullopt;
  return absl::StrFormat("the KV cache is %s, where %s would distort attention",
                         absl::StrJoin(parts, " and "), KvTypeName(wanted));
}

}  // namespace bitsift::model
