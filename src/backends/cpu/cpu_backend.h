#pragma once

#include "backends/backend.h"
#include "backends/cpu/collectives.h"

namespace collectives::detail {

class Mesh;
class Messenger;
class Segment;

/// The shm, gloo and shm+gloo backends. They differ only in which peers a rank shares memory with.
class CpuBackend final : public Backend {
 public:
  CpuBackend(BackendKind kind, Watch& watch);
  ~CpuBackend() override;

  std::string_view name() const noexcept override { return name_; }
  void run(const Op& op, Stream /*stream*/, Watch& watch) override { collectives_->run(op, watch); }
  void exchange(std::span<const Transfer> transfers, Stream stream, Watch& watch) override;
  std::shared_ptr<Completion> post(const Transfer& transfer, Stream stream, Watch& watch) override;
  bool can_post_beside_a_call(const Transfer& /*transfer*/) const noexcept override { return true; }
  std::shared_ptr<std::byte> allocate_shared(std::size_t bytes, Watch& watch) override;

  /// Only compares the ranks' signatures, for a collective whose data goes another way.
  void compare(const Op& op, Watch& watch) {
    transport_->begin(
        {.kind = op.kind, .root = op.root, .in_counts = op.in_counts, .out_counts = op.out_counts}, watch);
  }

 private:
  std::string_view name_;
  std::unique_ptr<Segment> segment_;
  std::unique_ptr<Mesh> mesh_;
  std::unique_ptr<Transport> transport_;
  std::optional<Collectives> collectives_;
  std::unique_ptr<Messenger> messenger_;
};

}  // namespace collectives::detail
