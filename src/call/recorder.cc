#include "call/recorder.h"

#include <algorithm>

namespace collectives::detail {

struct Recorder::Copy {
  Signature call;
  CallRecord::State state;
  /// How many calls the CPU group had begun before it.
  std::uint64_t after;
};

std::vector<Recorder::Copy> Recorder::copy_entries() const {
  std::vector<Copy> copies;
  copies.reserve(capacity);
  for (bool overwritten = true; overwritten;) {
    copies.clear();
    const std::uint64_t end = written_.load(std::memory_order_acquire);
    for (std::uint64_t number = end - std::min(end, capacity); number < end; ++number) {
      const Entry& entry = entries_[number % entries_.size()];
      Words<Signature> words;
      for (std::size_t word = 0; word < words.size(); ++word) {
        words[word] = entry.call[word].load(std::memory_order_acquire);
      }
      copies.push_back({std::bit_cast<Signature>(words), entry.state.load(std::memory_order_acquire),
                        other_ != nullptr ? entry.after.load() : number});
    }
    overwritten = written_.load(std::memory_order_acquire) - end >= capacity;
  }
  return copies;
}

std::vector<CallRecord> Recorder::records_of(std::span<const Copy> copies) {
  std::vector<CallRecord> records;
  records.reserve(copies.size());
  for (const auto& [call, state, after] : copies) {
    records.push_back(
        {is_collective(call.kind) ? call.sequence : 0,
         state == CallRecord::State::refused ? std::string(to_string(call.kind)) : describe(call), state});
  }
  return records;
}

std::vector<CallRecord> Recorder::read() const { return records_of(copy_entries()); }

std::vector<CallRecord> Recorder::read_both() const {
  std::vector<Copy> device = copy_entries();
  // A coordinator makes these calls on both groups, and the CPU group's entry stands for the two.
  std::erase_if(device, [](const Copy& copy) {
    return copy.state == CallRecord::State::returned &&
           (copy.call.kind == OpKind::form_group || copy.call.kind == OpKind::synchronize);
  });
  std::vector<Copy> both;
  std::ranges::merge(device, other_->copy_entries(), std::back_inserter(both), {}, &Copy::after,
                     &Copy::after);
  return records_of(std::span(both).last(std::min(both.size(), capacity)));
}

}  // namespace collectives::detail
