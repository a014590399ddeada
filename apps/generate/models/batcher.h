// Decides which tokens make each micro-batch, and when a sequence ends.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "models/batch.h"
#include "models/files/generation_config.h"

namespace collectives::detail {

enum class Ending { none, end_token, stop_string, max_tokens, context_length };

struct Sequence {
  /// The new ones, with the end token if there was one.
  Tokens tokens;
  Ending ending = Ending::none;
};

/// Every limit is at least 1.
struct BatchingRules {
  std::size_t max_tokens = 1;
  std::size_t context_length = 1;
  Tokens end_tokens{};
  /// How many may be in flight.
  std::size_t micro_batches = 1;
  /// The most rows of a micro-batch of prompts.
  std::size_t chunk_rows = 1;
  /// The most new tokens from a micro-batch. Prompts beyond micro_batches times this wait for a slot.
  std::size_t batch_sequences = 1;
  /// Given each new token of a sequence in turn, says whether its text has reached a stop string.
  std::function<bool(std::size_t sequence, std::int32_t token)> reaches_stop{};
  /// The first prompt's tokens that slot 0 holds already, and that are not sent. At least one must be left.
  std::size_t cached_tokens = 0;
};

/// A micro-batch holds either parts of prompts, which go first, or one token from each of some sequences.
/// Stages take micro-batches in order, so a prompt's chunks need not wait for each other's results. Nothing
/// is allocated after construction.
class Batcher {
 public:
  struct Flight {
    Batch batch;
    bool is_prompt = false;
    /// Below BatchingRules::micro_batches, and unique among those in flight.
    int lane = 0;
    /// How many the lane has carried before.
    std::int64_t step = 0;
  };

  /// The prompts must outlive it. Each has from 1 to context_length tokens. `so_far` has what an earlier
  /// Batcher made of the first of them; the new tokens of one that has not ended are sent with its prompt.
  Batcher(std::span<const Tokens> prompts, BatchingRules rules, std::vector<Sequence> so_far = {});

  const BatchLimits& limits() const noexcept { return limits_; }
  /// The rows of all its micro-batches of prompts.
  std::size_t prompt_rows() const noexcept { return prompt_rows_; }

  /// The next micro-batch to send, or null if a result must come first.
  Flight* start();
  /// Null once nothing is in flight.
  const Flight* oldest() const noexcept;
  /// Takes the oldest one's result: a token for each of its output rows. That Flight lasts until start().
  void finish(std::span<const std::int32_t> tokens);

  const std::vector<Sequence>& sequences() const noexcept { return sequences_; }

 private:
  std::size_t most_new_tokens(std::size_t sequence) const;
  std::size_t length_of(std::size_t sequence) const;
  void add_row(Batch& batch, std::size_t sequence, std::size_t position, bool is_output);
  void add_prompts(Batch& batch);
  void add_ready(Batch& batch);

  std::span<const Tokens> prompts_;
  BatchingRules rules_;
  BatchLimits limits_;
  std::vector<Sequence> sequences_;
  std::vector<std::int32_t> slot_of_;
  std::vector<std::int32_t> free_slots_;
  std::vector<std::size_t> ready_;  // sequences whose last token has yet to be sent, oldest first
  std::size_t prompt_rows_ = 0;
  std::size_t next_prompt_ = 0;
  std::size_t next_position_ = 0;  // in that prompt
  std::vector<Flight> flights_;    // a ring
  std::size_t started_ = 0;
  std::size_t finished_ = 0;
};

}  // namespace collectives::detail
