#include "control/team.h"

#include <algorithm>
#include <ranges>

#include "base/errors.h"
#include "base/text.h"
#include "control/overlay.h"
#include "control/watch.h"

namespace collectives::detail {

Team::Team(std::shared_ptr<ControlPlane> plane, std::uint64_t id, std::string label,
           std::vector<int> plane_ranks)
    : plane_(std::move(plane)),
      id_(id),
      label_(std::move(label)),
      plane_ranks_(std::move(plane_ranks)),
      world_ranks_(world_ranks_of(plane_->world().members, plane_ranks_)),
      rank_(rank_of(plane_->rank())),
      cores_(cores_when(plane_->world().crowded)),
      mailbox_([this](int to, std::uint64_t topic, std::string_view body) {
        plane_->overlay().send(plane_ranks_[to], {MessageKind::standing_answer, id_, topic}, body);
      }) {
  plane_->attach(*this);
}

std::vector<int> Team::ranks() const { return others_than({}); }

std::vector<int> Team::others_than(std::span<const int> ranks) const {
  std::vector<int> others;
  std::ranges::set_difference(std::views::iota(0, size()), ranks, std::back_inserter(others));
  return others;
}

std::vector<int> Team::plane_ranks(std::span<const int> ranks) const {
  std::vector<int> of_plane;
  for (const int rank : ranks) of_plane.push_back(plane_ranks_[rank]);
  return of_plane;
}

Team::~Team() {
  plane_->detach(*this);
  slot_.release();
}

int Team::rank_of(int plane_rank) const noexcept {
  const auto found = std::ranges::find(plane_ranks_, plane_rank);
  return found == plane_ranks_.end() ? -1 : static_cast<int>(found - plane_ranks_.begin());
}

void Team::fail(const Failure& failure, bool is_news) noexcept {
  {
    const std::lock_guard lock(mutex_);
    if (failure_) return;
    failure_ = failure;
    // Every member passes the news on before it can act on it. So whoever sees this rank exit has
    // already heard why, and does not blame it.
    if (is_news) {
      plane_->overlay().announce(plane_ranks_, {MessageKind::failure, id_}, encode_failure(failure));
      if (!plane_->overlay().are_local(plane_ranks_)) plane_->check_reach();
    }
    failed_.store(true, std::memory_order_release);
  }
  alert();
}

std::optional<Failure> Team::failure() {
  const std::lock_guard lock(mutex_);
  return failure_;
}

Failure Team::own_failure(ErrorCode code, std::string_view what) const {
  return {code,
          {plane_->rank()},
          fmt::format("{} {}", describe_process(plane_->world().members, plane_->rank()), what)};
}

Error Team::error(const Signature& call) {
  std::unique_lock lock(mutex_);
  Failure last_error = failure_.value_or(Failure());
  if (!error_) {
    error_ = make_error(last_error, call);
    plane_->logger().write(LogLevel::info, error_->what());
  }
  Error error = *error_;
  lock.unlock();
  last_error.cause = fmt::format("world rank {} gave up after an error in {}: {}", world_ranks_[rank_],
                                 label_, last_error.cause);
  plane_->set_last_error(last_error);
  return error;
}

bool Team::has_thrown(std::string_view message) {
  const std::lock_guard lock(mutex_);
  return error_ && error_->what() == message;
}

Error Team::make_error(const Failure& failure, const Signature& call) const {
  std::string kind(to_string(failure.code));
  std::ranges::replace(kind, '_', ' ');
  if (failure.code == ErrorCode::system) kind += " error";
  return {failure.code,
          fmt::format("{} in {} (world {}), {}: {}", kind, label_, format_ranks(world_ranks_),
                      describe_numbered(call), failure.cause),
          world_ranks_of(plane_->world().members, failure.culprits)};
}

bool Team::has_left(int rank) {
  const std::lock_guard lock(mutex_);
  return left_.contains(rank);
}

bool Team::is_presumed_dead(int rank) {
  return plane_->overlay().is_presumed_dead(plane_ranks_[rank]) && !has_certainly_gone(rank);
}

std::optional<Team::Departure> Team::departure_of(int rank) {
  // Asked first, because a rank's notice of leaving comes before the end of its link.
  const auto gone = plane_->anyone_gone() ? plane_->gone_since(plane_ranks_[rank]) : std::nullopt;
  {
    const std::lock_guard lock(mutex_);
    if (const auto found = left_.find(rank); found != left_.end()) return found->second;
  }
  if (!gone) return std::nullopt;
  Departure death{.when = *gone, .orderly = false, .completed = std::nullopt};
  const RankStatus status = plane_->read_page(plane_ranks_[rank]);
  if (const GroupStatus* group = find_group(status, id_)) death.completed = group->completed;
  return death;
}

void Team::note_broken_link(int rank) {
  const std::lock_guard lock(mutex_);
  broken_links_.insert(rank);
}

bool Team::has_broken_link(int rank) {
  const std::lock_guard lock(mutex_);
  return broken_links_.contains(rank);
}

std::optional<Failure> Team::find_fatal_departure(const Signature& call, std::span<const int> awaited,
                                                  TimePoint idle_since, bool on_stream) {
  if (!anyone_left_ && !plane_->anyone_gone()) return std::nullopt;
  std::vector<std::pair<int, Departure>> departed;
  bool is_fatal = false;
  // Such a receive needs no rank in particular, and the last to leave need not be the last whose message
  // comes.
  const bool takes_any = call.kind == OpKind::recv && call.detail == any_peer;
  const auto have_all_left = [this] {
    const std::lock_guard lock(mutex_);
    return std::ssize(left_) == size() - 1;
  };
  if (takes_any && !have_all_left()) awaited = {};
  std::optional<TimePoint> in_doubt_since;
  for (int other = 0; other < size(); ++other) {
    const auto departure = departure_of(other);
    if (!departure) continue;
    const bool has_count = is_collective(call.kind) && departure->completed;
    // A rank that finished the call has sent all that the others need.
    if (has_count && *departure->completed >= call.sequence) continue;
    if (has_count && (departure->orderly || !on_stream)) {
      is_fatal = true;
    } else {
      const bool hurts_all = !departure->orderly && (is_collective(call.kind) || is_transfer(call.kind));
      const bool is_awaited = std::ranges::count(awaited, other) != 0;
      if (!hurts_all && !is_awaited) continue;
      is_fatal = is_fatal || (has_broken_link(other) && !(takes_any && departure->orderly) &&
                              (departure->orderly || plane_->overlay().has_hung_up(plane_ranks_[other])));
      // Otherwise what it sent before it went may still be on its way, after a lost packet even.
      const Milliseconds grace(plane_->is_local(plane_ranks_[other]) && !on_stream ? 100 : 400);
      // On a slow link it may be queued behind other groups' data.
      const TimePoint last_data =
          std::min(plane_->last_data_from(plane_ranks_[other]), departure->when + std::chrono::seconds(5));
      if (const TimePoint due = std::max({departure->when, idle_since, last_data}) + grace;
          Clock::now() >= due) {
        if (is_collective(call.kind) && !awaited.empty() && !is_awaited) {
          in_doubt_since = std::min(due, in_doubt_since.value_or(due));
        } else {
          is_fatal = true;
        }
      }
    }
    departed.emplace_back(other, *departure);
  }
  // A rank of another host may have finished the call before it exited, but only if all have made it. If
  // they have and it did not, a rank that waits for it directly says so.
  if (in_doubt_since && !is_fatal &&
      plane_->is_turn_to_survey(std::max(*in_doubt_since, last_survey_.load()))) {
    last_survey_ = Clock::now();
    const std::vector<Sighting> sightings = plane_->survey();
    std::vector<int> witnesses = plane_ranks_;
    // As a large job ends, its relays exit before the last ranks have finished, so silence proves nothing.
    if (plane_->is_large())
      std::erase_if(witnesses, [&](int rank) { return sightings[rank].state == Sighting::State::silent; });
    is_fatal = !all_have_come({.team = id_, .team_ranks = witnesses, .call = call}, sightings);
  }
  return is_fatal ? std::optional(blame(departed)) : std::nullopt;
}

std::optional<Failure> Team::find_any_departure() {
  return find_fatal_departure({.sequence = UINT64_MAX, .kind = OpKind::barrier}, {}, {});
}

Failure Team::blame(std::span<const std::pair<int, Departure>> departed) {
  // A rank that went because its last call failed, in whichever group, is a bystander.
  for (const auto& [other, departure] : departed) {
    auto earlier = plane_->last_error_of(plane_ranks_[other]);
    if (!earlier) continue;
    if (!earlier->is_absence()) earlier->code = ErrorCode::peer_lost;
    if (earlier->culprits.empty()) earlier->culprits = {plane_ranks_[other]};
    return std::move(*earlier);
  }
  const bool any_died = std::ranges::any_of(departed, [](const auto& one) { return !one.second.orderly; });
  Failure failure{.code = ErrorCode::peer_lost};
  for (const auto& [other, departure] : departed) {
    if (any_died && departure.orderly) continue;
    failure.cause += fmt::format("{}{} {}", failure.culprits.empty() ? "" : "; ",
                                 describe_process(plane_->world().members, plane_ranks_[other]),
                                 departure.orderly ? "left the group" : "died, exited or was cut off");
    if (departure.completed) {
      failure.cause += *departure.completed == 0 ? " before finishing any of its collectives"
                                                 : fmt::format(" after call #{}", *departure.completed);
    }
    failure.culprits.push_back(plane_ranks_[other]);
  }
  return failure;
}

void Team::send(int to, std::uint64_t topic, std::string_view body, int fd) {
  plane_->overlay().send(plane_ranks_[to], {MessageKind::mail, id_, topic}, body, fd);
}

void Team::multicast(std::span<const int> to, std::uint64_t topic, std::string_view body) {
  plane_->overlay().multicast(plane_ranks(to), {MessageKind::mail, id_, topic}, body);
}

void Team::broadcast(std::uint64_t topic, std::string_view body) {
  plane_->overlay().announce(plane_ranks_, {MessageKind::mail, id_, topic}, body);
}

void Team::reply(int to, std::uint64_t topic) {
  plane_->overlay().reply(plane_ranks_[to], {MessageKind::mail, id_, topic});
}

void Team::reply_surely(int to, std::uint64_t topic, std::string_view body) {
  plane_->overlay().reply_surely(plane_ranks_[to], {MessageKind::mail, id_, topic}, body);
}

bool Team::is_linked(int rank) { return plane_->overlay().is_linked(plane_ranks_[rank]); }

void Team::nudge(int to) {
  if (is_linked(to)) plane_->overlay().send(plane_ranks_[to], {MessageKind::nudge, id_});
}

Message Team::receive(int from, std::uint64_t topic, Watch& watch) {
  Overlay& overlay = plane_->overlay();
  for (Milliseconds nap(0);; nap = watch.poll(from)) {
    const bool no_more_mail = overlay.has_hung_up(plane_ranks_[from]);
    if (auto mail = mailbox_.try_receive({&from, 1}, topic, deadline_after(nap))) {
      watch.progressed();
      return std::move(mail->second);
    }
    if (no_more_mail) note_broken_link(from);
    if (!is_linked(from)) overlay.connector().check_descriptors();
  }
}

void Team::deliver(int plane_rank, Message message) {
  const int from = rank_of(plane_rank);
  if (from < 0) return;
  const MessageKind kind = message.envelope.kind;
  if (kind == MessageKind::mail || kind == MessageKind::standing_answer)
    return mailbox_.deliver(from, std::move(message));
  // Between hosts the news came as a flood, which has been passed on already.
  if (kind == MessageKind::failure)
    return fail(plane_->weigh_failure(message.body), plane_->overlay().are_local(plane_ranks_));
  if (kind == MessageKind::left) {
    const std::lock_guard lock(mutex_);
    left_[from] = {.when = Clock::now(), .orderly = true, .completed = message.envelope.topic};
    anyone_left_ = true;
  }
  alert();
}

Team::Subscription Team::subscribe(std::function<void()> wake) {
  const std::lock_guard lock(mutex_);
  const auto hook = hooks_.insert(hooks_.end(), std::move(wake));
  return {nullptr, [this, hook](void*) {
            const std::lock_guard unsubscribe_lock(mutex_);
            hooks_.erase(hook);
          }};
}

void Team::alert() {
  const std::lock_guard lock(mutex_);
  for (const auto& wake : hooks_) wake();
}

}  // namespace collectives::detail
