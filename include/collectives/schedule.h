// The order in which the stages of a pipeline compute and communicate. Link to collectives::pipeline.
#pragma once

#include <string_view>
#include <vector>

namespace collectives::pipeline {

enum class Schedule {
  forward_only,
  gpipe,        ///< All forwards, then all backwards.
  one_f_one_b,  ///< Stage s of P holds at most P - s micro-batches.
  interleaved,  ///< 1F1B with several chunks of layers on each stage, which shortens the bubble.
  zero_bubble,  ///< ZB-H1: 1F1B that puts off Layer::backward_weights(). Every stage holds at most P.
};

/// "forward-only", "gpipe", "1f1b", "interleaved" or "zero-bubble".
std::string_view to_string(Schedule schedule) noexcept;
/// Takes those names in any letter case. Throws invalid_argument listing them.
Schedule parse_schedule(std::string_view name);

/// One end of a transfer between two stages.
struct Message {
  enum class Kind { activations, gradients, result };

  Kind kind = Kind::activations;
  bool is_send = false;
  int peer = 0;
  int micro_batch = 0;
  /// The chunk of this stage that made it or will use it; 0 where a result arrives.
  int chunk = 0;

  friend bool operator==(const Message&, const Message&) = default;
};

struct Step {
  /// Only Schedule::zero_bubble has `backward_weights`. Elsewhere that work is part of `backward`.
  enum class Kind { forward, backward, exchange, backward_weights };

  Kind kind = Kind::forward;
  /// What a computation works on.
  int micro_batch = 0;
  int chunk = 0;
  /// An exchange's messages, which progress together: a send, a receive, or one of each with one peer.
  std::vector<Message> messages{};

  friend bool operator==(const Step&, const Step&) = default;
};

/// Each stage's steps for one batch, which is what Pipeline::run() executes for the plan's count. Chunk c of
/// stage s is part c * stages + s of the model. Only Schedule::interleaved takes more than one chunk. Counts
/// below 1 are invalid_argument.
///
/// Every exchange is mirrored by one on its peer, and the exchanges of all stages fit one order. So the lists
/// cannot deadlock, even if nothing is buffered and each step waits for the one before.
std::vector<std::vector<Step>> make_schedule(Schedule schedule, int stages, int micro_batches,
                                             int chunks = 1);

}  // namespace collectives::pipeline
