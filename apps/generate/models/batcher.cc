#include "models/batcher.h"

#include <algorithm>
#include <numeric>

namespace collectives::detail {
namespace {

std::size_t largest_share(std::size_t items, std::size_t shares) { return (items + shares - 1) / shares; }

}  // namespace

Batcher::Batcher(std::span<const Tokens> prompts, BatchingRules rules, std::vector<Sequence> so_far)
    : prompts_(prompts),
      rules_(std::move(rules)),
      sequences_(std::move(so_far)),
      slot_of_(prompts.size()),
      flights_(rules_.micro_batches) {
  sequences_.resize(prompts.size());
  for (std::size_t index = 0; index < prompts.size(); ++index) {
    if (sequences_[index].ending == Ending::none) prompt_rows_ += length_of(index);
    sequences_[index].tokens.reserve(most_new_tokens(index));
    limits_.positions = std::max(limits_.positions, prompts[index].size() + most_new_tokens(index) - 1);
  }
  limits_.slots = std::min(prompts.size(), rules_.micro_batches * rules_.batch_sequences);
  limits_.output_rows = largest_share(limits_.slots, rules_.micro_batches);
  limits_.rows = std::max(std::min(prompt_rows_, rules_.chunk_rows), limits_.output_rows);

  free_slots_.resize(limits_.slots);
  std::iota(free_slots_.rbegin(), free_slots_.rend(), 0);
  if (rules_.cached_tokens > 0) {
    free_slots_.pop_back();
    next_position_ = rules_.cached_tokens;
    prompt_rows_ -= rules_.cached_tokens;
  }
  ready_.reserve(limits_.slots);
  for (Flight& flight : flights_) {
    for (Tokens* list : flight.batch.lists()) list->reserve(limits_.rows);
  }
}

/// The last token is never fed back, so it needs no position.
std::size_t Batcher::most_new_tokens(std::size_t sequence) const {
  return std::min(rules_.max_tokens, rules_.context_length + 1 - prompts_[sequence].size());
}

std::size_t Batcher::length_of(std::size_t sequence) const {
  return prompts_[sequence].size() + sequences_[sequence].tokens.size();
}

Batcher::Flight* Batcher::start() {
  if (started_ - finished_ == flights_.size()) return nullptr;
  Flight& flight = flights_[started_ % flights_.size()];
  for (Tokens* list : flight.batch.lists()) list->clear();
  add_prompts(flight.batch);
  flight.is_prompt = !flight.batch.tokens.empty();
  if (!flight.is_prompt) add_ready(flight.batch);
  if (flight.batch.tokens.empty()) return nullptr;
  flight.lane = static_cast<int>(started_ % flights_.size());
  flight.step = static_cast<std::int64_t>(started_ / flights_.size());
  ++started_;
  return &flight;
}

void Batcher::add_row(Batch& batch, std::size_t sequence, std::size_t position, bool is_output) {
  const Tokens& prompt = prompts_[sequence];
  const Tokens& added = sequences_[sequence].tokens;
  if (is_output) {
    batch.output_rows.push_back(static_cast<std::int32_t>(batch.tokens.size()));
    batch.output_sequences.push_back(static_cast<std::int32_t>(sequence));
    batch.output_indices.push_back(static_cast<std::int32_t>(added.size()));
  }
  batch.tokens.push_back(position < prompt.size() ? prompt[position] : added[position - prompt.size()]);
  batch.positions.push_back(static_cast<std::int32_t>(position));
  batch.slots.push_back(slot_of_[sequence]);
}

void Batcher::add_prompts(Batch& batch) {
  while (next_prompt_ < prompts_.size() && batch.tokens.size() < rules_.chunk_rows &&
         batch.output_rows.size() < limits_.output_rows) {
    if (sequences_[next_prompt_].ending != Ending::none) {
      ++next_prompt_;
      continue;
    }
    if (next_position_ == 0) {
      if (free_slots_.empty()) return;
      slot_of_[next_prompt_] = free_slots_.back();
      free_slots_.pop_back();
    }
    const bool is_last = next_position_ + 1 == length_of(next_prompt_);
    add_row(batch, next_prompt_, next_position_++, is_last);
    if (is_last) {
      ++next_prompt_;
      next_position_ = 0;
    }
  }
}

/// The two shares keep every lane in use, and even, as sequences come and go.
void Batcher::add_ready(Batch& batch) {
  const std::size_t running = limits_.slots - free_slots_.size();
  const std::size_t free_lanes = flights_.size() - (started_ - finished_);
  const std::size_t count =
      std::min(largest_share(ready_.size(), free_lanes), largest_share(running, flights_.size()));
  for (const std::size_t sequence : std::span(ready_).first(count)) {
    add_row(batch, sequence, length_of(sequence) - 1, true);
  }
  ready_.erase(ready_.begin(), ready_.begin() + static_cast<std::ptrdiff_t>(count));
}

const Batcher::Flight* Batcher::oldest() const noexcept {
  return finished_ == started_ ? nullptr : &flights_[finished_ % flights_.size()];
}

void Batcher::finish(std::span<const std::int32_t> tokens) {
  const Batch& batch = flights_[finished_++ % flights_.size()].batch;
  for (std::size_t row = 0; row < tokens.size(); ++row) {
    const auto index = static_cast<std::size_t>(batch.output_sequences[row]);
    Sequence& sequence = sequences_[index];
    sequence.tokens.push_back(tokens[row]);
    if (std::ranges::count(rules_.end_tokens, tokens[row]) > 0) {
      sequence.ending = Ending::end_token;
    } else if (rules_.reaches_stop && rules_.reaches_stop(index, tokens[row])) {
      sequence.ending = Ending::stop_string;
    } else if (sequence.tokens.size() == rules_.max_tokens) {
      sequence.ending = Ending::max_tokens;
    } else if (sequence.tokens.size() == most_new_tokens(index)) {
      sequence.ending = Ending::context_length;
    }
    if (sequence.ending == Ending::none) {
      ready_.push_back(index);
    } else {
      free_slots_.push_back(slot_of_[index]);
    }
  }
}

}  // namespace collectives::detail
