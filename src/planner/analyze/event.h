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
  std::string_view allocated, total_allocated, address, device_type, device_id;
  // Lists in `args`, as JSON text that may run on behind the closing bracket.
  std::string_view input_dims, input_types;
  // Of `distributedInfo`, which is parsed like an event.
  std::string_view rank;
};

/// Ids and sizes become 7.0 on their way through a data frame.
inline std::string_view without_zero_fraction(std::string_view number) {
  if (number.size() >= 2 && number.back() == '0' && number[number.size() - 2] == '.') number.remove_suffix(2);
  return number;
}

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

using ThreadId = std::uint16_t;

/// A double would keep only quarters of a microsecond of a time since 1970.
using Nanos = std::int64_t;
/// Lets two times be added or subtracted.
inline constexpr Nanos max_trace_time = 4'000'000'000'000'000'000;

/// A decimal number of microseconds, to the nearest nanosecond. Empty if it is none or exceeds
/// max_trace_time.
std::optional<Nanos> parse_microseconds(std::string_view text);

}  // namespace collectives::detail
