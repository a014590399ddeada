#include "control/status.h"

#include "base/errors.h"
#include "bootstrap/store/protocol.h"

namespace collectives::detail {
namespace {

using StatusWords = Words<GroupStatus>;

std::uint64_t load(std::uint64_t& word) { return std::atomic_ref(word).load(std::memory_order_acquire); }

std::int64_t in_milliseconds(TimePoint time) {
  return std::chrono::duration_cast<Milliseconds>(time.time_since_epoch()).count();
}

}  // namespace

struct StatusPage::Row {
  std::uint64_t used;
  std::uint64_t latest;
  alignas(sizeof(GroupStatus)) std::array<GroupStatus, most_groups> entries;
  /// A bit for each rank.
  std::array<std::uint64_t, StoreLimits().connections / 64> will;
};

const GroupStatus* find_group(const RankStatus& status, std::uint64_t id) noexcept {
  const auto found = std::ranges::find(status, id, &GroupStatus::id);
  return found == status.end() ? nullptr : &*found;
}

void StatusSlot::stall(const Signature& call, TimePoint since, Awaited awaited) noexcept {
  // A wait for an isend or an irecv can come long after the call, and after other calls.
  if (is_transfer(call.kind)) begin(call);
  store(entry_->awaited, awaited);
  store(entry_->stalled, in_milliseconds(since));
}

bool StatusSlot::has_waited_for(int rank, Milliseconds time) const noexcept {
  const std::int64_t since = std::atomic_ref(entry_->stalled).load(std::memory_order_relaxed);
  const Awaited awaited = std::atomic_ref(entry_->awaited).load(std::memory_order_relaxed);
  return since >= 0 && since <= in_milliseconds(Clock::now() - time) &&
         (awaited.wait == Wait::in_collective || (awaited.wait == Wait::elsewhere && awaited.rank == rank));
}

std::size_t StatusPage::bytes_for(int rows) { return sizeof(Row) * static_cast<std::size_t>(rows); }

StatusSlot StatusPage::claim(int row, std::uint64_t id, std::string_view label) {
  Row& mine = reinterpret_cast<Row*>(mapping_.data())[row];
  const std::uint64_t used = load(mine.used);
  std::uint64_t index = 0;
  while (index < used && load(mine.entries[index].id) != 0) ++index;
  if (index == most_groups) {
    throw_error(ErrorCode::system, "this rank holds {} process groups, which is the limit", most_groups);
  }
  GroupStatus fresh{.id = id};
  label.copy(fresh.label.data(), fresh.label.size() - 1);
  const auto words = std::bit_cast<StatusWords>(fresh);
  auto* entry = reinterpret_cast<std::uint64_t*>(&mine.entries[index]);
  // Backwards, so that the id, which makes the entry count, is written last.
  for (std::size_t word = words.size(); word-- > 0;) {
    std::atomic_ref(entry[word]).store(words[word], std::memory_order_release);
  }
  std::atomic_ref(mine.used).store(std::max(used, index + 1), std::memory_order_release);
  return {&mine.entries[index], &mine.latest, index};
}

RankStatus StatusPage::read(int row) const {
  Row& theirs = reinterpret_cast<Row*>(mapping_.data())[row];
  const std::uint64_t latest = load(theirs.latest);
  const std::int64_t now = in_milliseconds(Clock::now());
  RankStatus status;
  for (std::uint64_t index = 0, used = load(theirs.used); index < used; ++index) {
    StatusWords words;
    auto* entry = reinterpret_cast<std::uint64_t*>(&theirs.entries[index]);
    for (std::size_t word = 0; word < words.size(); ++word) words[word] = load(entry[word]);
    auto group = std::bit_cast<GroupStatus>(words);
    if (group.id == 0) continue;
    if (group.stalled >= 0) group.stalled = std::max<std::int64_t>(now - group.stalled, 0);
    status.push_back(group);
    if (index == latest) std::swap(status.front(), status.back());
  }
  return status;
}

void StatusPage::write_will(int row, int rank, bool is_disowned) {
  const std::atomic_ref word(reinterpret_cast<Row*>(mapping_.data())[row].will[rank / 64]);
  const std::uint64_t bit = std::uint64_t{1} << rank % 64;
  word = is_disowned ? word | bit : word & ~bit;
}

std::vector<int> StatusPage::read_will(int row, int world_size) const {
  Row& theirs = reinterpret_cast<Row*>(mapping_.data())[row];
  std::vector<int> ranks;
  for (int rank = 0; rank < world_size; ++rank) {
    if ((load(theirs.will[rank / 64]) >> rank % 64 & 1) != 0) ranks.push_back(rank);
  }
  return ranks;
}

}  // namespace collectives::detail
