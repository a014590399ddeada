#pragma once

#include <atomic>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "engine.h"

namespace collectives::pytorch {

/// The c10d backend. A call that is not asynchronous has finished when it returns, and like NCCL's
/// returns no work, unless PyTorch's profiler or flight recorder needs one.
class TorchBackend final : public c10d::Backend {
 public:
  using Result = c10::intrusive_ptr<c10d::Work>;
  using Lists = std::vector<Tensors>;

  static constexpr const char* name = "collectives";

  /// The ranks of the default group are PyTorch's global ranks.
  enum class Role { default_group, subgroup };

  TorchBackend(std::shared_ptr<Engine> engine, std::chrono::milliseconds timeout, Role role);
  /// Has no members until reconfigure(). They then meet through `store`.
  TorchBackend(c10::intrusive_ptr<c10d::Store> store, int rank, int size, std::chrono::milliseconds timeout);
  ~TorchBackend() override;

  Engine& engine() const;
  std::chrono::milliseconds timeout() const { return timeout_; }
  /// Called by the members alone. `ranks` are this group's.
  c10::intrusive_ptr<TorchBackend> subgroup(const std::vector<int>& ranks, const std::string& group_name,
                                            std::chrono::milliseconds timeout,
                                            Role role = Role::subgroup) const;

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
  /// This overrides a function that PyTorch 2.13 lacks.
  Result gather_single(at::Tensor& output, at::Tensor& input, const c10d::GatherOptions& opts);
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
  bool supportsShrinking() const override { return true; }
  c10::intrusive_ptr<c10d::Backend> shrink(const std::vector<std::int64_t>& ranks_to_exclude, int flags,
                                           const c10::intrusive_ptr<Options>& opts) override;
#ifdef C10D_BACKEND_HAS_RECONFIGURE
  bool supportsReconfigure() const override { return true; }
  c10d::ReconfigureHandle get_reconfigure_handle() const override;
  Result reconfigure(const c10d::ReconfigureOptions& opts) override;
#endif

  const std::string getBackendName() const override { return name; }
  c10::intrusive_ptr<Options> getBackendOptions() override;
  void setTimeout(std::chrono::milliseconds timeout) override { timeout_ = timeout; }
  void setSequenceNumberForGroup() override {}
  std::uint64_t getSequenceNumberForGroup() override { return sequence_; }
  void abort() override;
  void shutdown() override;

 private:
  /// `plan()` checks the arguments and gives the Call. `results` are the lists that its future yields.
  template <class CallOpts, class Plan>
  Result start(c10d::OpType type, const char* title, const CallOpts& opts, c10::ArrayRef<Tensors> inputs,
               c10::ArrayRef<Tensors> results, const Plan& plan);
  Result transfer(c10d::OpType direction, const Tensors& tensors, std::optional<int> peer, int tag);
  const std::shared_ptr<const flight_recorder::Group>& recorded_group();
  CallOptions options_with(std::chrono::milliseconds timeout) const;

  std::shared_ptr<Engine> engine_;
  Place place_;
  Role role_;
  std::atomic<std::chrono::milliseconds> timeout_;
  std::atomic<std::uint64_t> sequence_ = 0;
  std::once_flag describe_once_;
  std::shared_ptr<const flight_recorder::Group> recorded_group_;
  /// These two are set only in a backend that was made to be reconfigured.
  c10::intrusive_ptr<c10d::Store> store_;
  std::string handle_;
};

/// PyTorch writes "never" as zero.
inline std::chrono::milliseconds library_timeout(std::chrono::milliseconds timeout) {
  return timeout > kNoTimeout ? timeout : no_timeout;
}

}  // namespace collectives::pytorch
