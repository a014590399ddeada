// What each rank is doing, kept where the other ranks of its host can read it after it stops or dies.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "base/clock.h"
#include "base/memory.h"
#include "base/words.h"
#include "call/op.h"

namespace collectives::detail {

/// A collective on NCCL is waited for twice: until every host has made it, and then on its stream.
enum class Wait : std::uint32_t { elsewhere, in_collective, on_stream };

struct alignas(8) Awaited {
  /// A plane rank, or negative. In a collective it may just be a relay.
  std::int32_t rank = -1;
  Wait wait = Wait::elsewhere;
};

/// One rank's progress in one group.
struct GroupStatus {
  /// The number of the last collective in which a wait of that kind no longer waits for this rank.
  std::uint64_t reached(Wait wait) const noexcept {
    return wait == Wait::on_stream ? std::max(started, completed) : entered;
  }

  std::uint64_t id = 0;
  /// The numbers of the last collective that it began, that began on its stream, and that it finished.
  std::uint64_t entered = 0;
  std::uint64_t started = 0;
  std::uint64_t completed = 0;
  Signature last_call{};
  /// How long its wait has gone without progress, in milliseconds, or negative if it is not waiting.
  /// In the page this is the time at which the wait stalled.
  std::int64_t stalled = -1;
  Awaited awaited{};
  std::array<char, 56> label{};
};

/// A rank's groups, with the one that it called last at the front.
using RankStatus = std::vector<GroupStatus>;

/// Null if the rank does not hold that group.
const GroupStatus* find_group(const RankStatus& status, std::uint64_t id) noexcept;

/// A team's entry in the page. Others read it only to explain a failure, so the stores are relaxed and
/// stay in this core's cache.
class StatusSlot {
 public:
  StatusSlot(GroupStatus* entry, std::uint64_t* latest, std::uint64_t index) noexcept
      : entry_(entry), latest_(latest), index_(index) {}

  [[gnu::always_inline]] void begin(const Signature& call) noexcept {
    auto* last_call = reinterpret_cast<std::uint64_t*>(&entry_->last_call);
    for_each_word(call, [&](std::size_t index, std::uint64_t word) { store(last_call[index], word); });
    if (is_collective(call.kind)) reach(call.sequence);
    store(*latest_, index_);
  }
  void complete(std::uint64_t sequence) noexcept {
    if (!deferred_) finish(sequence);
  }
  /// A backend whose collectives run after their calls return says itself when each starts and ends.
  void defer() noexcept { deferred_ = true; }
  void reach(std::uint64_t sequence) noexcept { store(entry_->entered, sequence); }
  void start(std::uint64_t sequence) noexcept { store(entry_->started, sequence); }
  void finish(std::uint64_t sequence) noexcept { store(entry_->completed, sequence); }
  std::uint64_t completed() const noexcept {
    return std::atomic_ref(entry_->completed).load(std::memory_order_relaxed);
  }
  void stall(const Signature& call, TimePoint since, Awaited awaited) noexcept;
  /// Whether a wait for that plane rank, or one in a collective, has been stalled for `time`.
  bool has_waited_for(int rank, Milliseconds time) const noexcept;
  void resume() noexcept { store(entry_->stalled, std::int64_t{-1}); }
  void release() noexcept { store(entry_->id, std::uint64_t{0}); }

 private:
  template <class T>
  static void store(T& word, T value) noexcept {
    std::atomic_ref(word).store(value, std::memory_order_relaxed);
  }

  GroupStatus* entry_;
  std::uint64_t* latest_;
  std::uint64_t index_;
  bool deferred_ = false;
};

/// A host's table of statuses: a row for each of its ranks, which only that rank writes.
class StatusPage {
 public:
  /// How many process groups a rank can hold at once. Unused entries take no memory.
  static constexpr std::size_t most_groups = 8191;

  static std::size_t bytes_for(int rows);

  StatusPage() = default;
  StatusPage(const Fd& file, int rows) : mapping_(file, bytes_for(rows)) {}

  /// One thread at a time.
  StatusSlot claim(int row, std::uint64_t id, std::string_view label);
  RankStatus read(int row) const;

  /// See ControlPlane::disown().
  void write_will(int row, int rank, bool is_disowned);
  std::vector<int> read_will(int row, int world_size) const;

 private:
  struct Row;

  Mapping mapping_;
};

}  // namespace collectives::detail
