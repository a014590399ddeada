#pragma once

#include <atomic>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "engine.h"

namespace collectives::pytorch {

/// The c10d backend. A call that is not asynchronous has finished when it returns, and like NCCL's
/// returns no work.
class TorchBackend final : public c10d::Backend {
 public:
  using Result = c10::intrusive_ptr<c10d::Work>;
  using Lists = std::vector<Tensors>;

  static constexpr const char* name = "collectives";

  TorchBackend(std::shared_ptr<Engine> engine, std::chrono::milliseconds timeout);
  ~TorchBackend() override;

  Engine& engine() const { return *engine_; }

  Result broadcast(Tensors& tensors, const c10d::BroadcastOptions& opts) override;
  Result allreduce(Tensors& tensors, const c10d::AllreduceOptions& opts) override;
  Result allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& opts) override;
  Result allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& opts) override;
  Result reduce(Tensors& tensors, const c10d::ReduceOptions& opts) override;
  Result allgather(Lists& outputs, Tensors& inputs, const c10d::AllgatherOptions& opts) override;
  Result _allgather_base(at::Tensor& output, at::Tensor& input, const c10d::AllgatherOptions& opts) override;
  Result allgather_coalesced(Lists& outputs, Tensors& inputs, const c10d::AllgatherOptions& opts) override;
  Result allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                         const c10d::AllgatherOptions& opts) override;
  Result gather(Lists& outputs, Tensors& inputs, const c10d::GatherOptions& opts) override;
  Result scatter(Tensors& outputs, Lists& inputs, const c10d::ScatterOptions& opts) override;
  Result reduce_scatter(Tensors& outputs, Lists& inputs, const c10d::ReduceScatterOptions& opts) override;
  Result _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                              const c10d::ReduceScatterOptions& opts) override;
  Result reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                         const c10d::ReduceScatterOptions& opts) override;
  Result alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& opts) override;
  Result alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<std::int64_t>& output_splits,
                       std::vector<std::int64_t>& input_splits, const c10d::AllToAllOptions& opts) override;
  Result barrier(const c10d::BarrierOptions& opts) override;
  /// Every barrier here names all the ranks that are missing.
  void monitoredBarrier(const c10d::BarrierOptions& opts, bool wait_all_ranks) override;

  Result send(Tensors& tensors, int peer, int tag) override;
  Result recv(Tensors& tensors, int peer, int tag) override;
  Result recvAnysource(Tensors& tensors, int tag) override;

  bool supportsSplitting() const override { return true; }
  c10::intrusive_ptr<c10d::Backend> split(const c10::intrusive_ptr<c10d::Store>& store,
                                          const std::vector<int>& ranks,
                                          const c10::intrusive_ptr<Options>& opts) override;

  const std::string getBackendName() const override { return name; }
  c10::intrusive_ptr<Options> getBackendOptions() override;
  void setTimeout(std::chrono::milliseconds timeout) override { timeout_ = timeout; }
  void setSequenceNumberForGroup() override {}
  std::uint64_t getSequenceNumberForGroup() override { return sequence_; }
  void abort() override { engine_->abort(); }
  void shutdown() override { engine_->close({}); }

 private:
  /// `plan()` checks the arguments and gives the Call. `results` are the lists that its future yields.
  template <class CallOpts, class Plan>
  Result start(c10d::OpType type, const char* title, const CallOpts& opts, c10::ArrayRef<Tensors> results,
               const Plan& plan);
  Result transfer(c10d::OpType direction, const Tensors& tensors, int peer, int tag);
  CallOptions options_with(std::chrono::milliseconds timeout) const;

  std::shared_ptr<Engine> engine_;
  Place place_;
  std::atomic<std::chrono::milliseconds> timeout_;
  std::atomic<std::uint64_t> sequence_ = 0;
};

/// PyTorch writes "never" as zero.
inline std::chrono::milliseconds library_timeout(std::chrono::milliseconds timeout) {
  return timeout > kNoTimeout ? timeout : no_timeout;
}

}  // namespace collectives::pytorch
