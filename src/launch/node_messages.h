// What the launchers of one job send to each other. The parsers throw `system` for bytes that make no sense.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace collectives::detail {

/// What a node brings to the rendezvous.
struct NodeInfo {
  int ranks = 0;
  bool keep_going = false;
  std::string host{};
  /// Where it waits for node 0's connection.
  std::string address{};
  std::uint16_t port = 0;

  std::string pack() const;
  static NodeInfo unpack(std::string_view bytes);
};

struct JobFailure {
  std::string text;
  /// Negative when no rank is the cause.
  int rank = -1;
};

struct NodeMessage {
  /// Whether the sender's ranks have all ended. Node 0 says so last, for the whole job.
  bool finished = false;
  bool any_succeeded = false;
  /// Its text is empty if nothing has failed.
  JobFailure cause{};
  /// If set, it is the whole message: the subject of a Notice::Kind::left_out.
  std::string left_out{};

  std::string frame() const;
  /// Removes the first message from `received`, if all of it is there.
  static std::optional<NodeMessage> take_from(std::string& received);
};

}  // namespace collectives::detail
