// The scenario of faults in nested groups, and the rules by which its errors are judged.
#include <fmt/core.h>

#include <map>
#include <set>

#include "base/text.h"
#include "soak/plan.h"

namespace collectives::soak {
namespace {

struct SeenError {
  explicit SeenError(const Event& event)
      : rank(event.rank),
        group(static_cast<int>(event.numbers.at(0))),
        code(static_cast<ErrorCode>(event.numbers.at(1))),
        began(event.numbers.at(2)),
        threw(event.numbers.at(3)),
        culprits(event.numbers.begin() + 4, event.numbers.end()),
        text(event.text) {}

  int rank;
  int group;
  ErrorCode code;
  std::int64_t began;
  std::int64_t threw;
  std::vector<int> culprits;
  std::string text;
};

class GroupFaults final : public OneFaultScenario {
 public:
  explicit GroupFaults(const TrialOptions& options) : options_(options), plan_(options.seed) {}

  std::string describe() const override {
    std::string text =
        fmt::format("{} by rank {} at step {}, in group {}; backend {}, hosts", fault_name(), plan_.victim,
                    plan_.fault_step, plan_.steps[plan_.fault_step].group, plan_.backend);
    for (const int host : plan_.hosts) text += fmt::format(" {}", host);
    text += "; groups";
    for (const PlannedGroup& group : plan_.groups) text += " {" + detail::format_list(group.ranks) + '}';
    return text;
  }

  detail::JobSpec job() const override {
    const auto environment = [this](int rank) {
      return detail::EnvironmentChanges{{"COLLECTIVES_CPU_BACKEND", plan_.backend},
                                        {"COLLECTIVES_DEVICE_BACKEND", plan_.backend},
                                        {"COLLECTIVES_HOST_ID", fmt::format("host-{}", plan_.hosts[rank])},
                                        {"COLLECTIVES_SOCKET_IFNAME", "lo"}};
    };
    return {.ranks = plan_.groups[0].size(),
            .environment = environment,
            .may_die = std::vector<int>(plan_.victim_is_lost() ? 1 : 0, plan_.victim)};
  }

  void run_rank() const override { follow(plan_, options_); }

  Verdict judge(std::span<const Event> events) const override {
    Verdict verdict{.fault = std::string(fault_name())};
    std::int64_t struck = INT64_MAX;
    std::vector<SeenError> errors;
    std::set<int> half_made;
    std::set<int> finished;
    for (const Event& event : events) {
      if (event.name == "error") errors.emplace_back(event);
      if (event.name == "lacks") half_made.insert(static_cast<int>(event.numbers.at(0)));
      if (event.name == "finished") finished.insert(event.rank);
      if (event.name == "fault") {
        struck = event.numbers.at(0);
        verdict.mid_call = event.numbers.at(1) != 0;
      }
    }
    if (struck == INT64_MAX) verdict.findings.push_back({Defect::crash, "the fault never struck"});
    for (const SeenError& error : errors) {
      const std::string objection = error.threw < struck ? "before the fault" : object_to(error, half_made);
      if (objection.empty()) continue;
      const bool waited_in_vain = error.code == ErrorCode::timeout && plan_.fault != Fault::stop;
      verdict.findings.push_back(
          {waited_in_vain ? Defect::hang : Defect::blame,
           fmt::format("rank {} got {} blaming {{{}}} in group {}, {}: {}", error.rank, to_string(error.code),
                       detail::format_list(error.culprits), error.group, objection, error.text)});
    }
    for (const int rank : finished) find_missed_errors(rank, errors, half_made, verdict);
    if (struck != INT64_MAX) verdict.detection = slowest_detection(errors, struck);
    return verdict;
  }

 private:
  std::string_view fault_name() const { return fault_names.at(static_cast<std::size_t>(plan_.fault)); }

  bool must_fail(int group) const {
    return plan_.victim_is_lost() ? plan_.groups[group].contains(plan_.victim) : group == plan_.target;
  }

  /// Every error has the fault's own code and names the victim alone, in whichever group it is thrown.
  /// A group that need not fail may do so only if a stop holds up its members elsewhere, or if the fault
  /// kept one of them from making it. The shrunk group never may.
  std::string object_to(const SeenError& error, const std::set<int>& half_made) const {
    if (error.group == std::ssize(plan_.groups)) return "in or after shrink()";
    if (!must_fail(error.group) && plan_.fault != Fault::stop && !half_made.contains(error.group)) {
      return "which must keep working";
    }
    constexpr std::array codes = {ErrorCode::peer_lost, ErrorCode::timeout, ErrorCode::contract_violation,
                                  ErrorCode::aborted};
    const ErrorCode code = codes.at(static_cast<std::size_t>(plan_.fault));
    // Two ranks that disagree have no minority.
    const bool is_tie = plan_.fault == Fault::mismatch &&
                        (plan_.groups[plan_.target].size() == 2 || is_transfer(plan_.wrong_call.kind));
    const std::vector<int> culprits(is_tie ? 0 : 1, plan_.victim);
    if (error.code == code && error.culprits == culprits) return {};
    return fmt::format("and not {} blaming {{{}}}", to_string(code), detail::format_list(culprits));
  }

  void find_missed_errors(int rank, const std::vector<SeenError>& errors, const std::set<int>& half_made,
                          Verdict& verdict) const {
    for (int group = 0; group < std::ssize(plan_.groups); ++group) {
      if (!must_fail(group) || !plan_.groups[group].contains(rank) || half_made.contains(group)) continue;
      const auto is_it = [&](const SeenError& error) { return error.rank == rank && error.group == group; };
      if (std::ranges::any_of(errors, is_it)) continue;
      verdict.findings.push_back(
          {Defect::result, fmt::format("rank {} saw no error in group {}", rank, group)});
    }
  }

  /// Each rank's time runs to its first error: from the fault, or from the start of that call if later.
  Clock::duration slowest_detection(const std::vector<SeenError>& errors, std::int64_t struck) const {
    std::map<int, const SeenError*> firsts;
    for (const SeenError& error : errors) {
      const SeenError*& first = firsts[error.rank];
      if (first == nullptr || error.threw < first->threw) first = &error;
    }
    const Clock::duration allowed = plan_.fault == Fault::stop ? options_.deadline : Milliseconds(0);
    Clock::duration slowest{};
    for (const auto& [rank, error] : firsts) {
      slowest = std::max(slowest, Clock::duration(error->threw - std::max(error->began, struck)) - allowed);
    }
    return slowest;
  }

  TrialOptions options_;
  Plan plan_;
};

}  // namespace

std::unique_ptr<Scenario> make_group_faults(const TrialOptions& options) {
  return std::make_unique<GroupFaults>(options);
}

}  // namespace collectives::soak
