// The small value types that the rest of the API is written in.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <string_view>

namespace collectives {

/// Other types can be moved as uint8.
enum class DataType {
  int8,
  uint8,
  int32,
  uint32,
  int64,
  uint64,
  float16,
  bfloat16,
  float32,
  float64,
  float8_e4m3,
  float8_e5m2
};

/// The bitwise reductions take integers only.
enum class ReduceOp { sum, product, min, max, avg, bit_and, bit_or, bit_xor };

enum class BackendKind { automatic, shm, gloo, nccl, tcp, fabric };

enum class LogLevel { off, error, warn, info, debug };

/// The bytes in one element, or 0 for a value that is not a DataType.
constexpr std::size_t size_of(DataType type) noexcept {
  switch (type) {
    case DataType::int8:
    case DataType::uint8:
    case DataType::float8_e4m3:
    case DataType::float8_e5m2:
      return 1;
    case DataType::float16:
    case DataType::bfloat16:
      return 2;
    case DataType::int32:
    case DataType::uint32:
    case DataType::float32:
      return 4;
    case DataType::int64:
    case DataType::uint64:
    case DataType::float64:
      return 8;
  }
  return 0;
}

/// The enumerator's name, except that BackendKind::automatic is "auto", as in the environment.
std::string_view to_string(DataType type) noexcept;
std::string_view to_string(ReduceOp op) noexcept;
std::string_view to_string(BackendKind kind) noexcept;

/// The library's version, "major.minor.patch".
std::string_view version() noexcept;

/// An IEEE half-precision number, for storage. Conversion from float rounds to nearest, ties to even.
struct Float16 {
  Float16() = default;
  explicit Float16(float value) noexcept;
  explicit operator float() const noexcept;

  std::uint16_t bits = 0;
};

/// The upper half of a float, for storage. Conversion from float rounds to nearest, ties to even.
struct BFloat16 {
  BFloat16() = default;
  explicit BFloat16(float value) noexcept;
  explicit operator float() const noexcept;

  std::uint16_t bits = 0;
};

/// The OCP's E4M3, PyTorch's float8_e4m3fn, for storage. It has no infinity, so conversion from float gives
/// NaN for what does not round to 448 or less. It rounds to nearest, ties to even.
struct Float8E4M3 {
  Float8E4M3() = default;
  explicit Float8E4M3(float value) noexcept;
  explicit operator float() const noexcept;

  std::uint8_t bits = 0;
};

/// The OCP's E5M2, the upper half of a Float16, for storage. Conversion from float rounds to nearest, ties to
/// even.
struct Float8E5M2 {
  Float8E5M2() = default;
  explicit Float8E5M2(float value) noexcept;
  explicit operator float() const noexcept;

  std::uint8_t bits = 0;
};

/// Where memory lives.
class Device {
 public:
  static constexpr Device cpu() noexcept { return Device(the_cpu); }
  static constexpr Device cuda(int index = 0) noexcept { return Device(index); }

  constexpr bool is_cpu() const noexcept { return index_ == the_cpu; }
  constexpr bool is_cuda() const noexcept { return !is_cpu(); }
  /// The CUDA device's ordinal; 0 for the CPU.
  constexpr int index() const noexcept { return is_cpu() ? 0 : index_; }

  friend constexpr bool operator==(Device, Device) = default;

 private:
  static constexpr int the_cpu = std::numeric_limits<int>::min();

  constexpr explicit Device(int index) noexcept : index_(index) {}

  // One word leaves a Buffer without padding. With padding, copying one stalled a small call.
  int index_;
};

/// A borrowed cudaStream_t, which converts to it. The default is CUDA's default stream.
class Stream {
 public:
  constexpr Stream() noexcept = default;
  constexpr Stream(void* handle) noexcept : handle_(handle) {}

  constexpr void* handle() const noexcept { return handle_; }

  friend constexpr bool operator==(Stream, Stream) = default;

 private:
  void* handle_ = nullptr;
};

/// Waits for as long as the peers live. A lost peer is still noticed.
inline constexpr std::chrono::milliseconds no_timeout = std::chrono::milliseconds::max();

struct CallOptions {
  /// Orders a call on CUDA buffers, or a barrier. Calls on CPU buffers ignore it.
  Stream stream{};
  /// How long the call may go without progress. The default is the group's.
  std::optional<std::chrono::milliseconds> timeout{};
  /// Lets an all_reduce cross the network in 8 bits, at a bounded cost in accuracy. It must be a sum or an
  /// avg of float32, float16 or bfloat16, and all ranks must ask for it. Other calls ignore it.
  bool quantize = false;
};

/// What one rank has moved for a group's collectives on CPU buffers.
struct Traffic {
  /// Sent, without the network's own headers.
  std::uint64_t network_bytes = 0;
  /// How often it has waited for the network.
  std::uint64_t network_rounds = 0;
  /// Copied into shared memory, and read from there. Messages of a few KiB are not counted.
  std::uint64_t shared_bytes_written = 0;
  std::uint64_t shared_bytes_read = 0;
};

}  // namespace collectives
