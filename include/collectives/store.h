#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <string>

namespace collectives {

namespace detail {
class GroupStoreClient;
}

class GroupCoordinator;

/// A key-value store that all ranks already share, such as a framework's own. init() uses it only to
/// publish the address and token of the library's store, and keeps no reference to it.
class Store {
 public:
  virtual ~Store() = default;

  /// Creates or overwrites a key.
  virtual void set(const std::string& key, const std::string& value) = 0;
  /// The key's value once it exists, or nullopt if it does not within `timeout`.
  virtual std::optional<std::string> get(const std::string& key, std::chrono::milliseconds timeout) = 0;
};

/// A group's own keys in the job's store, for a framework or library that wants a store to start from. Any
/// threads may use it at once, and a copy has the same keys.
///
/// It connects at its first use. The store lasts as long as its host does, so once that is lost every call
/// throws ErrorCode::unavailable. A key may have 4,000 bytes, and a value 16 MiB.
class GroupStore final : public Store {
 public:
  /// Involves no other rank, and does not keep the group alive.
  explicit GroupStore(const GroupCoordinator& group);

  void set(const std::string& key, const std::string& value) override;
  std::optional<std::string> get(const std::string& key, std::chrono::milliseconds timeout) override;
  /// Returns what the key held, and sets it if that was `expected`. nullopt stands for no such key.
  std::optional<std::string> compare_and_set(const std::string& key,
                                             const std::optional<std::string>& expected,
                                             const std::string& value);
  /// Returns whether the key existed.
  bool erase(const std::string& key);

 private:
  std::shared_ptr<detail::GroupStoreClient> client_;
};

}  // namespace collectives
