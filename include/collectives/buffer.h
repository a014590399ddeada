// Borrowed, typed views of the memory that operations read and write.
#pragma once

#include <collectives/types.h>

#include <concepts>
#include <cstddef>
#include <ranges>
#include <type_traits>

namespace collectives {

/// A C++ type that has a DataType.
template <class T>
concept Element =
    std::same_as<T, float> || std::same_as<T, double> || std::same_as<T, Float16> ||
    std::same_as<T, BFloat16> || std::same_as<T, Float8E4M3> || std::same_as<T, Float8E5M2> ||
    std::same_as<T, std::byte> ||
    (std::integral<T> && !std::same_as<T, bool> && (sizeof(T) == 1 || sizeof(T) == 4 || sizeof(T) == 8));

/// Plain char counts as uint8, so that ranks agree whatever its sign on their machines.
template <Element T>
constexpr DataType data_type_of() noexcept {
  if constexpr (std::same_as<T, float>) {
    return DataType::float32;
  } else if constexpr (std::same_as<T, double>) {
    return DataType::float64;
  } else if constexpr (std::same_as<T, Float16>) {
    return DataType::float16;
  } else if constexpr (std::same_as<T, BFloat16>) {
    return DataType::bfloat16;
  } else if constexpr (std::same_as<T, Float8E4M3>) {
    return DataType::float8_e4m3;
  } else if constexpr (std::same_as<T, Float8E5M2>) {
    return DataType::float8_e5m2;
  } else if constexpr (sizeof(T) == 1) {
    return std::same_as<T, signed char> ? DataType::int8 : DataType::uint8;
  } else if constexpr (sizeof(T) == 4) {
    return std::is_signed_v<T> ? DataType::int32 : DataType::uint32;
  } else {
    return std::is_signed_v<T> ? DataType::int64 : DataType::uint64;
  }
}

/// Contiguous elements in CPU memory: std::vector<float>, std::span<std::int64_t>, an array...
template <class R>
concept ElementRange =
    std::ranges::contiguous_range<R> && std::ranges::sized_range<R> && Element<std::ranges::range_value_t<R>>;

/// A container whose elements die with the expression that made it.
template <class R>
concept TemporaryRange = ElementRange<R> && !std::ranges::borrowed_range<R>;

/// Memory that an operation only reads. It needs no more than its element's alignment.
class ConstBuffer {
 public:
  /// An empty buffer, for an argument that only the root needs.
  constexpr ConstBuffer() noexcept = default;
  constexpr ConstBuffer(const void* data, std::size_t count, DataType type,
                        Device device = Device::cpu()) noexcept
      : data_(data), count_(count), type_(type), device_(device) {}
  template <ElementRange R>
  constexpr ConstBuffer(R&& range)
      : ConstBuffer(std::ranges::data(range), std::ranges::size(range),
                    data_type_of<std::ranges::range_value_t<R>>()) {}

  constexpr const void* data() const noexcept { return data_; }
  constexpr std::size_t count() const noexcept { return count_; }
  constexpr std::size_t size_bytes() const noexcept { return count_ * size_of(type_); }
  constexpr DataType type() const noexcept { return type_; }
  constexpr Device device() const noexcept { return device_; }

 private:
  const void* data_ = nullptr;
  std::size_t count_ = 0;
  DataType type_ = DataType::uint8;
  Device device_ = Device::cpu();
};

/// Memory that an operation may write. It converts to a ConstBuffer.
class Buffer : public ConstBuffer {
 public:
  constexpr Buffer() noexcept = default;
  constexpr Buffer(void* data, std::size_t count, DataType type, Device device = Device::cpu()) noexcept
      : ConstBuffer(data, count, type, device) {}
  template <ElementRange R>
    requires(!std::is_const_v<std::remove_reference_t<std::ranges::range_reference_t<R>>>)
  constexpr Buffer(R&& range) : ConstBuffer(range) {}

  constexpr void* data() const noexcept { return const_cast<void*>(ConstBuffer::data()); }
};

/// One send or receive of Communicator::exchange().
class Transfer {
 public:
  static constexpr Transfer send(ConstBuffer data, int peer, int tag = 0) noexcept {
    return {data, peer, tag, true};
  }
  static constexpr Transfer recv(Buffer data, int peer, int tag = 0) noexcept {
    return {data, peer, tag, false};
  }
  template <TemporaryRange R>
  static Transfer send(R&& data, int peer, int tag = 0) = delete;
  template <TemporaryRange R>
  static Transfer recv(R&& data, int peer, int tag = 0) = delete;

  constexpr bool is_send() const noexcept { return is_send_; }
  constexpr ConstBuffer buffer() const noexcept { return buffer_; }
  constexpr int peer() const noexcept { return peer_; }
  constexpr int tag() const noexcept { return tag_; }

 private:
  constexpr Transfer(ConstBuffer buffer, int peer, int tag, bool is_send) noexcept
      : buffer_(buffer), peer_(peer), tag_(tag), is_send_(is_send) {}

  ConstBuffer buffer_;
  int peer_;
  int tag_;
  bool is_send_;
};

}  // namespace collectives
