// Runs `collectives generate` on a tiny model.
#pragma once

#include <fmt/core.h>
#include <gtest/gtest.h>

#include <cstring>
#include <nlohmann/json.hpp>

#include "generate/slow_model.h"
#include "launch/launch.h"
#include "launch/process.h"

namespace collectives::detail {

using Words = std::vector<std::string>;

inline Words operator+(Words first, const Words& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

inline bool has_text(const std::string& text, const std::string& part) {
  return text.find(part) != std::string::npos;
}

/// Whether a rank's lines, as the launcher marks them, hold every part.
inline bool rank_said(const std::string& output, int rank, const Words& parts) {
  std::string own;
  for (const std::string& line : sorted_lines(output)) {
    if (line.starts_with(fmt::format("[{}] ", rank))) own += line;
  }
  return std::ranges::all_of(parts, [&](const std::string& part) { return has_text(own, part); });
}

/// In a GPU bundle it lies beside the tests.
inline std::string collectives_program() {
  const std::filesystem::path beside = std::filesystem::path(this_program()).replace_filename("collectives");
  return std::filesystem::exists(beside) ? beside.string() : COLLECTIVES_PROGRAM;
}

inline Words generate_command(const test::SlowModel& model) {
  return {collectives_program(), "generate", "--model", model.folder(), "--threads", "1"};
}

/// Each rank runs `script` first. The launcher stops none for another's failure, and does not tell them so.
inline Words under_launcher(int ranks, const std::string& script = ":") {
  return {collectives_program(),
          "run",
          "-n",
          std::to_string(ranks),
          "--keep-going",
          "--prefix-output",
          "--",
          "sh",
          "-c",
          script + R"(; unset COLLECTIVES_LAUNCHER_REPLACEMENTS; exec "$@")",
          "sh"};
}

inline nlohmann::json json_from(const Words& command) {
  Process process(command + Words{"--json"});
  EXPECT_EQ(process.wait(), 0) << process.err();
  const std::string out = process.out();
  return nlohmann::json::parse(out.starts_with("[0] ") ? out.substr(4) : out);
}

/// The largest relative error in a file that --logits wrote.
inline double error_in_logits(const test::SlowModel& model, const nlohmann::json& report,
                              const std::string& path) {
  const std::string bytes = read_file(path).substr(128);
  std::vector<float> values(bytes.size() / sizeof(float));
  std::memcpy(values.data(), bytes.data(), values.size() * sizeof(float));
  const std::size_t share = values.size() / report["sequences"].size();
  double worst = 0;
  for (std::size_t index = 0; const auto& sequence : report["sequences"]) {
    const auto own = std::span(values).subspan(share * index++, share);
    worst = std::max(worst, model.error_of(sequence["prompt_tokens"], sequence["tokens"], own));
  }
  return worst;
}

}  // namespace collectives::detail
