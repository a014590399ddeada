#include "bootstrap/store/protocol.h"

#include <unistd.h>

#include "base/hash.h"
#include "base/text.h"

namespace collectives::detail {

void check_sizes(const StoreLimits& limits, std::string_view key, std::string_view value) {
  if (key.size() > limits.key_bytes) {
    throw_invalid("a key of {} bytes is past the store's limit of {}", key.size(), limits.key_bytes);
  }
  if (value.size() > limits.value_bytes) {
    throw_invalid("a value of {} bytes is past the store's limit of {}", value.size(), limits.value_bytes);
  }
}

std::string make_hello_frame(std::string_view ticket, std::string_view secret) {
  return make_frame(Request::hello, store_magic, store_protocol_version, ticket, hash_text(secret));
}

std::string make_failure_frame(const Error& error) {
  return make_frame(Reply::failed, error.code(), std::string_view(error.what()), error.culprits());
}

Error read_failure(WireReader& reader) {
  const auto code = reader.get<ErrorCode>();
  if (code != ErrorCode::invalid_argument && code != ErrorCode::unavailable && code != ErrorCode::timeout &&
      code != ErrorCode::contract_violation) {
    throw_error(ErrorCode::system, "the store sent an error of an unknown kind");
  }
  const auto message = reader.get<std::string>();
  return {code, message, reader.get<std::vector<int>>()};
}

std::uint64_t this_process() {
  static const std::uint64_t seed = hash_text(random_hex(8));
  return mix(seed, static_cast<std::uint64_t>(::getpid()));  // a forked child has the same seed
}

std::string describe_claimant(const Claim& claim) {
  return fmt::format("pid {} on {}", claim.pid, claim.host_name);
}

std::string make_rendezvous_frame(std::string_view key, std::int64_t wait_milliseconds, const Claim& claim) {
  return make_frame(Request::rendezvous, key, wait_milliseconds, claim.rank, claim.size,
                    claim.library_version, claim.pid, claim.host_name, claim.payload, claim.process,
                    claim.id);
}

Claim read_claim(WireReader& reader) {
  return {.rank = reader.get<int>(),
          .size = reader.get<int>(),
          .library_version = reader.get<std::string>(),
          .pid = reader.get<int>(),
          .host_name = reader.get<std::string>(),
          .payload = reader.get<std::string>(),
          .process = reader.get<std::uint64_t>(),
          .id = reader.get<std::uint64_t>()};
}

}  // namespace collectives::detail
