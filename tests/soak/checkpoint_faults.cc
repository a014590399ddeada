// The scenario of kills during saves and restores, and the rules by which what is restored is judged.
#include <collectives/checkpoint.h>
#include <collectives/collectives.h>
#include <fmt/core.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <functional>
#include <map>
#include <numeric>
#include <random>
#include <thread>

#include "base/hash.h"
#include "base/text.h"
#include "soak/scenario.h"

namespace collectives::soak {
namespace {

/// When the last victim dies. Before either of the last two, another has died in a save.
enum class Moment { first_save, later_save, restore, next_save };
constexpr auto moment_names = std::to_array<std::string_view>({"1st save", "save", "restore", "next save"});

constexpr int saves_at_first = 4;
/// A version is its step plus this for each shrink() before it, so later ones are greater.
constexpr std::uint64_t versions_per_group = 100;

struct CheckpointPlan {
  explicit CheckpointPlan(std::uint64_t trial_seed) : seed(trial_seed) {
    std::mt19937_64 random(detail::mix(seed, 0));
    const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
    moment = static_cast<Moment>(seed % moment_names.size());
    const int kills = moment >= Moment::restore ? 2 : 1;
    hosts.resize(kills + 2 + below(3));
    const int host_count = 1 + below(3);
    for (int rank = 0; rank < std::ssize(hosts); ++rank)
      hosts[rank] = rank < host_count ? rank : below(host_count);
    to_bear = {.ranks = std::max(kills, 1 + below(2)), .hosts = host_count > 1 ? below(2) : 0};
    victims.resize(hosts.size());
    std::iota(victims.begin(), victims.end(), 0);
    std::ranges::shuffle(victims, random);
    victims.resize(kills);
    fatal_step = moment == Moment::first_save ? 1 : 2 + below(saves_at_first - 1);
    largest_words = std::size_t{1} << (6 + 6 * below(3));
  }

  /// Some are empty, and each has a size of its own.
  std::vector<std::uint64_t> state(int world_rank, std::uint64_t version) const {
    const std::uint64_t key = detail::mix(detail::mix(seed, world_rank), version);
    std::vector<std::uint64_t> words(key % 5 == 0 ? 0 : key / 5 % largest_words);
    std::iota(words.begin(), words.end(), key);
    return words;
  }

  std::uint64_t seed;
  Moment moment;
  std::vector<int> hosts;
  checkpoint::Losses to_bear;
  std::vector<int> victims;
  int fatal_step;
  std::size_t largest_words;
};

class SavingRank {
 public:
  SavingRank(const CheckpointPlan& plan, const TrialOptions& options) : plan_(plan), options_(options) {}

  void run() {
    for (;; ++shrinks_) {
      try {
        return go_on();
      } catch (const Error& error) {
        const auto is_victim = [this](int rank) { return std::ranges::count(plan_.victims, rank) != 0; };
        if (error.code() != ErrorCode::peer_lost) return report(Defect::result, error.what());
        if (error.culprits().empty() || !std::ranges::all_of(error.culprits(), is_victim)) {
          report(Defect::blame, error.what());
        }
        group_ = group_.shrink();
      }
    }
  }

 private:
  static Clock::duration time_of(const std::function<void()>& call) {
    const TimePoint start = Clock::now();
    call();
    return Clock::now() - start;
  }

  /// Finds how long the calls take, so that kills fall all over them on any machine.
  void rehearse() {
    checkpoint::Checkpointer rehearsal(group_, plan_.to_bear);
    const std::vector<std::uint64_t> state = plan_.state(world_rank_, 0);
    group_.barrier();
    first_save_time_ = time_of([&] { rehearsal.save(0, {{"words", state}}); });
    save_time_ = time_of([&] { rehearsal.save(0, {{"words", state}}); });
    restore_time_ = time_of([&] { rehearsal.restore(group_); }) + save_time_ / 2;
  }

  void go_on() {
    if (shrinks_ == 0) {
      rehearse();
    } else {
      call(is_second_victim(Moment::restore), restore_time_, [this] { restore(); });
    }
    for (int step = 1; step <= (shrinks_ == 0 ? saves_at_first : 2); ++step) {
      const bool fatal = shrinks_ == 0 ? world_rank_ == plan_.victims[0] && step == plan_.fatal_step
                                       : is_second_victim(Moment::next_save);
      save(shrinks_ * versions_per_group + step, fatal);
    }
    check_last_save();
    group_.barrier();
    report("finished", {});
  }

  /// A failure can leave the ranks unlike each other in ways that show only when a later save is restored.
  void check_last_save() {
    const std::uint64_t last = members_.rbegin()->first;
    const std::optional<checkpoint::Restored> restored = checkpoints_.restore(group_);
    if (!restored || !holds(restored->own, last, plan_.state(world_rank_, last))) {
      report(Defect::result, fmt::format("the last save, of version {}, is wrong or missing", last));
    }
  }

  bool is_second_victim(Moment moment) const {
    return plan_.moment == moment && world_rank_ == plan_.victims[1];
  }

  /// If it is `fatal`, this rank dies within `usual` of its start, or else as it ends.
  void call(bool fatal, Clock::duration usual, const std::function<void()>& body) const {
    if (!fatal) return body();
    std::atomic<bool> in_call = true;
    const std::jthread killer([&] {
      std::this_thread::sleep_for(usual * static_cast<int>(detail::mix(plan_.seed, world_rank_) % 1000) /
                                  1000);
      report("fault", {in_call ? 1 : 0});
      ::kill(::getpid(), SIGKILL);
    });
    body();
    in_call = false;
  }

  void save(std::uint64_t version, bool fatal) {
    members_[version] = group_.ranks();
    std::vector<std::uint64_t> state = plan_.state(world_rank_, version);
    call(fatal, version == 1 ? first_save_time_ : save_time_, [&] {
      if (detail::mix(plan_.seed, version) % 2 == 0) {
        checkpoints_.save(version, {{"words", state}});
      } else {
        checkpoints_.save_in_background(version, {{"words", state}});
        std::ranges::fill(state, 0);
        // As in training, where a failure is as likely to show in the caller's own group.
        group_.barrier();
        checkpoints_.wait();
      }
      report("saved", {static_cast<std::int64_t>(version)});
    });
  }

  void restore() {
    const auto heir_of = [this](int lost) { return lost % group_.size(); };
    const std::optional<checkpoint::Restored> restored = checkpoints_.restore(group_, heir_of);
    const std::uint64_t version = restored ? restored->own.version() : 0;
    report("restored", {shrinks_, static_cast<std::int64_t>(version)});
    if (!restored) return;
    std::map<int, checkpoint::SavedState> states = restored->inherited;
    states.emplace(world_rank_, restored->own);
    for (const int member : members_.at(version)) {
      const bool is_lost = std::ranges::count(group_.ranks(), member) == 0;
      if (member != world_rank_ && !(is_lost && heir_of(member) == group_.rank())) continue;
      std::vector<std::uint64_t> expected = plan_.state(member, version);
      if (options_.plant == Defect::result) expected.push_back(0);
      const auto found = states.extract(member);
      if (!found || !holds(found.mapped(), version, expected)) {
        report(Defect::result,
               fmt::format("version {} of world rank {} is wrong or missing", version, member));
      }
    }
    if (!states.empty()) report(Defect::result, "it got a state that was meant for another");
  }

  static bool holds(const checkpoint::SavedState& state, std::uint64_t version,
                    const std::vector<std::uint64_t>& expected) {
    std::vector<std::uint64_t> words(state.at("words").count());
    state.copy_to("words", words);
    return state.version() == version && words == expected;
  }

  const CheckpointPlan& plan_;
  const TrialOptions& options_;
  GroupCoordinator group_ = init({.device = Device::cpu()});
  int world_rank_ = group_.rank();
  checkpoint::Checkpointer checkpoints_{group_, plan_.to_bear};
  std::int64_t shrinks_ = 0;
  /// By version: the world ranks that saved it.
  std::map<std::uint64_t, std::vector<int>> members_;
  Clock::duration first_save_time_{};
  Clock::duration save_time_{};
  Clock::duration restore_time_{};
};

class CheckpointFaults final : public OneFaultScenario {
 public:
  explicit CheckpointFaults(const TrialOptions& options) : options_(options), plan_(options.seed) {}

  std::string describe() const override {
    std::string text = fmt::format("kills of {} in save {} and up to {}; to bear {} ranks or {} hosts; hosts",
                                   detail::format_ranks(plan_.victims), plan_.fatal_step, moment_name(),
                                   plan_.to_bear.ranks, plan_.to_bear.hosts);
    for (const int host : plan_.hosts) text += fmt::format(" {}", host);
    return text;
  }

  detail::JobSpec job() const override {
    const auto environment = [this](int rank) {
      return detail::EnvironmentChanges{{"COLLECTIVES_CPU_BACKEND", "auto"},
                                        {"COLLECTIVES_DEVICE_BACKEND", "auto"},
                                        {"COLLECTIVES_HOST_ID", fmt::format("host-{}", plan_.hosts[rank])},
                                        {"COLLECTIVES_SOCKET_IFNAME", "lo"}};
    };
    return {
        .ranks = static_cast<int>(plan_.hosts.size()), .environment = environment, .may_die = plan_.victims};
  }

  void run_rank() const override { SavingRank(plan_, options_).run(); }

  Verdict judge(std::span<const Event> events) const override {
    Verdict verdict{.fault = std::string(moment_name())};
    const auto count = [&](std::string_view name) { return std::ranges::count(events, name, &Event::name); };
    if (count("fault") != std::ssize(plan_.victims) ||
        count("finished") + count("fault") != std::ssize(plan_.hosts)) {
      verdict.findings.push_back({Defect::crash, fmt::format("{} ranks were killed, and {} finished",
                                                             count("fault"), count("finished"))});
    }
    for (const Event& event : events) {
      if (event.name == "fault" && event.rank == plan_.victims.back())
        verdict.mid_call = event.numbers.at(0) != 0;
      if (event.name != "restored") continue;
      for (const Event& other : events) {
        if (!contradicts(other, event)) continue;
        verdict.findings.push_back(
            {Defect::result, fmt::format("rank {} restored version {}, but rank {} {} version {}", event.rank,
                                         event.numbers.at(1), other.rank, other.name, other.numbers.back())});
      }
    }
    return verdict;
  }

 private:
  std::string_view moment_name() const { return moment_names.at(static_cast<std::size_t>(plan_.moment)); }

  /// A restore gives all the same version, and none older than any rank, even a victim, was told is saved.
  static bool contradicts(const Event& other, const Event& restored) {
    const std::int64_t shrinks = restored.numbers.at(0);
    const std::int64_t version = restored.numbers.at(1);
    if (other.name == "restored") return other.numbers.at(0) == shrinks && other.numbers.at(1) != version;
    if (other.name != "saved") return false;
    return other.numbers.at(0) > version && other.numbers.at(0) < shrinks * std::int64_t{versions_per_group};
  }

  TrialOptions options_;
  CheckpointPlan plan_;
};

}  // namespace

std::unique_ptr<Scenario> make_checkpoint_faults(const TrialOptions& options) {
  return std::make_unique<CheckpointFaults>(options);
}

}  // namespace collectives::soak
