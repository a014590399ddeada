#pragma once

#include "backends/backend.h"
#include "backends/cpu/collectives.h"

namespace collectives::detail {

class Messenger;
class NetworkExchange;
class Segment;
class TeamLanes;

/// Every backend for CPU buffers. They differ only in which peers a rank shares memory with, and in whose
/// channels reach the others.
class CpuBackend final : public Backend {
 public:
  CpuBackend(const BackendRequest& request, Watch& watch);
  ~CpuBackend() override;

  std::string_view name() const noexcept override { return name_; }
  void run(const Op& op, Stream stream, Watch& watch) override;
  void exchange(std::span<const Transfer> transfers, Stream stream, Watch& watch) override;
  std::shared_ptr<Completion> post(const Transfer& transfer, Stream stream, Watch& watch) override;
  std::shared_ptr<Completion> post_from_any(const Transfer& receive, const OnMatch& on_match, Stream stream,
                                            Watch& watch) override;
  bool can_post_beside_a_call(const Transfer& /*transfer*/) const noexcept override { return true; }
  std::shared_ptr<std::byte> allocate_shared(std::size_t bytes, Watch& watch) override;

  /// Only compares the ranks' signatures, for a collective whose data goes another way.
  void compare(const Op& op, Watch& watch);

 private:
  template <class Body>
  void on_network(Watch& watch, const Body& body);

  std::string name_;
  std::unique_ptr<Segment> segment_;
  std::unique_ptr<TeamLanes> lanes_;
  std::unique_ptr<NetworkExchange> exchange_;
  std::unique_ptr<Transport> transport_;
  std::optional<Collectives> collectives_;
  std::unique_ptr<Messenger> messenger_;
};

}  // namespace collectives::detail
