// Writing small traces, and looking at what comes of them.
#pragma once

#include <collectives/analyze.h>
#include <collectives/error.h>
#include <fmt/format.h>
#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "support/scratch.h"

namespace collectives::detail {

struct TestTrace {
  void add(std::string_view name, double start, double duration, std::string_view category = "",
           std::string_view arguments = "") {
    events.push_back(
        fmt::format(R"({{"ph":"X","cat":"{}","name":"{}","pid":{},"tid":{},"ts":{},"dur":{},"args":{{{}}}}})",
                    category, name, pid, tid, start, duration, arguments));
  }
  void module(std::string_view name, double start, double duration) {
    add(fmt::format("nn.Module: {}", name), start, duration, "python_function");
  }
  /// A negative `sequence` is left out.
  void op(std::string_view name, double start, double duration, int sequence = -1) {
    add(name, start, duration, "cpu_op",
        sequence < 0 ? "" : fmt::format(R"("Sequence number":{})", sequence));
  }
  /// Autograd at work on the gradient of the operator with that sequence number.
  void node(double start, double duration, int sequence) {
    op("autograd::engine::evaluate_function: MmBackward0", start, duration, sequence);
    op("MmBackward0", start + 1, duration - 2, sequence);
  }
  /// A launch on the current thread, and its kernel much later.
  void launch(double start, double kernel_time) {
    const std::string id = fmt::format(R"("correlation":{})", events.size());
    add("cudaLaunchKernel", start, 1, "cuda_runtime", id);
    add("gemm", start + 50'000, kernel_time, "kernel", id);
  }

  std::string list() const { return fmt::format("{}", fmt::join(events, ",\n")); }
  std::string text(int rank = 0) const {
    return fmt::format("{{\"distributedInfo\":{{\"rank\":{}}},\"traceEvents\":[\n{}\n]}}", rank, list());
  }

  int pid = 1;
  int tid = 1;
  std::vector<std::string> events{};
};

/// Each text is a file of one folder.
inline pipeline::Analysis analyze_texts(const std::vector<std::string>& texts,
                                        const pipeline::AnalysisOptions& options = {}) {
  const Scratch folder;
  for (std::size_t index = 0; index < texts.size(); ++index)
    folder.write(fmt::format("{}.json", index), texts[index]);
  return pipeline::analyze_traces({folder.path()}, options);
}

/// "head Embedding 10; body Block 100/200 300/600", in microseconds, with backward times behind the slashes.
inline std::string summary(const pipeline::Analysis& analysis) {
  std::vector<std::string> parts;
  for (const pipeline::LayerCost& layer : analysis.costs.layers) {
    std::string part =
        fmt::format("{} {}", std::array{"head", "body", "tail"}.at(static_cast<int>(layer.kind)), layer.name);
    for (int index = 0; index < layer.count; ++index) {
      part += fmt::format(
          " {:g}", 1000 * (layer.forward_times.empty() ? layer.forward_time : layer.forward_times[index]));
      if (!layer.backward_time) continue;
      part += fmt::format("/{:g}", 1000 * (layer.backward_times.empty() ? *layer.backward_time
                                                                        : layer.backward_times[index]));
    }
    parts.push_back(part);
  }
  return fmt::format("{}", fmt::join(parts, "; "));
}

inline void expect_costs(const pipeline::Analysis& analysis, const std::string& wanted) {
  EXPECT_EQ(summary(analysis), wanted);
}

inline void expect_within(const std::string& text, const std::string& part) {
  EXPECT_TRUE(text.find(part) != std::string::npos) << "\"" << part << "\" is not in: " << text;
}

inline void expect_note(const pipeline::Analysis& analysis, const std::string& part) {
  expect_within(fmt::format("{}", fmt::join(analysis.notes, "\n")), part);
}

/// The message with which `analyze` refuses its files.
template <class Analyze>
std::string refusal_by(const Analyze& analyze) {
  try {
    return "accepted: " + summary(analyze());
  } catch (const Error& error) {
    EXPECT_TRUE(error.code() == ErrorCode::invalid_argument);
    return error.what();
  }
}

inline std::string refusal_of(const std::vector<std::string>& paths,
                              const pipeline::AnalysisOptions& options = {}) {
  return refusal_by([&] { return pipeline::analyze_traces(paths, options); });
}

inline std::string refusal_of_texts(const std::vector<std::string>& texts) {
  return refusal_by([&] { return analyze_texts(texts); });
}

inline void expect_refusal(const std::string& text, const std::string& part,
                           const pipeline::AnalysisOptions& options = {}) {
  const Scratch folder;
  folder.write("trace.json", text);
  expect_within(refusal_of({folder.path() + "/trace.json"}, options), part);
}

}  // namespace collectives::detail
