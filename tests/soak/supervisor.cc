#include "soak/supervisor.h"

#include <fmt/core.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <thread>

#include "base/text.h"

namespace collectives::soak {
namespace {

// A report is one line of a rank's output: "@soak <name> <numbers...> : <text>".
constexpr std::string_view marker = "@soak ";

/// What this process holds that the library could have left behind.
std::string holdings() {
  const auto entries = [](const char* folder) {
    return std::distance(std::filesystem::directory_iterator(folder), {});
  };
  int segments = 0;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    if (line.find("/memfd:") != std::string::npos || line.find("/dev/shm/") != std::string::npos) ++segments;
  }
  siginfo_t child{};
  const bool has_children = ::waitid(P_ALL, 0, &child, WEXITED | WNOHANG | WNOWAIT) == 0;
  return fmt::format("{} threads, {} descriptors, {} segments and {} child processes",
                     entries("/proc/self/task"), entries("/proc/self/fd"), segments,
                     has_children ? "some" : "no");
}

double in_milliseconds(Clock::duration time) {
  return std::chrono::duration<double, std::milli>(time).count();
}

}  // namespace

void report(std::string_view name, const std::vector<std::int64_t>& numbers, std::string_view text) {
  std::string line = fmt::format("{}{}", marker, name);
  for (const std::int64_t number : numbers) line += fmt::format(" {}", number);
  line += fmt::format(" : {}", text);
  std::ranges::replace(line, '\n', '|');
  line += '\n';
  if (::write(STDOUT_FILENO, line.data(), line.size()) != std::ssize(line)) std::abort();
}

void report(Defect defect, std::string_view text) { report("defect", {static_cast<int>(defect)}, text); }

std::vector<Event> read_reports(int rank, const std::string& output, std::vector<Finding>& findings) {
  std::vector<Event> events;
  std::istringstream lines(output);
  for (std::string line; std::getline(lines, line);) {
    if (!line.starts_with(marker)) continue;
    std::istringstream words(line.substr(marker.size()));
    Event event{.rank = rank};
    words >> event.name;
    for (std::int64_t number = 0; words >> number;) event.numbers.push_back(number);
    event.text = line.substr(line.find(" : ") + 3);
    if (event.name == "defect") {
      findings.push_back(
          {static_cast<Defect>(event.numbers.at(0)), fmt::format("rank {}: {}", rank, event.text)});
    } else {
      events.push_back(std::move(event));
    }
  }
  return events;
}

void act_as_rank(const Scenario& scenario, const TrialOptions& options) {
  const std::string before = holdings();
  scenario.run_rank();
  if (options.plant == Defect::hang) ::pause();
  if (options.plant == Defect::crash) (void)std::raise(SIGTERM);
  // A thread that has been joined can stay listed for a moment.
  const TimePoint give_up = detail::deadline_after(options.deadline);
  while (holdings() != before && Clock::now() < give_up) std::this_thread::sleep_for(Milliseconds(2));
  if (const std::string after = holdings(); after != before) {
    report(Defect::leak, fmt::format("it began with {}, and ends with {}", before, after));
  }
}

std::vector<Verdict> OneFaultScenario::run(std::vector<std::string> command, Milliseconds limit,
                                           std::string& output) const {
  detail::JobSpec spec = job();
  spec.command = std::move(command);
  spec.bind = false;
  spec.output = detail::OutputMode::capture;
  spec.keep_going = true;
  spec.timeout = limit;
  const detail::JobResult result = detail::run_job(spec);

  std::vector<Event> events;
  std::vector<Finding> findings;
  if (result.timed_out) findings.push_back({Defect::hang, result.failure});
  for (const detail::RankResult& rank : result.ranks) {
    std::ranges::move(read_reports(rank.rank, rank.output, findings), std::back_inserter(events));
    output += fmt::format("output of rank {}:\n{}", rank.rank, rank.output);
    const bool as_planned = rank.signal == SIGKILL && std::ranges::count(spec.may_die, rank.rank) != 0;
    if (!rank.succeeded() && !rank.ended_by_launcher && !as_planned) {
      findings.push_back({Defect::crash, fmt::format("rank {} {}", rank.rank, describe_end(rank))});
    }
    // Segments have no name, so they go with the last process that maps them.
    if (::getpgid(rank.pid) == rank.pid) {
      findings.push_back({Defect::leak, fmt::format("rank {} (pid {}) is still there", rank.rank, rank.pid)});
    }
  }
  Verdict verdict = judge(events);
  verdict.findings.insert(verdict.findings.begin(), findings.begin(), findings.end());
  return {verdict};
}

void Tally::add(const Verdict& verdict) {
  Row& row = rows_[verdict.fault];
  ++row.trials;
  row.mid_call += verdict.mid_call ? 1 : 0;
  if (verdict.detection) {
    row.detections.insert(std::ranges::upper_bound(row.detections, *verdict.detection), *verdict.detection);
  }
  for (const Finding& finding : verdict.findings) ++defects_.at(static_cast<std::size_t>(finding.defect));
}

std::string Tally::table() const {
  std::string text =
      fmt::format("{:<20}{:>8}{:>10}{:>12}{:>12}\n", "fault", "faults", "mid-call", "median ms", "worst ms");
  for (const auto& [fault, row] : rows_) {
    text += fmt::format("{:<20}{:>8}{:>10}", fault, row.trials, row.mid_call);
    if (!row.detections.empty()) {
      text += fmt::format("{:>12.1f}{:>12.1f}", in_milliseconds(row.detections[row.detections.size() / 2]),
                          in_milliseconds(row.detections.back()));
    }
    text += '\n';
  }
  constexpr std::array<std::string_view, defect_names.size()> labels = {
      "hangs", "wrong results", "wrongly blamed ranks", "buffers touched after an error",
      "leaks", "crashes",       "second successors"};
  for (std::size_t defect = 0; defect < labels.size(); ++defect) {
    text += fmt::format("{}: {}\n", labels[defect], defects_[defect]);
  }
  return text;
}

}  // namespace collectives::soak
