#pragma once

#include <collectives/recorder.h>

#include <array>
#include <atomic>
#include <vector>

#include "base/words.h"
#include "call/op.h"

namespace collectives::detail {

/// A group's last calls. The thread that submits to the group writes them, without a lock or a clock,
/// and any thread may read.
class Recorder {
 public:
  static constexpr std::size_t capacity = 64;

  /// For a device group: each entry notes how far `other`, which outlives this, has come.
  void keep_order_with(const Recorder& other) noexcept { other_ = &other; }

  /// Returns the entry's number, for end().
  [[gnu::always_inline]] std::uint64_t begin(const Signature& call) noexcept {
    const std::uint64_t number = written_.load(std::memory_order_relaxed);
    Entry& entry = entries_[number % entries_.size()];
    // Release order lets a reader that sees a new word also see the count that makes the old entry stale.
    for_each_word(call, [&](std::size_t index, std::uint64_t word) {
      entry.call[index].store(word, std::memory_order_release);
    });
    if (other_ != nullptr) entry.after.store(other_->written_.load(), std::memory_order_release);
    entry.state.store(CallRecord::State::running, std::memory_order_release);
    written_.store(number + 1, std::memory_order_release);
    return number;
  }
  void end(std::uint64_t number, CallRecord::State state) noexcept {
    entries_[number % entries_.size()].state.store(state, std::memory_order_release);
  }

  bool in_call() const noexcept {
    const std::uint64_t written = written_.load(std::memory_order_acquire);
    return written != 0 && entries_[(written - 1) % entries_.size()].state == CallRecord::State::running;
  }
  std::vector<CallRecord> read() const;
  /// The last calls of both this and the recorder that it keeps order with.
  std::vector<CallRecord> read_both() const;

 private:
  struct Entry {
    std::array<std::atomic<std::uint64_t>, std::tuple_size_v<Words<Signature>>> call{};
    std::atomic<CallRecord::State> state{};
    std::atomic<std::uint64_t> after{};
  };
  struct Copy;

  std::vector<Copy> copy_entries() const;
  static std::vector<CallRecord> records_of(std::span<const Copy> copies);

  const Recorder* other_ = nullptr;
  std::atomic<std::uint64_t> written_{0};
  // The spare half is what the writer can overwrite while a reader copies the rest.
  std::array<Entry, 2 * capacity> entries_;
};

}  // namespace collectives::detail
