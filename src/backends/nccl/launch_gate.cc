#include "backends/nccl/launch_gate.h"

#include <map>

#include "backends/staging/stream_wait.h"
#include "base/hash.h"

namespace collectives::detail {
namespace {

enum Vote : std::uint8_t { lacks_turn = 1, captures = 2, runs_now = 4 };

/// They are never destroyed, since the library's threads may outlive main().
std::mutex& turn_on(int device) {
  static std::mutex mutex;
  static auto* const turns = new std::map<int, std::mutex>;
  const std::lock_guard lock(mutex);
  return (*turns)[device];
}

void check_wait_for_turn(Watch& watch, TimePoint since) {
  if (watch.team().failed()) throw watch.team().error(watch.call());
  if (Clock::now() < deadline_after(watch.timeout(), since)) return;
  watch.fail(watch.team().own_failure(
      ErrorCode::timeout, fmt::format("has waited {} for another thread to launch an NCCL call on its GPU",
                                      format_duration(watch.timeout()))));
}

}  // namespace

LaunchGate::LaunchGate(int device, Watch& watch)
    : team_(watch.team()), turn_(turn_on(device)), hosts_({}, watch) {}

// The turn is taken only after the comparison. A thread that held it while it waited for a late rank could
// keep out the very call that this rank is still in.
LaunchGate::Turn LaunchGate::pass(const Op& op, bool captured, Watch& watch) {
  if (team_.size() == 1 && op.kind != OpKind::all_to_all_v) return take_turn(watch);
  hosts_.compare(op, watch);
  Watch voting(team_, {.sequence = watch.call().sequence, .kind = OpKind::launch}, watch.timeout());
  TimePoint since{};
  for (std::uint64_t attempt = 1;; ++attempt) {
    Turn turn(turn_, std::try_to_lock);
    const std::uint8_t votes = vote((turn ? 0 : lacks_turn) | (captured ? captures : runs_now), voting);
    if ((votes & captures) != 0 && (votes & runs_now) != 0) fail_on_capture(captured, watch);
    if ((votes & lacks_turn) == 0) return turn;
    if (attempt == 1) since = Clock::now();
    turn ? turn.unlock() : check_wait_for_turn(watch, since);
    // The pause is the same for all members, and differs from that of the group that they ran into.
    const std::uint64_t longest = 50 * std::min<std::uint64_t>(attempt, 40);
    std::this_thread::sleep_for(
        std::chrono::microseconds(mix(mix(team_.id(), watch.call().sequence), attempt) % longest));
  }
}

LaunchGate::Turn LaunchGate::take_turn(Watch& watch) {
  Turn turn(turn_, std::try_to_lock);
  if (turn) return turn;
  const TimePoint since = Clock::now();
  for (Pacer pacer(team_); !turn.try_lock();) {
    if (pacer.pause()) check_wait_for_turn(watch, since);
  }
  return turn;
}

std::uint8_t LaunchGate::vote(std::uint8_t bits, Watch& watch) {
  const Buffer votes(&bits, 1, DataType::uint8);
  hosts_.run({.kind = OpKind::all_reduce, .in = votes, .out = votes, .reduction = ReduceOp::bit_or}, {},
             watch);
  return bits;
}

void LaunchGate::fail_on_capture(bool captured, Watch& watch) {
  const std::array<std::uint8_t, 1> mine = {captured};
  std::vector<std::uint8_t> all(static_cast<std::size_t>(team_.size()));
  Watch asking(team_, {.sequence = watch.call().sequence, .kind = OpKind::launch}, watch.timeout());
  hosts_.run({.kind = OpKind::all_gather, .in = mine, .out = all}, {}, asking);
  Opinions opinions = team_.opinions();
  for (int rank = 0; rank < team_.size(); ++rank)
    opinions.add(rank, all[rank] != 0 ? "captures it in a graph" : "runs it now");
  watch.fail(opinions.violation("the ranks disagree on whether the call is captured",
                                "Either every rank captures a collective, or none does."));
}

}  // namespace collectives::detail
