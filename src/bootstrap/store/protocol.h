// What a store's clients and server say to each other.
//
// A frame is a 32-bit size and that many bytes: a Request or Reply byte, then fields as base/wire.h
// encodes them. A client starts with `hello`, and sends nothing until its last request is answered.
#pragma once

#include <collectives/error.h>

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "base/wire.h"

namespace collectives::detail {

/// The frame layout, these two fields at the start of `hello`, and `failed` stay the same in every version.
inline constexpr std::uint32_t store_magic = 0x5453'4C43;
inline constexpr std::uint32_t store_protocol_version = 2;

enum class Request : std::uint8_t {
  hello,          ///< magic, version, ticket, token -> ok(magic)
  set,            ///< key, value -> ok
  get,            ///< key, milliseconds to wait -> ok(value) or absent
  set_if_absent,  ///< key, value -> ok(value)
  erase,          ///< key -> ok or absent
  meet,           ///< key, milliseconds to wait, Claim -> ok(secret, payloads)
};

enum class Reply : std::uint8_t {
  ok,
  absent,
  failed,  ///< ErrorCode, message, culprits
};

/// Meetings under these keys start a world. A store that is closing does not wait for them, because their
/// clients start again at the next store.
inline constexpr std::string_view opening_prefix = "join/";

/// Why a store refuses a rank 0 that should have been able to host a store of its own.
inline constexpr std::string_view foreign_store = "the store there belongs to another job";

/// docs/launchers.md states these for users.
struct StoreLimits {
  std::size_t key_bytes = std::size_t{4} << 10U;
  std::size_t value_bytes = std::size_t{16} << 20U;
  /// Keys, values, open meetings and requests on their way in.
  std::size_t total_bytes = std::size_t{1} << 30U;
  /// Also the largest meeting.
  std::size_t connections = 65536;
  /// Connections that have not shown the token yet. They use up the descriptors of the hosting process,
  /// so this is far below the usual `ulimit -n` of 1024. The oldest makes room for a new one.
  std::size_t strangers = 128;
};

inline constexpr std::size_t max_token_bytes = 1024;
/// Bounds a whole `hello` and its reply, and in other requests all that is not the key or the value.
inline constexpr std::size_t max_overhead_bytes = 2048;

/// These throw invalid_argument, naming the limit.
void check_token(std::string_view token);
void check_sizes(const StoreLimits& limits, std::string_view key, std::string_view value);

using FrameSize = std::uint32_t;

template <class... Fields>
std::string make_frame(const Fields&... fields) {
  std::string frame = encode(FrameSize{0}, fields...);
  const auto size = static_cast<FrameSize>(frame.size() - sizeof(FrameSize));
  return frame.replace(0, sizeof size, encode(size));
}

std::string make_failure_frame(const Error& error);
/// Reads what follows Reply::failed.
Error read_failure(WireReader& reader);

/// A client's part in a meeting.
struct Claim {
  int rank = 0;
  int size = 0;
  std::string library_version{};
  int pid = 0;
  std::string host_name{};
  std::string payload{};
  /// The client's this_process().
  std::uint64_t process = 0;
};

/// A number that no other process has. A pid and a host name are not enough, since containers share both.
std::uint64_t this_process();
/// "pid 9113 on node-b".
std::string describe_claimant(const Claim& claim);

std::string make_meet_frame(std::string_view key, std::int64_t wait_milliseconds, const Claim& claim);
/// Reads what follows the key and the wait.
Claim read_claim(WireReader& reader);

}  // namespace collectives::detail
