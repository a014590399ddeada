// Turns JSON text into events, with simdjson.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>

#include "planner/analyze/event.h"

namespace collectives::detail {

/// How many readable bytes must follow a text.
inline constexpr std::size_t parser_padding = 128;

/// An event is broken. `offset` counts from the start of the parser's text.
struct EventFault {
  std::size_t offset = 0;
  std::string what;
};

class EventParser {
 public:
  EventParser();
  ~EventParser();

  /// `text` is a list of events that may have been cut at a wrong place, or run past the list's real end. So
  /// an event is delivered only once the next has been seen to start, and bad syntax just ends the batch.
  /// Returns the offset of the first event that was not delivered, or 0. Throws EventFault for the sink's
  /// BadEvent.
  std::size_t parse_batch(std::span<const char> text, EventSink& sink);

  /// `text` is one object. If it is not UTF-8, its bytes outside ASCII become '?'. Throws EventFault.
  void parse_one(std::span<char> text, EventSink& sink);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace collectives::detail
