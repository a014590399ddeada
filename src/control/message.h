// What ranks say to each other on the control plane.
#pragma once

#include <cstdint>
#include <string>

#include "base/fd.h"

namespace collectives::detail {

enum class MessageKind : std::uint16_t {
  status_page,      ///< Carries the host's page.
  mail,             ///< For a team's mailbox.
  standing_answer,  ///< Mail that a mailbox sent by itself, and that none answers.
  nudge,            ///< Wakes whoever sleeps in a team.
  left,             ///< The sender dropped a team, having completed `topic` calls.
  left_several,     ///< The same for a list of teams.
  failure,          ///< A team failed.
  last_error,       ///< The sender's last call threw this failure. With no body, it has since made another.
  query,            ///< Asks for the receiver's status and for what it knows of silent ranks.
  answer,           ///< To the query numbered `topic`.
  heartbeat,        ///< The sender's status, unasked.
  receipt,          ///< For a heartbeat.
  channel_address,  ///< Of the sender's end of a channel, in the network `topic`.
  death,  ///< The process of the rank in whose name this is sent has ended. Its own notice carries its will.
  suspicion,    ///< The sender cannot reach the rank `topic`.
  broken_link,  ///< The ranks `team` and `topic` are both running, but cannot reach each other.
};

struct Envelope {
  MessageKind kind = MessageKind::mail;
  std::uint64_t team = 0;
  std::uint64_t topic = 0;
};

struct Message {
  Envelope envelope{};
  std::string body{};
  Fd fd{};
};

}  // namespace collectives::detail
