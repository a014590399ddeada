// What a store's clients and server say to each other.
//
// A frame is a 32-bit size and that many bytes: a Request or Reply byte, then fields as base/wire.h
// encodes them. A client starts with `hello`, and sends nothing until its last request is answered. Over TCP
// the frames travel in TLS, keyed by the job's secret.
//
// The server may close a connection between requests, and the client then sends its request on a new one.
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
inline constexpr std::uint32_t store_protocol_version = 5;

enum class Request : std::uint8_t {
  hello,  ///< magic, version, ticket, digest of the secret -> ok(magic, the store's instance number)
  set,    ///< key, value -> ok
  get,    ///< key, milliseconds to wait -> ok(value) or absent
  compare_and_set,  ///< key, value, a list of the expected value or of none -> as `get` did before
  erase,            ///< key -> ok or absent
  rendezvous,       ///< key, milliseconds to wait, Claim -> ok(secret, payloads)
  applications,     ///< prefix -> ok(the rest of each key under it that a newcomer waits for)
  is_watched,       ///< prefix -> ok if those have been asked for lately, or else absent
  redirect,         ///< key, size, ranks -> ok. See StoreClient::redirect().
};

enum class Reply : std::uint8_t {
  ok,
  absent,
  failed,  ///< ErrorCode, message, culprits
  later,   ///< The store needs the descriptor and closes the connection. Send the same request again.
};

/// A rendezvous under such a key starts a world. A store that is closing does not wait for it, because its
/// clients start again at the next store.
inline constexpr std::string_view join_prefix = "join/";

/// A newcomer applies by waiting for a key that starts with this. A store that is closing does not wait for
/// it.
inline constexpr std::string_view application_prefix = "newcomer/";
/// What a claim fails with when it is redirected.
inline constexpr std::string_view place_is_vacant =
    "the job is running, and waits for a newcomer in this place";

/// Why a store refuses a rank 0 that should have been able to host a store of its own.
inline constexpr std::string_view foreign_store = "the store there belongs to another job";

/// The clients of a rendezvous up to this size stay connected after it, which tells JobGuard that they are
/// running. A larger one would take too many descriptors from the process that hosts the store.
inline constexpr int most_watched_ranks = 64;

/// The manual states these for users.
struct StoreLimits {
  std::size_t key_bytes = std::size_t{4} << 10U;
  std::size_t value_bytes = std::size_t{16} << 20U;
  /// Keys, values, open rendezvous and requests on their way in.
  std::size_t total_bytes = std::size_t{1} << 30U;
  /// Also the largest rendezvous.
  std::size_t connections = 65536;
  /// Connections that have not proved the secret yet. They use up the descriptors of the hosting process,
  /// so this is far below the usual `ulimit -n` of 1024. Further ones wait in the kernel's backlog.
  std::size_t unauthenticated = 128;
};

/// Bounds a whole `hello` and its reply, and in other requests all that is not the key or the value.
inline constexpr std::size_t max_overhead_bytes = 2048;

/// Throws invalid_argument, naming the limit.
void check_sizes(const StoreLimits& limits, std::string_view key, std::string_view value);

using FrameSize = std::uint32_t;

template <class... Fields>
std::string make_frame(const Fields&... fields) {
  std::string frame = encode(FrameSize{0}, fields...);
  const auto size = static_cast<FrameSize>(frame.size() - sizeof(FrameSize));
  return frame.replace(0, sizeof size, encode(size));
}

/// The digest keeps apart one user's jobs on a Unix socket, which has no TLS.
std::string make_hello_frame(std::string_view ticket, std::string_view secret);
std::string make_failure_frame(const Error& error);
/// Reads what follows Reply::failed.
Error read_failure(WireReader& reader);

/// A client's part in a rendezvous.
struct Claim {
  int rank = 0;
  int size = 0;
  std::string library_version{};
  int pid = 0;
  std::string host_name{};
  std::string payload{};
  /// The client's this_process().
  std::uint64_t process = 0;
  /// Random. A client that was told to come back later repeats it, and so finds its claim again.
  std::uint64_t id = 0;
};

/// A number that no other process has. A pid and a host name are not enough, since containers share both.
std::uint64_t this_process();
/// "pid 9113 on node-b".
std::string describe_claimant(const Claim& claim);

std::string make_rendezvous_frame(std::string_view key, std::int64_t wait_milliseconds, const Claim& claim);
/// Reads what follows the key and the wait.
Claim read_claim(WireReader& reader);

}  // namespace collectives::detail
