#include "channels/fabric/fabric_channels.h"

#include "base/errors.h"
#include "channels/fabric/fabric_endpoint.h"

namespace collectives::detail {
namespace {

class FabricChannels final : public ChannelProvider {
 public:
  ~FabricChannels() override {
    if (!fork_mark_.in_child()) return;
    for (auto& [address, endpoint] : endpoints_) abandon(std::move(endpoint));
  }

  std::string_view name() const noexcept override { return "fabric"; }

  std::unique_ptr<Channel> open(const Ends& ends) override {
    const std::lock_guard lock(mutex_);
    std::shared_ptr<FabricEndpoint>& endpoint = endpoints_[ends.local_address];
    if (!endpoint) endpoint = std::make_shared<FabricEndpoint>(ends.local_address);
    return std::make_unique<MessageChannel>(
        ends.wake, [&](MessageChannel& channel) { return endpoint->make_link(channel); });
  }

 private:
  ForkMark fork_mark_;
  std::mutex mutex_;
  std::map<std::string, std::shared_ptr<FabricEndpoint>> endpoints_;
};

}  // namespace

std::shared_ptr<ChannelProvider> make_fabric_channels() {
  if (const std::string why = why_no_fabric(); !why.empty()) throw Error(ErrorCode::unavailable, why);
  return std::make_shared<FabricChannels>();
}

std::string why_no_fabric() { return libfabric().library.problem; }

}  // namespace collectives::detail
