// The parser takes whole documents, so this file cuts a trace into pieces for it. It guesses where a batch of
// events ends, without looking at the bytes in between. Where that leads nowhere, it follows quotes and
// brackets to find one event at a time, which is also how errors get their position.
#include "planner/analyze/trace_reader.h"

#include <fmt/core.h>

#include <bitset>
#include <utility>

#include "base/text.h"
#include "planner/analyze/event_parser.h"

namespace collectives::detail {
namespace {

constexpr int end_of_trace = -1;

bool is_json_space(char letter) {
  return letter == ' ' || letter == '\n' || letter == '\r' || letter == '\t';
}

/// The place after the last "}" that is followed by ", {". Returns 0 if there is none.
std::size_t guess_batch_end(std::span<const char> text) {
  constexpr std::string_view backwards = "{,}";
  std::size_t matched = 0;
  for (std::size_t place = text.size(); place > 0; --place) {
    const char letter = text[place - 1];
    if (is_json_space(letter)) continue;
    matched = letter == backwards[matched] ? matched + 1 : letter == '{' ? 1 : 0;
    if (matched == backwards.size()) return place;
  }
  return 0;
}

class TraceReader final : EventSink {
 public:
  TraceReader(TraceInput& input, EventSink& sink, std::size_t batch_bytes)
      : input_(input), sink_(sink), batch_bytes_(batch_bytes) {}

  TraceFile read() {
    if (starts_with("\xEF\xBB\xBF")) input_.consume(3);
    if (starts_with("\xFF\xFE") || starts_with("\xFE\xFF")) input_.fail(0, "it is UTF-16; save it as UTF-8");
    const int first = peek();
    if (first == end_of_trace) return {"it is empty", {}};
    if (first != '[' && first != '{')
      return {fmt::format("JSON starts with {{ or [, but byte {} is neither", input_.position()), {}};
    input_.consume(1);
    // Such as a list of numbers, or a log whose lines start with "[rank0]".
    if (first == '[' && peek() != '{' && peek() != end_of_trace) return {"it has no trace events", {}};
    try {
      first == '[' ? read_events() : read_members();
    } catch (const EventFault& fault) {
      input_.fail(fault.offset, fault.what);
    }
    if (!has_events_) return {"it has no trace events", {}};
    if (peek() != end_of_trace) input_.fail(0, "there is more text after the end of the trace");
    return file_;
  }

 private:
  void add(const TraceEvent& event) override {
    if (in_header_) {
      file_.rank = parse_integer(event.rank);
    } else if (!event.ph.empty()) {
      has_events_ = true;
      sink_.add(event);
    }
  }

  bool starts_with(std::string_view text) {
    return input_.fill(text.size()) && std::string_view(input_.window().data(), text.size()) == text;
  }

  /// Skips white space.
  int peek() {
    for (; input_.fill(1); input_.consume(1)) {
      if (const char letter = input_.window()[0]; !is_json_space(letter))
        return static_cast<unsigned char>(letter);
    }
    return end_of_trace;
  }

  bool take(char letter) {
    if (peek() != letter) return false;
    input_.consume(1);
    return true;
  }

  [[noreturn]] void fail_expecting(std::string_view wanted) {
    if (peek() == end_of_trace) input_.fail(0, fmt::format("the file ends where {} should be", wanted));
    const char found = input_.window()[0];
    input_.fail(0, fmt::format("expected {}, but found {}", wanted,
                               (found & 0x80) != 0 ? "a byte outside ASCII" : quote({&found, 1})));
  }

  /// Consumes the comma between two items, and says whether another follows.
  bool has_item(char closer, bool is_first) {
    const bool separated = is_first || take(',');
    if (take(closer)) return false;
    if (peek() == end_of_trace && has_events_) {
      file_.is_open_ended = true;
      return false;
    }
    if (!separated) fail_expecting(fmt::format("a comma or {}", closer));
    return true;
  }

  void read_members() {
    bool has_list = false;
    for (bool is_first = true; has_item('}', is_first); is_first = false) {
      if (peek() != '"') fail_expecting("a key in quotes");
      const std::size_t length = scan_value(true);
      const std::string key(input_.window().data() + 1, length - 2);
      input_.consume(length);
      if (!take(':')) fail_expecting("a colon");
      if (key == "traceEvents") {
        if (std::exchange(has_list, true)) input_.fail(0, "this is a second \"traceEvents\"");
        if (!take('[')) fail_expecting("a list of events");
        read_events();
      } else if (key == "collectivesTraceVersion") {
        const std::size_t digits = scan_value(true);
        const std::string_view version(input_.window().data(), digits);
        if (version != "1" && version != "1.0") {
          input_.fail(
              0, fmt::format("{} is {}, but this program reads only 1", key, quote(version.substr(0, 40))));
        }
        input_.consume(digits);
      } else if (peek() == '{' && key == "distributedInfo") {
        in_header_ = true;
        read_one();
        in_header_ = false;
      } else {
        input_.consume(scan_value(false));
      }
    }
  }

  void read_events() {
    for (bool is_first = true; has_item(']', is_first); is_first = false) {
      if (peek() != '{') fail_expecting("an event");
      while (input_.position() >= careful_until_ && read_batch()) continue;
      read_one();
    }
  }

  /// Starts and ends at the first byte of an event. Returns whether it got further.
  bool read_batch() {
    input_.fill(batch_bytes_);
    const std::span<char> window = input_.window();
    const std::size_t end = guess_batch_end(window.first(std::min(window.size(), batch_bytes_)));
    std::size_t next = 0;
    if (end != 0) {
      const std::span<char> list(window.data() - 1, end + 2);
      list.front() = '[';
      const char comma = std::exchange(window[end], ']');
      // The parser looks at this byte when the brackets do not match.
      const char after = std::exchange(window[end + 1], '\0');
      try {
        next = parser_.parse_batch(list, *this);
      } catch (const EventFault& fault) {
        input_.fail(fault.offset - 1, fault.what);
      }
      window[end] = comma;
      window[end + 1] = after;
    }
    // Trying again after each event could take quadratic time.
    if (next <= 1) careful_until_ = input_.position() + batch_bytes_;
    if (next > 1) input_.consume(next - 1);
    return next > 1;
  }

  void read_one() {
    const std::size_t length = scan_value(true);
    parser_.parse_one(input_.window().first(length), *this);
    input_.consume(length);
  }

  /// Where the value at the start of the window ends. Unless it is `kept`, it is consumed on the way, and so
  /// may have any size.
  std::size_t scan_value(bool kept) {
    if (peek() == end_of_trace ||
        std::string_view(",:]}").find(input_.window()[0]) != std::string_view::npos) {
      fail_expecting("a value");
    }
    std::bitset<max_trace_nesting> is_list;
    std::size_t depth = 0;
    bool in_string = false;
    bool escaped = false;
    for (std::size_t place = 0;; ++place) {
      if (!kept && place == input_.window().size()) input_.consume(std::exchange(place, 0));
      if (place == max_event_bytes && kept) {
        input_.fail(0, fmt::format("this is longer than the limit of {} MiB", max_event_bytes >> 20));
      }
      if (!input_.fill(place + 1)) {
        if (depth == 0 && !in_string) return place;
        input_.fail(place, "the file ends in the middle of a value; was it cut short?");
      }
      const char letter = input_.window()[place];
      if (in_string) {
        if (static_cast<unsigned char>(letter) < ' ') {
          input_.fail(place, "a string holds a line break or control character; is a quote missing?");
        }
        in_string = escaped || letter != '"';
        escaped = !escaped && letter == '\\';
        if (!in_string && depth == 0) return place + 1;
      } else if (letter == '"') {
        in_string = true;
      } else if (letter == '{' || letter == '[') {
        if (depth == is_list.size()) {
          input_.fail(place, fmt::format("this is nested deeper than the limit of {}", max_trace_nesting));
        }
        is_list[depth++] = letter == '[';
      } else if (letter == '}' || letter == ']') {
        if (depth == 0) return place;
        if (is_list[--depth] != (letter == ']'))
          input_.fail(place, "this bracket does not match the open one");
        if (depth == 0) return place + 1;
      } else if (depth == 0 && (letter == ',' || is_json_space(letter))) {
        return place;
      }
    }
  }

  TraceInput& input_;
  EventSink& sink_;
  std::size_t batch_bytes_;
  EventParser parser_;
  TraceFile file_;
  std::uint64_t careful_until_ = 0;
  bool in_header_ = false;
  bool has_events_ = false;
};

}  // namespace

TraceFile read_trace(const std::string& path, EventSink& sink, const ReadProgress& progress,
                     std::size_t batch_bytes) {
  TraceInput input(path, progress);
  return TraceReader(input, sink, batch_bytes).read();
}

}  // namespace collectives::detail
