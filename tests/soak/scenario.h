// What the soak program's supervisor knows of a scenario. Everything about a trial follows from its seed.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "launch/launch.h"

namespace collectives::soak {

using detail::Clock;
using detail::Milliseconds;
using detail::TimePoint;

/// What a trial can find wrong.
enum class Defect { hang, result, blame, touch, leak, crash, successor };
inline constexpr auto defect_names =
    std::to_array<std::string_view>({"hang", "result", "blame", "touch", "leak", "crash", "successor"});

struct Finding {
  Defect defect;
  std::string text;
};

/// Something that a rank saw, for the scenario to judge once all ranks have ended.
struct Event {
  int rank = 0;
  std::string name{};
  std::vector<std::int64_t> numbers{};
  std::string text{};
};

/// These tell the supervisor, from any thread of a rank. What has been told survives a kill.
void report(std::string_view name, const std::vector<std::int64_t>& numbers, std::string_view text = {});
void report(Defect defect, std::string_view text);

struct Verdict {
  /// The row of the table that the trial counts in.
  std::string fault;
  /// Whether the victim was inside a call when the fault struck.
  bool mid_call = false;
  /// How long the slowest rank took to notice.
  std::optional<Clock::duration> detection{};
  std::vector<Finding> findings{};
};

struct TrialOptions {
  std::uint64_t seed = 0;
  /// The timeout in trials that have to wait for one.
  Milliseconds deadline{1000};
  /// A defect to commit on purpose, which shows that its checker works.
  std::optional<Defect> plant{};
};

/// One trial. The supervisor and every rank each make their own from the same options.
class Scenario {
 public:
  virtual ~Scenario() = default;

  virtual std::string describe() const = 0;
  /// By its end the rank must have let go of every thread, descriptor and segment.
  virtual void run_rank() const = 0;
  /// Starts `command` as the ranks, and gives a verdict for each fault. One that takes longer than `limit`
  /// counts as a hang. `output` gets all that the ranks printed.
  virtual std::vector<Verdict> run(std::vector<std::string> command, Milliseconds limit,
                                   std::string& output) const = 0;
};

/// A trial with one fault, which its ranks commit themselves.
class OneFaultScenario : public Scenario {
 public:
  std::vector<Verdict> run(std::vector<std::string> command, Milliseconds limit,
                           std::string& output) const final;

 private:
  /// The ranks, their environment and who may die.
  virtual detail::JobSpec job() const = 0;
  virtual Verdict judge(std::span<const Event> events) const = 0;
};

/// Random calls on nested groups, one fault, shrink(), and more calls.
std::unique_ptr<Scenario> make_group_faults(const TrialOptions& options);
/// Checkpoints, a kill during a save, and perhaps another while the survivors recover.
std::unique_ptr<Scenario> make_checkpoint_faults(const TrialOptions& options);
/// One job through ten faults of processes, hosts and networks, and others while it recovers, with repair()
/// and grow().
std::unique_ptr<Scenario> make_membership_faults(const TrialOptions& options);

}  // namespace collectives::soak
