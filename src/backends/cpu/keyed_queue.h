#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory_resource>
#include <optional>
#include <utility>

namespace collectives::detail {

/// A queue whose values are taken by key, the oldest first. Taking them in the order pushed costs no more
/// than with a deque. A value that is passed over goes into an index, so that no search meets it twice.
template <class Value>
class KeyedQueue {
 public:
  using Key = std::int64_t;

  explicit KeyedQueue(std::pmr::memory_resource& pool) : passed_over_(&pool), unseen_(&pool) {}

  bool empty() const noexcept { return unseen_.empty() && passed_over_.empty(); }
  void push(Key key, Value value) { unseen_.emplace_back(key, std::move(value)); }

  std::optional<Value> take(Key key) {
    if (const auto found = passed_over_.lower_bound(key); found != passed_over_.end() && found->first == key)
      return std::move(passed_over_.extract(found).mapped());
    while (!unseen_.empty() && unseen_.front().first != key) pass_over_first();
    if (unseen_.empty()) return std::nullopt;
    std::optional<Value> value = std::move(unseen_.front().second);
    unseen_.pop_front();
    return value;
  }

  /// The value that take() would give, or null.
  const Value* find(Key key) {
    while (!unseen_.empty()) pass_over_first();
    const auto found = passed_over_.lower_bound(key);
    return found != passed_over_.end() && found->first == key ? &found->second : nullptr;
  }

  /// The key and value of some entry. The queue must not be empty.
  std::pair<Key, const Value&> any() const noexcept {
    if (passed_over_.empty()) return {unseen_.front().first, unseen_.front().second};
    return {passed_over_.begin()->first, passed_over_.begin()->second};
  }

  /// How many values have `key`. It stops counting at `limit`.
  std::ptrdiff_t count(Key key, std::ptrdiff_t limit) {
    while (!unseen_.empty()) pass_over_first();
    std::ptrdiff_t found = 0;
    for (auto [next, end] = passed_over_.equal_range(key); next != end && found < limit; ++next) ++found;
    return found;
  }

 private:
  void pass_over_first() {
    passed_over_.insert(std::move(unseen_.front()));  // after those with the same key
    unseen_.pop_front();
  }

  std::pmr::multimap<Key, Value> passed_over_;  // all older than the unseen ones
  std::pmr::deque<std::pair<Key, Value>> unseen_;
};

}  // namespace collectives::detail
