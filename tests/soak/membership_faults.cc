// The scenario of a job that stays at full size. Its hosts are network namespaces, and rank 0 hosts its
// store. The trial commits one fault, stands in for a launcher until the job has saved again, and commits the
// next.
#include <fmt/core.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmath>
#include <csignal>
#include <random>

#include "base/text.h"
#include "launch/processes.h"
#include "launch/rank_setup.h"
#include "soak/board.h"
#include "soak/supervisor.h"
#include "support/network_namespaces.h"

namespace collectives::soak {
namespace {

using test::NetworkNamespaces;

constexpr int host_count = 5;
constexpr int ranks_per_host = 2;
constexpr int faults_per_trial = 10;

class MembershipTrial {
 public:
  MembershipTrial(const TrialOptions& options, std::vector<std::string> command, Milliseconds limit)
      : options_(options),
        limit_(limit),
        spec_{.command = std::move(command), .output = detail::OutputMode::capture} {
    if (const std::string why = network_.obstacle_to_filters(); !why.empty()) throw std::runtime_error(why);
  }

  std::vector<Verdict> run(std::string& output) {
    board_.wanted_size = Board::usual_size;
    while (hosts_.size() < Board::usual_size) start(hosts_.empty() ? 0 : *free_host());
    bool is_well = await([this] { return is_settled(); });
    while (is_well && board_.fault < (options_.plant ? 1 : faults_per_trial)) is_well = commit_fault();
    board_.is_finished = true;
    for (Board::Seat& seat : board_.taken_seats()) {
      if (seat.group == 0 || !is_well) board_.strike(seat, SIGKILL);
    }
    await([this] {
      return std::ranges::all_of(board_.taken_seats(), [](auto& seat) { return seat.has_ended.load(); });
    });
    processes_.kill_all();
    output = diary_;
    for (const auto& [index, text] : processes_.finish()) {
      read_reports(static_cast<int>(index), text, findings_);
      output += fmt::format("output of process {} (pid {} on host {}):\n{}", index,
                            board_.seats.at(index).pid.load(), hosts_[index], text);
    }
    if (verdicts_.empty()) verdicts_.push_back({.fault = "none"});
    verdicts_.back().findings = findings_;
    return verdicts_;
  }

 private:
  static detail::Fd make_board_file() {
    detail::Fd file(::memfd_create("board", 0));  // which the processes inherit
    if (::ftruncate(file.get(), sizeof(Board)) != 0) throw std::runtime_error("cannot make the board");
    return file;
  }

  int below(int bound) { return static_cast<int>(random_() % static_cast<unsigned>(bound)); }
  bool is_sound(const Board::Seat& seat) const {
    return !seat.has_ended && (board_.fault == 0 || !board_.is_suspect(seat));
  }

  template <class Test>
  std::vector<Board::Seat*> seats_where(const Test& test) {
    std::vector<Board::Seat*> found;
    for (std::size_t index = 0; index < hosts_.size(); ++index) {
      if (Board::Seat& seat = board_.seats.at(index); !seat.has_ended && test(seat, hosts_[index]))
        found.push_back(&seat);
    }
    return found;
  }
  std::vector<Board::Seat*> seats_on(int host) {
    return seats_where([=](const Board::Seat&, int its_host) { return its_host == host; });
  }

  std::optional<int> free_host() {
    const int first = below(host_count);
    for (int step = 0; step < host_count; ++step) {
      const int host = (first + step) % host_count;
      const auto is_lodger = [&](const Board::Seat& seat, int its_host) {
        return its_host == host && seat.signal != SIGKILL;
      };
      if (std::ranges::count(troubled_hosts_, host) == 0 && seats_where(is_lodger).size() < ranks_per_host)
        return host;
    }
    return std::nullopt;
  }

  void start(int host) {
    const std::size_t index = hosts_.size();
    auto variables = network_.environment(host);
    variables.insert({{Board::descriptor_variable, std::to_string(file_.get())},
                      {Board::seat_variable, std::to_string(index)},
                      {"COLLECTIVES_TOKEN", token_},
                      {"COLLECTIVES_CPU_BACKEND", options_.seed % 4 == 0 ? "tcp" : "auto"}});
    if (index < Board::usual_size) {
      variables.insert({{"RANK", std::to_string(index)}, {"WORLD_SIZE", std::to_string(Board::usual_size)}});
    } else {
      for (int other = 0; other < host_count; ++other)
        variables["COLLECTIVES_JOIN"] += fmt::format(
            "{}{}:{}", other == 0 ? "" : ",", NetworkNamespaces::address(other), variables["MASTER_PORT"]);
    }
    hosts_.push_back(host);
    board_.processes = hosts_.size();
    processes_.start({{.environment = detail::environment_with({variables.begin(), variables.end()})}},
                     static_cast<int>(index));
    while (board_.seats.at(index).pid == 0) read_events(Milliseconds(1));
  }

  void read_events(Milliseconds wait) {
    std::vector<pollfd> waits;
    processes_.add_waits(waits);
    ::poll(waits.data(), waits.size(), static_cast<int>(wait.count()));
    while (const auto event = processes_.next_event()) {
      Board::Seat& seat = board_.seats.at(event->index);
      if (event->kind == detail::ProcessEvent::Kind::cannot_start)
        throw std::runtime_error("cannot start a process");
      if (event->kind == detail::ProcessEvent::Kind::started) {
        seat.pid = event->value;
        continue;
      }
      seat.has_ended = true;
      if (event->value != 0 &&
          !(seat.signal == SIGKILL && WIFSIGNALED(event->value) && WTERMSIG(event->value) == SIGKILL))
        findings_.push_back(
            {Defect::crash, fmt::format("process {} ended with status {:#x}", event->index, event->value)});
    }
  }

  template <class Condition>
  bool await(const Condition& condition) {
    for (const TimePoint deadline = detail::deadline_after(limit_); !condition();
         read_events(Milliseconds(10))) {
      if (Clock::now() < deadline) continue;
      findings_.push_back({Defect::hang, fmt::format("nothing came of fault {}", board_.fault.load())});
      return false;
    }
    return true;
  }

  /// Whether one group of the wanted size has saved since the last disturbance, and no other process thinks
  /// itself a member.
  bool is_settled() {
    const auto members = seats_where([](const Board::Seat& seat, int) { return seat.group != 0; });
    return std::ssize(members) >= board_.wanted_size && troubled_hosts_.empty() &&
           !board_.ambush.is_under_way &&
           seats_where([](const Board::Seat& seat, int) { return seat.signal != 0; }).empty() &&
           std::ranges::all_of(members, [&](const Board::Seat* seat) {
             return seat->group == members[0]->group && seat->group_size == std::ssize(members) &&
                    seat->saved_at.load() > board_.disturbed_at.load();
           });
  }

  /// The rules are for the first of the hosts.
  void trouble(const std::vector<int>& hosts, const std::string& input, const std::string& output) {
    troubled_hosts_ = hosts;
    board_.is_network_at_fault = true;
    for (const int host : hosts) {
      for (Board::Seat* seat : seats_on(host)) seat->suspect_in = board_.fault.load();
    }
    network_.filter(hosts[0], input, output);
    board_.disturbed_at = Clock::now();
  }

  /// Returns the fault's name.
  std::string strike(Board::Seat& member, int host, int kind) {
    const int other_host = (host + 1 + below(host_count - 1)) % host_count;
    const std::string drop_input = "iifname eth0 drop";
    const std::string drop_output = "oifname eth0 drop";
    if (kind < 40) return board_.strike(member, SIGKILL), "kill";
    if (kind < 52) return board_.wanted_size = member.group_size + 1, "grow";
    if (kind < 62) return board_.strike(member, SIGSTOP), "stop";
    if (kind < 68) return trouble({host}, drop_input, drop_output), "partition";
    if (kind < 71)
      return trouble({host}, "iifname eth0 meta l4proto tcp reject with tcp reset", ""), "resets";
    if (kind < 74) return trouble({host}, drop_input, ""), "one-way loss";
    if (kind < 77) return trouble({host}, "", drop_output), "one-way loss";
    if (kind < 80)
      return trouble({host, other_host}, "ip saddr " + NetworkNamespaces::address(other_host) + " drop", ""),
             "one-way link";
    // The checkpoint bears four losses.
    if (kind >= 94) board_.ambush.phase = Phase::none;
    const auto victims = seats_where(
        [&](const Board::Seat&, int its) { return its == host || (kind >= 94 && its == other_host); });
    for (Board::Seat* seat : victims) seat->suspect_in = board_.fault.load();
    for (Board::Seat* seat : victims) board_.strike(*seat, SIGKILL);
    return kind >= 94 ? "two hosts" : "host";
  }

  bool commit_fault() {
    const auto members = seats_where([](const Board::Seat& seat, int) { return seat.group != 0; });
    Board::Seat& member = *members[below(static_cast<int>(members.size()))];
    // A group that has grown is brought back by shrink().
    const int kind = members.size() > Board::usual_size || options_.plant ? 0 : below(100);
    const bool grows = kind >= 40 && kind < 52;
    const Phase phase = below(2) == 0 || options_.plant ? Phase::none
                        : below(3) == 0                 ? Phase::restore
                        : grows                         ? Phase::grow
                                                        : Phase::repair;
    board_.ambush.signal = below(5) == 0 ? SIGSTOP : SIGKILL;
    board_.ambush.victim = random_();
    board_.ambush.delay = std::chrono::microseconds(std::lround(100 * std::pow(2, below(90) / 10.0)));
    board_.ambush.has_struck = false;
    board_.wanted_size = Board::usual_size;
    const int spares = below(2);
    ++board_.fault;
    board_.is_network_at_fault = false;
    board_.ambush.phase = phase;

    const TimePoint start = Clock::now();
    board_.disturbed_at = start;
    verdicts_.push_back(
        {.fault = strike(member, hosts_[&member - board_.seats.data()], kind), .mid_call = true});
    diary_ += fmt::format("fault {}: {} at pid {}\n", board_.fault.load(), verdicts_.back().fault,
                          member.pid.load());
    // It may end before anyone notices, while they decide, or after they have gone on.
    const auto duration = Milliseconds(below(4 * static_cast<int>(options_.deadline.count())));
    const bool is_well = await([&] {
      if (Clock::now() >= board_.disturbed_at.load() + duration) mend();
      provide_newcomers(spares);
      if (!is_settled()) return false;
      board_.ambush.phase = Phase::none;
      return is_settled();
    });
    verdicts_.back().detection = Clock::now() - start;
    if (board_.ambush.has_struck) {
      constexpr std::array phases = {"", "repair", "grow", "restore"};
      verdicts_.push_back(
          {.fault = fmt::format("{} in {}()", board_.ambush.signal == SIGKILL ? "kill" : "stop",
                                phases.at(static_cast<std::size_t>(phase))),
           .mid_call = true});
      diary_ += fmt::format("  then {}\n", verdicts_.back().fault);
    }
    // They would crowd the hosts, and one that is still joining would be blamed in the next fault.
    for (int kept = 0;
         Board::Seat * spare : seats_where([](const Board::Seat& seat, int) { return seat.group == 0; })) {
      if (board_.is_suspect(*spare) || kept++ >= spares) board_.strike(*spare, SIGKILL);
    }
    return is_well && await([this] { return is_settled(); });
  }

  void mend() {
    if (!troubled_hosts_.empty()) {
      network_.filter(std::exchange(troubled_hosts_, {})[0]);
      board_.disturbed_at = Clock::now();
    }
    for (Board::Seat* stopped :
         seats_where([](const Board::Seat& seat, int) { return seat.signal == SIGSTOP; })) {
      // The signal may still be on its way from an ambush.
      if (Clock::now() >= board_.disturbed_at.load() + Milliseconds(100))
        board_.strike(*stopped, below(2) == 0 ? SIGCONT : SIGKILL);
    }
  }

  void provide_newcomers(int spares) {
    const auto sound =
        std::ssize(seats_where([this](const Board::Seat& seat, int) { return is_sound(seat); }));
    if (sound >= board_.wanted_size + spares) return;
    if (const std::optional<int> host = free_host()) start(*host);
  }

  TrialOptions options_;
  Milliseconds limit_;
  std::mt19937 random_{static_cast<std::uint32_t>(options_.seed)};
  std::string token_ = detail::random_hex(16);
  NetworkNamespaces network_{host_count};
  detail::Fd file_ = make_board_file();
  std::shared_ptr<Board> mapping_ = Board::map(file_.get());
  Board& board_ = *mapping_;
  detail::JobSpec spec_;
  detail::Processes processes_{spec_};
  /// By process.
  std::vector<int> hosts_;
  std::vector<int> troubled_hosts_;
  std::string diary_;
  std::vector<Verdict> verdicts_;
  std::vector<Finding> findings_;
};

class MembershipFaults final : public Scenario {
 public:
  explicit MembershipFaults(const TrialOptions& options) : options_(options) {}

  std::string describe() const override { return "the faults are listed below"; }
  void run_rank() const override { keep_working(options_); }
  std::vector<Verdict> run(std::vector<std::string> command, Milliseconds limit,
                           std::string& output) const override {
    return MembershipTrial(options_, std::move(command), limit).run(output);
  }

 private:
  TrialOptions options_;
};

}  // namespace

std::unique_ptr<Scenario> make_membership_faults(const TrialOptions& options) {
  return std::make_unique<MembershipFaults>(options);
}

}  // namespace collectives::soak
