#pragma once

#include <memory>
#include <utility>

#include "kernels/backend.h"

namespace bitsift::model {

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
  absl::StatusOr<int64_t> Reserve(std::span<const Op> largest) override {
    return inner_->Reserve(largest);
  }
  int64_t ScratchBytes(std::span<const Op> largest) const override {
    return inner_->ScratchBytes(largest);
  }
  int64_t KvPageBytes(const AttentionShape& shape) const override {
    return inner_->KvPageBytes(shape);
  }
  int64_t LatentPageBytes(const LatentShape& shape) const override {
    return inner_->LatentPageBytes(shape);
  }
  void Upload(void* device, const void* host, int64_t bytes) override {
    inner_->Upload(device, host, bytes);
  }
  void Download(void* host, const void* device, int64_t bytes) override {
    inner_->Download(host, device, bytes);
  }
  void Run(const Op& op) override { inner_->Run(op); }
  void Replay(std::span<const Op> ops) override { inner_->Replay(ops); }
  Fence Mark() override { return inner_->Mark(); }
  absl::Status Wait(Fence fence) override { return inner_->Wait(fence); }

 private:
  absl::StatusOr<std::unique_ptr<Weights>> PackSlices(std::span<const QuantMatrix* const> slices,
                                                      Residence residence) override {
    return inner_->Pack(slices, residence);
  }

  std::unique_ptr<Backend> inner_;
};

}  // namespace bitsift::model
