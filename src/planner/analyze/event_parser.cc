// On a PyTorch trace, this walk of every value ran at 1.7 GB/s where RapidJSON's SAX reader ran at 1.0.
// simdjson's other interface, the DOM, would turn timestamps into doubles.
#include "planner/analyze/event_parser.h"

#include <simdjson.h>

#include <algorithm>
#include <cstring>

namespace collectives::detail {
namespace {

namespace ondemand = simdjson::ondemand;

static_assert(parser_padding >= simdjson::SIMDJSON_PADDING);

/// `key` points behind the opening quote, and `wanted` includes the closing one.
template <std::size_t size>
bool is_key(const char* key, const char (&wanted)[size]) {
  return std::memcmp(key, wanted, size - 1) == 0;
}

std::string_view* event_field(TraceEvent& event, const char* key) {
  if (is_key(key, "ph\"")) return &event.ph;
  if (is_key(key, "name\"")) return &event.name;
  if (is_key(key, "cat\"")) return &event.cat;
  if (is_key(key, "pid\"")) return &event.pid;
  if (is_key(key, "tid\"")) return &event.tid;
  if (is_key(key, "ts\"")) return &event.ts;
  if (is_key(key, "dur\"")) return &event.dur;
  if (is_key(key, "rank\"")) return &event.rank;
  return nullptr;
}

/// PyTorch capitalises its keys, and writes many that we do not need.
std::string_view* profiler_field(TraceEvent& event, const char* key) {
  switch (key[0]) {
    case 'A':
      return is_key(key, "Addr\"") ? &event.address : nullptr;
    case 'B':
      return is_key(key, "Bytes\"") ? &event.allocated : nullptr;
    case 'D':
      if (is_key(key, "Device Type\"")) return &event.device_type;
      return is_key(key, "Device Id\"") ? &event.device_id : nullptr;
    case 'I':
      if (is_key(key, "Input Dims\"")) return &event.input_dims;
      return is_key(key, "Input type\"") ? &event.input_types : nullptr;
    case 'S':
      return is_key(key, "Sequence number\"") ? &event.sequence : nullptr;
    case 'T':
      return is_key(key, "Total Allocated\"") ? &event.total_allocated : nullptr;
    default:
      return nullptr;
  }
}

std::string_view* argument_field(TraceEvent& event, const char* key) {
  if (key[0] < 'a') return profiler_field(event, key);
  if (is_key(key, "correlation\"")) return &event.correlation;
  if (is_key(key, "name\"")) return &event.label;
  if (is_key(key, "fullname\"")) return &event.fullname;
  if (is_key(key, "stage\"")) return &event.stage;
  if (is_key(key, "step\"")) return &event.step;
  if (is_key(key, "micro_batch\"")) return &event.micro_batch;
  if (is_key(key, "chunk\"")) return &event.chunk;
  if (is_key(key, "layer\"")) return &event.layer;
  if (is_key(key, "kind\"")) return &event.kind;
  if (is_key(key, "bytes\"")) return &event.bytes;
  return nullptr;
}

/// A token runs up to the next one.
std::string_view without_spaces(std::string_view token) {
  while (!token.empty() && static_cast<unsigned char>(token.back()) <= ' ') token.remove_suffix(1);
  return token;
}

enum class Members { of_event, of_arguments, unused };

/// Values that we do not need are walked too: skipping one would not notice a lost bracket or comma.
bool walk_container(ondemand::value& value, int depth, Members members, TraceEvent& event);

[[gnu::always_inline]] inline bool walk_value(ondemand::value& value, int depth, Members members,
                                              TraceEvent& event, std::string_view* out) {
  const std::string_view token = value.raw_json_token();
  const char first = token.empty() ? '\0' : token.front();
  if (first == '"') {
    if (out == nullptr) return value.get_raw_json_string().error() == simdjson::SUCCESS;
    *out = without_spaces(token).substr(1);
    if (!out->empty()) out->remove_suffix(1);
    if (out->find('\\') == out->npos) return value.get_raw_json_string().error() == simdjson::SUCCESS;
    // A name with a bad escape, such as a Windows path, stays as it is written.
    if (std::string_view plain; value.get_string().get(plain) == simdjson::SUCCESS) *out = plain;
    return true;
  }
  if (first == '{' || first == '[') {
    if (depth > max_trace_nesting || !walk_container(value, depth, members, event)) return false;
    const bool keeps_text = out == &event.input_dims || out == &event.input_types;
    if (const char* end = nullptr; keeps_text && value.current_location().get(end) == simdjson::SUCCESS) {
      const char* const start = token.data();
      *out = {start, end};
    }
    return true;
  }
  if (out != nullptr && !(first == 'n' && token.starts_with("null")))
    *out = without_zero_fraction(without_spaces(token));
  // Python writes NaN and Infinity, and C writes nan and inf.
  return (first >= '0' && first <= '9') || std::string_view("-tfnNIi").find(first) != std::string_view::npos;
}

bool walk_object(ondemand::object object, int depth, Members members, TraceEvent& event) {
  for (auto member : object) {
    if (member.error() != simdjson::SUCCESS) return false;
    ondemand::field& field = member.value_unsafe();
    const char* key = field.key().raw();
    std::string_view* out = nullptr;
    Members inner = Members::unused;
    if (members == Members::of_event) {
      out = event_field(event, key);
      if (out == nullptr && is_key(key, "args\"")) inner = Members::of_arguments;
    } else if (members == Members::of_arguments) {
      out = argument_field(event, key);
    }
    if (!walk_value(field.value(), depth + 1, inner, event, out)) return false;
  }
  return true;
}

bool walk_container(ondemand::value& value, int depth, Members members, TraceEvent& event) {
  if (value.raw_json_token().starts_with('{')) {
    ondemand::object object;
    return value.get_object().get(object) == simdjson::SUCCESS && walk_object(object, depth, members, event);
  }
  ondemand::array list;
  if (value.get_array().get(list) != simdjson::SUCCESS) return false;
  for (auto element : list) {
    if (element.error() != simdjson::SUCCESS) return false;
    if (!walk_value(element.value_unsafe(), depth + 1, Members::unused, event, nullptr)) return false;
  }
  return true;
}

void deliver_event(const TraceEvent& event, std::size_t offset, EventSink& sink) {
  try {
    sink.add(event);
  } catch (const BadEvent& error) {
    throw EventFault{offset, error.what()};
  }
}

}  // namespace

struct EventParser::State {
  simdjson::error_code open(std::span<const char> text, ondemand::document& document) {
    return parser.iterate(text.data(), text.size(), text.size() + parser_padding).get(document);
  }

  ondemand::parser parser;
};

EventParser::EventParser() : state_(std::make_unique<State>()) {}
EventParser::~EventParser() = default;

std::size_t EventParser::parse_batch(std::span<const char> text, EventSink& sink) {
  ondemand::document document;
  ondemand::array list;
  if (state_->open(text, document) != simdjson::SUCCESS) return 0;
  if (document.get_array().get(list) != simdjson::SUCCESS) return 0;
  TraceEvent event;
  std::size_t offset = 0;
  for (auto element : list) {
    ondemand::value value;
    if (std::move(element).get(value) != simdjson::SUCCESS) break;
    const std::string_view token = value.raw_json_token();
    if (!token.starts_with('{')) break;
    if (offset != 0) deliver_event(event, offset, sink);
    offset = token.data() - text.data();
    event = {};
    if (!walk_value(value, 1, Members::of_event, event, nullptr)) break;
  }
  return offset;
}

void EventParser::parse_one(std::span<char> text, EventSink& sink) {
  ondemand::document document;
  simdjson::error_code error = state_->open(text, document);
  if (error == simdjson::UTF8_ERROR) {
    // PyTorch's profiler can write freed memory into the names of Python functions.
    std::ranges::replace_if(text, [](char letter) { return (letter & 0x80) != 0; }, '?');
    error = state_->open(text, document);
  }
  if (error != simdjson::SUCCESS) throw EventFault{0, simdjson::error_message(error)};
  TraceEvent event;
  ondemand::object object;
  if (document.get_object().get(object) != simdjson::SUCCESS ||
      !walk_object(object, 1, Members::of_event, event)) {
    const char* place = nullptr;
    const bool is_known = document.current_location().get(place) == simdjson::SUCCESS;
    throw EventFault{
        is_known ? static_cast<std::size_t>(place - text.data()) : text.size() - 1,
        "this is not JSON: a comma, colon, key or value is missing or misplaced here or just before"};
  }
  deliver_event(event, 0, sink);
}

}  // namespace collectives::detail
