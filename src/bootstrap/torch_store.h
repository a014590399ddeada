#pragma once

#include <collectives/store.h>

#include <cstdint>
#include <string>
#include <string_view>

#include "net/address.h"

namespace collectives::detail {

/// As much of a client for PyTorch's TCPStore as it takes to pass one key around. torchrun keeps such a
/// store on MASTER_PORT. Failures throw `unavailable`, or `timeout` if it never comes up.
class TorchStore final : public Store {
 public:
  /// Retries until the store is up. `deadline` also bounds every later reply.
  TorchStore(const std::string& host, std::uint16_t port, TimePoint deadline);

  void set(const std::string& key, const std::string& value) override;
  std::optional<std::string> get(const std::string& key, Milliseconds timeout) override;

  const std::string& server_address() const noexcept { return connection_.address; }

 private:
  bool wait_for(const std::string& path, Milliseconds timeout);
  void send(std::string_view bytes);
  std::string receive(std::size_t bytes);
  TimePoint reply_deadline() const;
  [[noreturn]] void fail(std::string_view reason) const;

  std::string label_;
  TimePoint deadline_;
  HostConnection connection_;
};

}  // namespace collectives::detail
