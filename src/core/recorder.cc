#include "core/recorder.h"

#include <algorithm>

namespace collectives::detail {

std::vector<CallRecord> Recorder::read() const {
  std::vector<std::pair<Signature, CallRecord::State>> copies;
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
      copies.emplace_back(std::bit_cast<Signature>(words), entry.state.load(std::memory_order_acquire));
    }
    overwritten = written_.load(std::memory_order_acquire) - end >= capacity;
  }
  std::vector<CallRecord> records;
  records.reserve(copies.size());
  for (const auto& [call, state] : copies) {
    records.push_back(
        {is_collective(call.kind) ? call.sequence : 0,
         state == CallRecord::State::refused ? std::string(to_string(call.kind)) : describe(call), state});
  }
  return records;
}

}  // namespace collectives::detail
