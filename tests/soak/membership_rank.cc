// A process of the membership scenario: it works on its slice of an array, saves it, and recovers from
// whatever happens.
#include <collectives/checkpoint.h>
#include <collectives/collectives.h>
#include <fmt/core.h>

#include <future>
#include <sstream>

#include "base/hash.h"
#include "base/text.h"
#include "groups/group.h"
#include "soak/board.h"

namespace collectives::soak {
namespace {

constexpr std::size_t array_size = 6001;

std::uint64_t id_of(const GroupCoordinator& group) { return detail::Access::cpu_group_of(group).team().id(); }

/// The rank, the size and the original rank.
using Place = std::array<std::uint64_t, 3>;

Place place_in(const GroupCoordinator& group) {
  return {static_cast<std::uint64_t>(group.rank()), static_cast<std::uint64_t>(group.size()),
          static_cast<std::uint64_t>(group.rank_info(group.rank()).original_rank)};
}

/// Every version of every element is different.
std::vector<std::uint64_t> slice_at(std::uint64_t version, std::size_t rank, std::size_t size) {
  std::vector<std::uint64_t> slice;
  for (std::size_t at = array_size * rank / size; at < array_size * (rank + 1) / size; ++at)
    slice.push_back(detail::mix(version, at));
  return slice;
}

class Worker {
 public:
  Worker(Board& board, Board::Seat& seat, const TrialOptions& options, const GroupCoordinator& group)
      : board_(board), seat_(seat), options_(options), group_(group), checkpoints_(group, {.ranks = 4}) {}

  void run() {
    for (bool has_failed = false;;) {
      try {
        if (has_failed) recover();
        has_failed = false;
        if (work()) return;
      } catch (const Error& error) {
        const bool was_recovering = std::exchange(has_failed, true);
        fmt::print("fault {}: {}\n", board_.fault.load(), error.what());
        if (board_.is_finished || !judge(error, was_recovering)) return;
      }
    }
  }

 private:
  void recover() {
    enter(Phase::repair);
    move_to(group_.size() > Board::usual_size ? group_.shrink() : group_.repair());
  }

  void move_to(const GroupCoordinator& next) {
    const std::uint64_t id = id_of(next) + (options_.plant == Defect::successor ? next.rank() : 0);
    if (board_.successor_of(id_of(group_), id) != id)
      report(Defect::successor,
             "its group has another successor than world " + detail::format_ranks(next.ranks()));
    for (int rank = 0; next.size() >= group_.size() && rank < group_.size(); ++rank) {
      if (next.rank_info(rank).original_rank != group_.rank_info(rank).original_rank)
        report(Defect::result, "a place has moved");
    }
    group_ = next;
  }

  /// Returns whether the trial is over, and otherwise when the group has grown.
  bool work() {
    seat_.saved_at = TimePoint();
    seat_.group_size = group_.size();
    seat_.group = id_of(group_);
    std::uint64_t version = restore();
    while (true) {
      const TimePoint start = Clock::now();
      ++version;
      std::array<std::int64_t, 4> news = {board_.is_finished ? 1 : 0, board_.wanted_size,
                                          static_cast<std::int64_t>(version),
                                          -static_cast<std::int64_t>(version)};
      group_.all_reduce(news, ReduceOp::max);
      if (news[2] != -news[3]) report(Defect::result, "the ranks are at different versions");
      if (news[0] != 0) return true;
      if (news[1] > group_.size()) {
        enter(Phase::grow);
        if (const GroupCoordinator grown = group_.grow(); group_.is_superseded())
          return move_to(grown), false;
      }
      const Place place = place_in(group_);
      checkpoints_.save_in_background(version,
                                      {{"place", place}, {"slice", slice_at(version, place[0], place[1])}});
      checkpoints_.wait();
      board_.saved_version = version;
      seat_.saved_at = start;
      std::this_thread::sleep_for(
          Milliseconds(board_.disturbed_at.load() + Milliseconds(200) < start ? 100 : 5));
    }
  }

  std::uint64_t restore() {
    const std::uint64_t least = board_.saved_version;
    enter(Phase::restore);
    const std::optional<checkpoint::Restored> restored = checkpoints_.restore(group_);
    const std::uint64_t version = restored ? restored->own.version() : 0;
    if (version < least)
      report(Defect::result, fmt::format("version {} was saved, and {} restored", least, version));
    if (!restored) return 0;
    if (!restored->own.buffers().empty()) {
      Place place{};
      restored->own.copy_to("place", place);
      std::vector<std::uint64_t> own(restored->own.at("slice").count());
      restored->own.copy_to("slice", own);
      if (own != slice_at(version, place[0], place[1]) || place[2] != place_in(group_)[2])
        report(Defect::result, "its own state is wrong");
    }
    const auto rank = static_cast<std::size_t>(group_.rank());
    const auto size = static_cast<std::size_t>(group_.size());
    const std::vector<std::uint64_t> expected =
        slice_at(version + (options_.plant == Defect::result ? 1 : 0), rank, size);
    std::vector<std::uint64_t> slice(expected.size());
    checkpoints_.restore_slice(*restored, "slice", array_size * rank / size, slice);
    if (slice != expected) report(Defect::result, "its slice is wrong");
    return version;
  }

  /// Returns whether to go on.
  bool judge(const Error& error, bool was_recovering) {
    const bool is_suspect = board_.is_suspect(seat_);
    const ErrorCode code = error.code();
    const bool is_left_out = code == ErrorCode::aborted ? group_.is_superseded()
                                                        : was_recovering && code == ErrorCode::unavailable &&
                                                              board_.successor_of(id_of(group_)) != 0;
    if (is_left_out) {
      if (!is_suspect && !names_troubled_links(error))
        report(Defect::blame, fmt::format("it was left out for no fault: {}", error.what()));
      return false;
    }
    if (code != ErrorCode::peer_lost && code != ErrorCode::timeout &&
        !(was_recovering && code == ErrorCode::unavailable)) {
      report(Defect::result, error.what());
      return false;
    }
    // One that is cut off blames the others.
    const auto is_at_fault = [this](int culprit) {
      const auto rank = static_cast<int>(std::ranges::find(group_.ranks(), culprit) - group_.ranks().begin());
      return rank < group_.size() && std::ranges::any_of(
                                         board_.taken_seats(),
                                         [&](const Board::Seat& seat) {
                                           return seat.pid == group_.rank_info(rank).pid &&
                                                  board_.is_suspect(seat);
                                         });
    };
    if (!is_suspect && !names_troubled_links(error) &&
        (error.culprits().empty() || !std::ranges::all_of(error.culprits(), is_at_fault)))
      report(Defect::blame, error.what());
    return true;
  }

  /// Connections recover from a partition one by one. An error about one that has not names both its ends,
  /// and either may be left out.
  bool names_troubled_links(const Error& error) const {
    int links = 0;
    std::istringstream lines(error.what());
    for (std::string line; std::getline(lines, line);) {
      if (!line.starts_with("  the link between")) continue;
      const auto is_troubled_end = [&](const Board::Seat& seat) {
        return board_.is_suspect(seat) &&
               line.find(fmt::format("(pid {} ", seat.pid.load())) != std::string::npos;
      };
      if (!board_.is_network_at_fault || std::ranges::none_of(board_.taken_seats(), is_troubled_end))
        return false;
      ++links;
    }
    return links != 0;
  }

  void enter(Phase phase) {
    Board::Ambush& ambush = board_.ambush;
    // The trial waits for an ambush that is under way, so one that could stop itself is left to another.
    if (ambush.phase != phase || board_.is_suspect(seat_) || ambush.is_under_way.exchange(true)) return;
    if (!ambush.phase.compare_exchange_strong(phase, Phase::none)) {
      ambush.is_under_way = false;
      return;
    }
    striking_ = std::async(std::launch::async, [this, &ambush] {
      std::this_thread::sleep_for(ambush.delay);
      std::vector<Board::Seat*> running;
      for (Board::Seat& seat : board_.taken_seats()) {
        if (seat.pid != 0 && !seat.has_ended && !board_.is_suspect(seat)) running.push_back(&seat);
      }
      Board::Seat& victim = *running.at(ambush.victim % running.size());
      victim.suspect_in = board_.fault.load();
      victim.signal = ambush.signal;
      board_.disturbed_at = Clock::now();
      ambush.has_struck = true;
      ambush.is_under_way = false;
      board_.strike(victim, ambush.signal);
    });
  }

  Board& board_;
  Board::Seat& seat_;
  const TrialOptions& options_;
  GroupCoordinator group_;
  checkpoint::Checkpointer checkpoints_;
  std::future<void> striking_;
};

int number_in(const char* variable) { return std::stoi(detail::environment_variable(variable).value()); }

}  // namespace

void keep_working(const TrialOptions& options) {
  const std::shared_ptr<Board> mapping = Board::map(number_in(Board::descriptor_variable));
  Board& board = *mapping;
  Board::Seat& seat = board.seats.at(number_in(Board::seat_variable));
  (void)std::setvbuf(stdout, nullptr, _IOLBF, 0);
  // The timeout is too short for starting processes on a busy machine.
  for (++board.arrivals; board.arrivals < Board::usual_size;) std::this_thread::sleep_for(Milliseconds(2));
  std::optional<GroupCoordinator> group;
  try {
    group = init({.timeout = options.deadline, .device = Device::cpu()});
  } catch (const Error& error) {
    // With that timeout, a newcomer soon gives up on a job that has lost its store. The trial starts another.
    fmt::print("{}\n", error.what());
    if (board.fault == 0) report(Defect::crash, error.what());
    return;
  }
  Worker worker(board, seat, options, *std::exchange(group, {}));
  worker.run();
}

}  // namespace collectives::soak
