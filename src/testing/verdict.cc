#include "testing/verdict.h"

#include <fmt/core.h>

#include <algorithm>
#include <tuple>

#include "base/text.h"

namespace collectives::detail {
namespace {

using Kind = RankReport::Kind;

/// Which kinds of report a rank has made.
class Progress {
 public:
  void add(Kind kind) { seen_ |= bit(kind); }
  bool has(Kind kind) const { return (seen_ & bit(kind)) != 0; }
  bool failed() const { return has(Kind::failure) || has(Kind::consequence); }

  std::string_view where() const {
    if (has(Kind::left)) return "after the body had ended";
    return has(Kind::entered) ? "before the body had ended" : "before it reached the body";
  }

 private:
  static unsigned bit(Kind kind) { return 1U << static_cast<unsigned>(kind); }
  unsigned seen_ = 0;
};

/// What is wrong with the way a rank ended, beyond what it has reported itself.
std::optional<std::string> fault_in_end(const JobSpec& spec, const JobResult& job, const RankResult& rank,
                                        const Progress& progress) {
  const bool may_die = std::ranges::count(spec.may_die, rank.rank) > 0;
  if (rank.ended_by_launcher) {
    const bool all_may_die = std::ranges::all_of(
        job.ranks, [&](const RankResult& other) { return std::ranges::count(spec.may_die, other.rank) > 0; });
    if (!job.timed_out || (may_die && !all_may_die)) return std::nullopt;
    return fmt::format("It did not finish within {}, and was killed {}.", format_duration(spec.timeout),
                       progress.where());
  }
  if (may_die && progress.has(Kind::entered)) return std::nullopt;
  if (rank.signal == 0 && progress.has(Kind::test_over)) {
    if (progress.failed()) return std::nullopt;
    if (progress.has(Kind::skip) && rank.exit_status == skip_status) return std::nullopt;
    if (progress.has(Kind::left) && rank.exit_status == 0) return std::nullopt;
  }
  return fmt::format("It {} {}.", describe_end(rank), progress.where());
}

std::string labelled_output(const RankResult& rank) {
  std::string text;
  for (std::string_view rest = rank.output; !rest.empty();) {
    const std::string_view line = rest.substr(0, rest.find('\n'));
    rest.remove_prefix(std::min(rest.size(), line.size() + 1));
    // GoogleTest's own lines. ctest would take a failed test for a skipped one if it saw the second.
    if (line.starts_with("Running main() from ") || line.starts_with("[  SKIPPED ]")) continue;
    text += fmt::format("[{}] {}\n", rank.rank, line);
  }
  return text;
}

}  // namespace

TestVerdict judge_ranks(const JobSpec& spec, const JobResult& job, const std::vector<RankReport>& reports) {
  TestVerdict verdict;
  std::vector<Progress> progress(job.ranks.size());
  std::vector<RankReport> faults;
  for (const RankReport& report : reports) {
    progress.at(static_cast<std::size_t>(report.rank)).add(report.kind);
    if (report.kind == Kind::failure || report.kind == Kind::consequence) faults.push_back(report);
    if (report.kind == Kind::skip && !verdict.skip) {
      verdict.skip = fmt::format("Rank {} skipped the test: {}", report.rank, report.text);
    }
  }
  for (const RankResult& rank : job.ranks) {
    if (auto text = fault_in_end(spec, job, rank, progress[static_cast<std::size_t>(rank.rank)])) {
      faults.push_back(
          {.kind = Kind::failure, .rank = rank.rank, .text = std::move(*text), .time = rank.end_time});
    }
  }

  // Peers can notice a crash before the launcher does, so time alone would put effects before causes.
  std::ranges::stable_sort(faults, {}, [](const RankReport& fault) {
    return std::tuple(fault.kind == Kind::consequence, fault.time);
  });
  if (verdict.skip && !faults.empty() && faults.front().kind == Kind::consequence) faults.clear();
  if (!faults.empty()) verdict.skip.reset();

  std::vector<bool> shown(job.ranks.size(), false);
  for (const RankReport& fault : faults) {
    const auto index = static_cast<std::size_t>(fault.rank);
    const bool first = verdict.failures.empty() && faults.size() > 1 && !job.timed_out;
    std::string text = fmt::format("Rank {} of {} failed{}: {}", fault.rank, job.ranks.size(),
                                   first ? " first" : "", fault.text);
    const std::string output = shown[index] ? "" : labelled_output(job.ranks[index]);
    if (!output.empty()) text += fmt::format("\nOutput of rank {}:\n{}", fault.rank, output);
    shown[index] = true;
    verdict.failures.push_back({fault.file, fault.line, std::move(text)});
  }
  for (std::size_t index = 0; index < job.ranks.size(); ++index) {
    if (!shown[index]) verdict.other_output += labelled_output(job.ranks[index]);
  }
  if (!job.succeeded() && faults.empty() && !verdict.skip) verdict.failures.push_back({.text = job.failure});
  return verdict;
}

}  // namespace collectives::detail
