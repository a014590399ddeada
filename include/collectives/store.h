#pragma once

#include <chrono>
#include <optional>
#include <string>

namespace collectives {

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

}  // namespace collectives
