#pragma once

#include <memory>
#include <utility>

#include "kernels/backend.h"

namespace bitsift {

// Passes every call on, for a test to override the ones that it watches or spoils.
class ForwardingBackend : public Backend {
 public:
  explicit ForwardingBackend(std::unique_ptr<Backend> inner) : inner_(std::move(inner)) {}

  DeviceInfo device() const override { return inner_->device(); }
  MemoryInfo memory() const override { return inner_->memory(); }
  absl::StatusOr<Buffer> Allocate(int64_t bytes) override { return inner_->Allocate(bytes); }
  absl::StatusOr<Buffer> AllocateStaging(int64_t bytes) override {
    return inner_->AllocateStaging(bytes);
  }
  absl::StatusOr<int> CacheExperts(std::span<const ExpertWeights> layers, int64_t bytes) override {
    return inner_->CacheExperts(layers, bytes);
  }
  absl::StatusOr<int64_t> Reserve(const Limits& limits) override { return inner_->Reserve(limits); }
  int64_t KvPageBytes(const AttentionShape& shape) const override {
    return inner_->KvPageBytes(shape);
  }
  void Upload(void* device, const void* host, int64_t bytes) override {
    inner_->Upload(device, host, bytes);
  }
  void Download(void* host, const void* device, int64_t bytes) override {
    inner_->Download(host, device, bytes);
  }
  void RecordTokens(const RecordTokensOp& op) override { inner_->RecordTokens(op); }
  void GatherRows(const GatherRowsOp& op) override { inner_->GatherRows(op); }
  void Dequantize(const DequantizeOp& op) override { inner_->Dequantize(op); }
  void Linear(const LinearOp& op) override { inner_->Linear(op); }
  void ChosenRows(const ChosenRowsOp& op) override { inner_->ChosenRows(op); }
  void Rescore(const RescoreOp& op) override { inner_->Rescore(op); }
  void Route(const RouteOp& op) override { inner_->Route(op); }
  void Experts(const ExpertsOp& op) override { inner_->Experts(op); }
  void Attention(const AttentionOp& op) override { inner_->Attention(op); }
  void AddNormed(const AddNormedOp& op) override { inner_->AddNormed(op); }
  void SoftCap(const SoftCapOp& op) override { inner_->SoftCap(op); }
  void Shortlist(const ShortlistOp& op) override { inner_->Shortlist(op); }
  void Mask(const MaskOp& op) override { inner_->Mask(op); }
  void Bias(const BiasOp& op) override { inner_->Bias(op); }
  void Logprobs(const LogprobsOp& op) override { inner_->Logprobs(op); }
  void Sample(const SampleOp& op) override { inner_->Sample(op); }
  void Repeat(uint64_t key, absl::FunctionRef<void()> work) override { inner_->Repeat(key, work); }
  Fence Mark() override { return inner_->Mark(); }
  absl::Status Wait(Fence fence) override { return inner_->Wait(fence); }

 private:
  absl::StatusOr<std::unique_ptr<Weights>> PackSlices(std::span<const QuantMatrix* const> slices,
                                                      Residence residence) override {
    return inner_->Pack(slices, residence);
  }

  std::unique_ptr<Backend> inner_;
};

}  // namespace bitsift
