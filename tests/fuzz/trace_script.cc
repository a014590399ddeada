#include "fuzz/trace_script.h"

#include <collectives/analyze.h>
#include <collectives/error.h>

#include <fstream>
#include <stdexcept>

#include "planner/analyze/trace_reader.h"

namespace collectives::detail {
namespace {

class EventDigest final : public EventSink {
 public:
  void add(const TraceEvent& event) override {
    for (const std::string_view field : {event.ph, event.name, event.ts, event.dur, event.correlation}) {
      // Only the careful path replaces what is not UTF-8.
      for (const char letter : field) text += (letter & 0x80) != 0 ? '?' : letter;
      text += '|';
    }
  }

  std::string text;
};

void check_refusal(const Error& error) {
  if (error.code() != ErrorCode::invalid_argument) throw std::logic_error(error.what());
}

std::string digest_trace(const std::string& path, std::size_t batch_bytes) {
  EventDigest digest;
  try {
    return read_trace(path, digest, {}, batch_bytes).not_a_trace + digest.text;
  } catch (const Error& error) {
    check_refusal(error);
    if (!std::string_view(error.what()).starts_with(path)) throw std::logic_error(error.what());
    return error.what();
  }
}

}  // namespace

bool run_trace_script(std::string_view text, const std::string& path) {
  std::ofstream(path, std::ios::binary) << text;
  if (digest_trace(path, 0) != digest_trace(path, 150 + text.size() % 7 * 200)) {
    throw std::logic_error("batches give other events than reading one at a time");
  }
  pipeline::AnalysisOptions options;
  if (text.size() % 2 == 0) options.layers = {"Block"};
  if (text.size() % 3 == 0) options.micro_batches = 2;
  pipeline::Analysis analysis;
  try {
    analysis = pipeline::analyze_traces({path}, options);
  } catch (const Error& error) {
    check_refusal(error);
    return false;
  }
  try {
    pipeline::parse_layer_costs(pipeline::to_json(analysis.costs));
  } catch (const Error& error) {
    throw std::logic_error(error.what());
  }
  return true;
}

}  // namespace collectives::detail
