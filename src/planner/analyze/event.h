// One event of a Chrome trace, as text.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string_view>

namespace collectives::detail {

inline constexpr int max_trace_nesting = 64;
inline constexpr std::size_t max_event_bytes = std::size_t{16} << 20;

/// Strings are unescaped and numbers are as written, so "7" and 7 look alike. What is absent or null is
/// empty. Most events are dropped by their name, and their numbers are never converted.
struct TraceEvent {
  std::string_view ph, name, cat, pid, tid, ts, dur;
  // From `args`.
  std::string_view label, fullname, correlation, sequence;
  std::string_view stage, step, micro_batch, chunk, layer, kind, bytes;
  // Of `distributedInfo`, which is parsed like an event.
  std::string_view rank;
};

/// Thrown by a sink. The reader adds the file and the position.
class BadEvent : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

class EventSink {
 public:
  virtual ~EventSink() = default;
  /// The views end with the call.
  virtual void add(const TraceEvent& event) = 0;
};

/// A double would keep only quarters of a microsecond of a time since 1970.
using Nanos = std::int64_t;
/// Lets two times be added or subtracted.
inline constexpr Nanos max_trace_time = 4'000'000'000'000'000'000;

/// A decimal number of microseconds, to the nearest nanosecond. Empty if it is none or exceeds
/// max_trace_time.
std::optional<Nanos> parse_microseconds(std::string_view text);

}  // namespace collectives::detail
