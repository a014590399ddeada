#pragma once

#include <collectives/store.h>

#include <torch/csrc/distributed/c10d/Store.hpp>

#include "backend.h"

namespace collectives::pytorch {

/// PyTorch's store, on the library's. It serves a job that has no TCPStore, and brings the backend that the
/// rendezvous has formed to the default group.
class JobStore final : public c10d::Store {
 public:
  explicit JobStore(const GroupStore& keys, c10::intrusive_ptr<TorchBackend> backend = {})
      : keys_(keys), backend_(std::move(backend)) {}

  /// Null unless `store` is a JobStore under any prefixes, whose backend has not been taken yet.
  static c10::intrusive_ptr<TorchBackend> take_backend_from(const c10::intrusive_ptr<c10d::Store>& store);

  c10::intrusive_ptr<c10d::Store> clone() override;
  void set(const std::string& key, const std::vector<std::uint8_t>& value) override;
  std::vector<std::uint8_t> compareSet(const std::string& key, const std::vector<std::uint8_t>& expected,
                                       const std::vector<std::uint8_t>& value) override;
  std::vector<std::uint8_t> get(const std::string& key) override;
  std::int64_t add(const std::string& key, std::int64_t amount) override;
  bool deleteKey(const std::string& key) override;
  bool check(const std::vector<std::string>& keys) override;
  std::int64_t getNumKeys() override;
  void wait(const std::vector<std::string>& keys) override { wait(keys, timeout_); }
  void wait(const std::vector<std::string>& keys, const std::chrono::milliseconds& timeout) override;

 private:
  std::string await_key(const std::string& key, std::chrono::milliseconds timeout);

  GroupStore keys_;
  c10::intrusive_ptr<TorchBackend> backend_;
};

}  // namespace collectives::pytorch
