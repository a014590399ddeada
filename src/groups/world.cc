#include "groups/world.h"

#include <numeric>

#include "base/hash.h"
#include "base/wire.h"
#include "net/tls.h"

namespace collectives::detail {
namespace {

constexpr std::uint64_t confirmation_topic = hash_text("confirmation");
constexpr std::string_view confirmation = "welcome";

std::vector<int> survivors_in(const Team& team, const Welcome& welcome) {
  std::vector<int> survivors;
  for (int rank = 0; rank < team.size(); ++rank) {
    if (team.world_ranks()[rank] < welcome.first_newcomer) survivors.push_back(rank);
  }
  return survivors;
}

}  // namespace

Note Note::of(const Member& member) {
  WireReader reader(member.note);
  return {reader.get<std::string>(), reader.get<char>() != 0, reader.get<char>() != 0};
}

std::string Note::pack() const {
  return encode(backends, static_cast<char>(traces), static_cast<char>(has_gpu));
}

Welcome Welcome::unpack(std::string_view bytes) {
  using Counts = std::vector<std::uint64_t>;
  WireReader reader(bytes);
  return {reader.get<int>(),
          {reader.get<std::vector<int>>(), reader.get<Counts>(), reader.get<Counts>()},
          reader.get<Clock::rep>()};
}

std::string Welcome::pack() const {
  return encode(first_newcomer, report.lost_ranks, report.completed_calls, report.completed_device_calls,
                trace_origin);
}

GroupPair open_world(const std::shared_ptr<ControlPlane>& plane, Settings settings) {
  const Admission& world = plane->world();
  settings.has_gpus = std::ranges::any_of(world.members, &Note::has_gpu, Note::of);
  settings.store_breaks_ties = std::ranges::any_of(world.members, &Member::is_at_store);
  // Ids are seen on networks that are not encrypted.
  const auto id = WireReader(encode(derive_key(world.secret, "world id"))).get<std::uint64_t>();
  std::vector<int> ranks(world.members.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  GroupPair pair = GroupPair::make(plane, id, ranks, settings);
  pair.cpu->epoch.is_whole_job = true;
  plane->open();
  return pair;
}

Milliseconds joining_time(const Admission& world) {
  return std::min(world.job->options.config.timeout, Milliseconds(5000 + 20 * world.members.size()));
}

void connect_with_newcomers(const GroupPair& world) {
  const Settings& settings = world.cpu->settings();
  world.connect(settings.has_gpus ? settings.timeout : joining_time(world.cpu->team().plane()->world()));
}

void confirm_newcomers(const GroupPair& world, const Welcome& welcome) {
  Team& team = world.cpu->team();
  if (survivors_in(team, welcome).front() == team.rank()) team.broadcast(confirmation_topic, confirmation);
  world.cpu->standing_answer =
      team.mailbox().answer_outsiders(confirmation_topic, {}, std::string(confirmation));
}

bool await_confirmation(const GroupPair& world, const Welcome& welcome) {
  Team& team = world.cpu->team();
  const std::vector<int> survivors = survivors_in(team, welcome);
  const auto any_survivor = [&](const auto& has) { return std::ranges::any_of(survivors, has); };
  // The survivors may wait that long for one of their own, and then again to find who leads them.
  TimePoint deadline =
      deadline_after(team.plane()->config().timeout, deadline_after(team.plane()->config().timeout)) +
      joining_time(team.plane()->world());
  TimePoint ask_at = deadline_after(ControlPlane::tick_period);
  for (std::size_t questions = 0;;) {
    const bool is_last_look =
        Clock::now() >= deadline || !any_survivor([&](int rank) { return !team.has_departed(rank); });
    if (team.mailbox().try_receive(survivors, confirmation_topic, deadline_after(Milliseconds(10))))
      return true;
    if (is_last_look) return false;
    // The first survivor may have gone. Any other answers once it knows, over a link that it opens for that.
    if (Clock::now() >= ask_at) {
      team.multicast({&survivors[++questions % survivors.size()], 1}, confirmation_topic);
      ask_at = deadline_after(ControlPlane::tick_period * std::min<int>(static_cast<int>(questions), 20));
    }
    if (any_survivor([&](int rank) { return team.has_left(rank); }))
      deadline = std::min(deadline, deadline_after(2 * ControlPlane::patience));
  }
}

}  // namespace collectives::detail
