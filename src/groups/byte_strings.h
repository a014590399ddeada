// Byte strings whose length the receiver does not know: a header that says what follows, then the bytes.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "groups/group.h"

namespace collectives::detail {

/// The public call that a byte string belongs to. Both ends must name the same one.
enum class ByteStringKind { broadcast_bytes, all_gather_bytes, send_bytes, broadcast_tensors, send_tensors };

std::string broadcast_byte_string(Communicator& group, ByteStringKind kind, std::string_view bytes, int root,
                                  const CallOptions& options);
std::vector<std::string> all_gather_byte_strings(Communicator& group, std::string_view bytes,
                                                 const CallOptions& options);
void send_byte_string(Communicator& group, ByteStringKind kind, std::string_view bytes, int peer, int tag,
                      const CallOptions& options);
std::string receive_byte_string(Communicator& group, ByteStringKind kind, int peer, int tag,
                                const CallOptions& options);

/// Fails both of the handle's groups over `error`, and throws their error.
[[noreturn]] void fail_midway(const Communicator& group, OpKind call, const std::exception& error);

/// Runs the later steps of a message. A rank that gives up among them could never be in step again, so
/// whatever stops it fails the group, and the others need not wait for it.
template <class Steps>
auto finish_or_fail(const Communicator& group, OpKind call, const Steps& steps) {
  try {
    return steps();
  } catch (const std::exception& error) {
    fail_midway(group, call, error);
  }
}

}  // namespace collectives::detail
