// The checks that ComputeDevice makes for every engine.
#pragma once

#include <collectives/matrix.h>

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace collectives::detail {

/// "cpu" or "cuda:1".
std::string compute_device_name(Device device);

/// The bytes that a matrix or a buffer covers. Column ranges of one matrix interleave without overlapping.
struct Footprint {
  Footprint(const compute::ConstMatrix& matrix) noexcept;
  Footprint(const ConstBuffer& buffer) noexcept;

  bool overlaps(const Footprint& other) const noexcept;
  friend bool operator==(const Footprint&, const Footprint&) = default;

  std::uintptr_t start = 0;
  std::size_t rows = 1;
  std::size_t width = 0;
  std::size_t stride = 0;
};

/// Each check throws invalid_argument naming the operation and the argument, and allocates only then.
class ArgumentChecks {
 public:
  ArgumentChecks(std::string_view operation, Device device) noexcept
      : operation_(operation), device_(device) {}

  /// From `least` to max_extent.
  void extent(std::string_view name, std::size_t value, std::size_t least = 1) const;
  /// Multiplies `bytes` by `factor`, unless no machine could address the product.
  void grow(std::size_t& bytes, std::size_t factor) const;

  [[noreturn]] void refuse_empty_handle(std::string_view name) const;
  void on_device(std::string_view name, Device device) const;
  /// A real type, at an address that suits it.
  void memory(std::string_view name, const ConstBuffer& buffer) const;
  void type(std::string_view name, const ConstBuffer& buffer, DataType expected) const;
  void weight_type(std::string_view name, DataType type) const;
  /// `count` elements on this device, one for each `each`.
  void vector(std::string_view name, const ConstBuffer& buffer, DataType expected, std::size_t count,
              std::string_view each) const;

  /// On this device and with columns, if it has rows.
  void matrix(std::string_view name, const compute::ConstMatrix& given) const;
  /// `reason` says where the expected shape comes from.
  void matrix(std::string_view name, const compute::ConstMatrix& given, std::size_t rows, std::size_t columns,
              std::string_view reason) const;

  void apart(std::string_view name, const Footprint& written, std::string_view other_name,
             const Footprint& other) const;
  void apart_or_same(std::string_view name, const Footprint& written, std::string_view other_name,
                     const Footprint& other) const;

 private:
  std::string_view operation_;
  Device device_;
};

}  // namespace collectives::detail
