// Named tensors, for the messages whose contents the receiver does not know. See GroupCoordinator.
#pragma once

#include <collectives/buffer.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace collectives {

/// Contiguous elements with a shape. Copies share the elements.
struct Tensor {
  Buffer data{};
  /// The sizes multiply to data.count(). A scalar has none.
  std::vector<std::int64_t> shape{};
  /// Keeps `data` alive. It is null in a tensor that borrows its memory.
  std::shared_ptr<void> owner{};
};

/// Tensors by name, in the order in which the names were first set.
class TensorDict {
 public:
  using Entry = std::pair<std::string, Tensor>;

  /// Adds the tensor, or replaces the one of that name.
  void set(std::string_view name, Tensor tensor);
  /// Throws invalid_argument if there is no such name.
  const Tensor& at(std::string_view name) const;
  bool contains(std::string_view name) const noexcept;

  std::size_t size() const noexcept { return entries_.size(); }
  bool empty() const noexcept { return entries_.empty(); }
  std::vector<Entry>::const_iterator begin() const noexcept { return entries_.begin(); }
  std::vector<Entry>::const_iterator end() const noexcept { return entries_.end(); }

 private:
  std::vector<Entry> entries_;
};

/// A tensor that is about to arrive.
struct TensorSpec {
  std::string name{};
  std::vector<std::int64_t> shape{};
  DataType type = DataType::uint8;
  /// The CPU for a tensor sent from there, and otherwise the receiving coordinator's device().
  Device device = Device::cpu();
  std::size_t size_bytes = 0;
};

/// Returns size_bytes of memory on that device, aligned for the type, which becomes the tensor's `owner`.
/// It may return null for an empty tensor. It must not call the group.
using TensorAllocator = std::function<std::shared_ptr<void>(const TensorSpec&)>;

}  // namespace collectives
