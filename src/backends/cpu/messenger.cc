#include "backends/cpu/messenger.h"

#include <map>

#include "base/errors.h"
#include "base/thread.h"
#include "call/activity.h"

namespace collectives::detail {
namespace {

bool all_done(std::span<TransferProgress> peers) {
  return std::ranges::all_of(peers, &TransferProgress::done);
}

std::size_t moved_with(std::span<TransferProgress> peers) {
  std::size_t moved = 0;
  for (const TransferProgress& progress : peers) moved += progress.moved.load(std::memory_order_relaxed);
  return moved;
}

}  // namespace

class Messenger::Posted final : public Completion {
 public:
  Posted(Messenger& messenger, const Signature& call, Milliseconds timeout)
      : messenger_(messenger), call_(call), timeout_(timeout) {}

  bool wait_until(TimePoint until) override {
    if (finished()) return true;
    const InCall in_call;
    try {
      Watch watch(messenger_.team_, call_, timeout_);
      if (!messenger_.wait({&progress, 1}, watch, until)) return false;
    } catch (const Error&) {
      // The request has ended with this error.
      return Completion::wait_until(deadline_after(no_timeout));
    }
    return Completion::wait_until(until);
  }

  Request request;
  TransferProgress progress;

 private:
  Messenger& messenger_;
  Signature call_;  // the request's changes when it finds its sender
  Milliseconds timeout_;
};

Messenger::Messenger(Team& team, Doorbell* doorbell, MakePipe make_pipe)
    : team_(team),
      doorbell_(doorbell != nullptr ? *doorbell : own_doorbell_),
      make_pipe_(std::move(make_pipe)),
      subscription_(team.subscribe([this] { doorbell_.ring(); })) {}

Messenger::~Messenger() {
  subscription_.reset();
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  background_needed_.notify_one();
  doorbell_.ring();
  finish_thread(background_);
}

Matcher& Messenger::matcher_for(int peer) {
  if (matchers_.empty()) matchers_.resize(static_cast<std::size_t>(team_.size()));
  std::unique_ptr<Matcher>& matcher = matchers_[peer];
  if (!matcher) {
    matcher =
        std::make_unique<Matcher>(team_, peer, peer == team_.rank() ? nullptr : make_pipe_(peer, doorbell_),
                                  from_any_, finished_, pool_);
  }
  return *matcher;
}

void Messenger::refuse_unmatched_self(std::span<const Transfer> transfers) {
  const auto to_self = [this](const Transfer& transfer) { return transfer.peer() == team_.rank(); };
  if (std::ranges::none_of(transfers, to_self)) return;
  std::map<int, std::ptrdiff_t> surplus;
  for (const Transfer& transfer : transfers) {
    if (to_self(transfer)) surplus[transfer.tag()] += transfer.is_send() ? 1 : -1;
  }
  // Only the sign of each sum matters.
  for (auto& [tag, sends] : surplus)
    sends += matcher_for(team_.rank()).surplus_of_sends(tag, std::abs(sends) + 1);
  for (const Transfer& transfer : transfers) {
    if (to_self(transfer) &&
        (transfer.is_send() ? surplus[transfer.tag()] > 0 : surplus[transfer.tag()] < 0)) {
      throw_invalid(
          "the peer is {}, this rank itself, and nothing with tag {} matches it, so it would wait for ever; "
          "use isend, irecv or one exchange for both ends",
          team_.rank(), transfer.tag());
    }
  }
}

Matcher& Messenger::busy_matcher_for(int peer) {
  Matcher& matcher = matcher_for(peer);
  if (std::ranges::find(busy_, &matcher) == busy_.end()) busy_.push_back(&matcher);
  return matcher;
}

void Messenger::add(Request& request) {
  request.number = ++requests_;
  request.peer() == any_peer ? add_from_any(request) : busy_matcher_for(request.peer()).add(request);
}

// The peers take turns to be asked first, so that a busy one starves no other.
void Messenger::add_from_any(Request& receive) {
  const int first = std::exchange(first_sender_, (first_sender_ + 1) % team_.size());
  for (int step = 0; step < team_.size(); ++step) {
    const int peer = (first + step) % team_.size();
    if (!matcher_for(peer).try_to_add(receive)) continue;
    busy_matcher_for(peer);
    return;
  }
  if (team_.size() == 1)
    throw_invalid("the group has no other rank, and this one has sent itself nothing with tag {}",
                  receive.tag());
  busy_.clear();
  for (int step = 0; step < team_.size(); ++step)
    busy_.push_back(&matcher_for((first + step) % team_.size()));
  from_any_.push_back(&receive);
}

std::vector<int> Messenger::possible_senders() {
  const std::vector<int> others = team_.others_than(std::array{team_.rank()});
  std::vector<int> present = others;
  std::erase_if(present, [this](int peer) { return team_.has_left(peer); });
  return present.empty() ? others : present;
}

void Messenger::exchange(std::span<const Transfer> transfers, Watch& watch) {
  std::unique_lock lock(mutex_);
  if (transfers.size() == 1 && busy_.empty() && matcher_for(transfers[0].peer()).try_directly(transfers[0]))
    return;
  if (blocking_.size() < transfers.size()) blocking_ = std::vector<Request>(transfers.size());
  if (index_of_peer_.empty()) {
    blocking_peers_ = std::vector<TransferProgress>(static_cast<std::size_t>(team_.size()));
    index_of_peer_.resize(blocking_peers_.size());
  }
  refuse_unmatched_self(transfers);
  std::size_t peers = 0;
  for (std::size_t index = 0; index < transfers.size(); ++index) {
    const int peer = transfers[index].peer();
    std::size_t& place = index_of_peer_[peer];
    if (place >= peers || blocking_peers_[place].peer != peer) {
      place = peers++;
      blocking_peers_[place].reset(peer);
    }
    blocking_[index].reset(transfers[index], blocking_peers_[place]);
    add(blocking_[index]);
  }
  step(std::move(lock));
  wait(std::span(blocking_peers_).first(peers), watch, TimePoint::max());
}

std::shared_ptr<Completion> Messenger::post(const Transfer& transfer, Milliseconds timeout,
                                            const OnMatch& on_match) {
  auto posted = std::make_shared<Posted>(*this, signature_of(transfer), timeout);
  posted->progress.reset(transfer.peer());
  posted->request.reset(transfer, posted->progress);
  posted->request.on_match = on_match;
  std::unique_lock lock(mutex_);
  add(posted->request);
  posted->request.completion = posted;
  step(std::move(lock));
  hand_to_background();
  return posted;
}

bool Messenger::step(std::unique_lock<std::mutex> lock) {
  bool moved = false;
  for (Matcher* matcher : busy_) moved |= !team_.failed() && matcher->step();
  if (team_.failed()) {
    for (Matcher* matcher : busy_) matcher->fail_all();
    for (Request* receive : std::exchange(from_any_, {})) {
      receive->failed = true;
      finished_.push_back(receive);
    }
  }
  if (finished_.empty()) return moved;
  std::erase_if(busy_, [](const Matcher* matcher) { return !matcher->busy(); });
  // Callbacks may start transfers, so they run without the lock.
  std::vector<std::pair<std::shared_ptr<Completion>, std::exception_ptr>> to_report;
  for (Request* request : finished_) {
    if (request->completion) {
      to_report.emplace_back(std::move(request->completion),
                             request->failed ? std::make_exception_ptr(team_.error(request->call)) : nullptr);
    }
    request->progress->end_request(request->failed);
  }
  finished_.clear();
  const bool someone_may_sleep = background_.joinable();
  lock.unlock();
  for (const auto& [completion, error] : to_report) completion->finish(error);
  if (someone_may_sleep) finished_bell_.ring();
  return true;
}

bool Messenger::wait(std::span<TransferProgress> peers, Watch& watch, TimePoint until) {
  try {
    if (!all_done(peers) && !spin(peers, until) && !sleep(peers, watch, until)) return false;
  } catch (const std::exception& error) {
    if (!team_.failed()) team_.fail(team_.own_failure(ErrorCode::system, error.what()));
    step();  // lets go of the buffers
  }
  if (std::ranges::any_of(peers, &TransferProgress::failed)) throw team_.error(watch.call());
  return true;
}

bool Messenger::spin(std::span<TransferProgress> peers, TimePoint until) {
  ++spinners_;
  const bool timed = until != TimePoint::max();
  std::size_t moved_before = 0;
  for (Backoff backoff(team_.cores()); !all_done(peers) && !(timed && Clock::now() >= until);) {
    // Only these requests' own progress counts: other traffic must not keep the deadline from starting.
    const std::size_t moved = step() ? moved_with(peers) : moved_before;
    if (std::exchange(moved_before, moved) != moved) {
      backoff.reset();
    } else if (!backoff.pause()) {
      break;
    }
  }
  --spinners_;
  hand_to_background();
  return all_done(peers);
}

bool Messenger::sleep(std::span<TransferProgress> peers, Watch& watch, TimePoint until) {
  std::size_t moved_before = 0;
  std::array<std::byte, 256> room;  // so that waiting for a few peers allocates nothing
  std::pmr::monotonic_buffer_resource memory(room.data(), room.size());
  std::pmr::vector<int> awaited(&memory);
  while (true) {
    const std::uint32_t ticket = finished_bell_.arm();
    // The background thread may be starved, and what has already arrived must not count against its sender.
    step();
    std::size_t moved = 0;
    awaited.clear();
    std::vector<int> senders;
    {
      const std::lock_guard lock(mutex_);
      if (peers[0].peer == any_peer) senders = possible_senders();
      for (const TransferProgress& progress : peers) {
        moved += progress.moved.load(std::memory_order_relaxed);
        if (!progress.done()) awaited.push_back(progress.peer);
      }
    }
    if (awaited.empty()) return true;
    if (Clock::now() >= until) return false;
    if (std::exchange(moved_before, moved) != moved) watch.progressed();
    for (const int peer : awaited) {
      if (peer == any_peer) continue;  // a rank that has a message to send reports its broken link
      std::unique_lock lock(mutex_);
      const std::string breakage = matchers_[peer]->breakage();
      lock.unlock();
      if (!breakage.empty()) watch.link_broke(peer, breakage);
    }
    finished_bell_.sleep(
        ticket, std::min(senders.empty() ? watch.poll(awaited) : watch.poll(senders), time_left(until)));
  }
}

void Messenger::hand_to_background() {
  {
    const std::lock_guard lock(mutex_);
    if (busy_.empty()) return;
    if (!background_runs_) {
      finish_thread(background_);
      background_ = start_thread("coll-transfers", [this] { run_background(); });
      background_runs_ = true;
    }
  }
  background_needed_.notify_one();
  doorbell_.ring();  // what it sleeps on may be out of date
}

void Messenger::run_background() {
  Backoff backoff(cores_when(true));
  TimePoint idle_since{};
  TimePoint next_check{};
  while (true) {
    std::unique_lock lock(mutex_);
    if (busy_.empty()) idle_since = next_check = {};
    while (!background_needed_.wait_for(lock, idle_thread_lifetime,
                                        [this] { return stopping_ || (!busy_.empty() && spinners_ == 0); })) {
      background_runs_ = !busy_.empty();
      if (!background_runs_) return;
    }
    if (stopping_) return;
    if (step(std::move(lock))) {
      backoff.reset();
      idle_since = {};
      // Traffic with other peers must not hide a death from the transfers that are left waiting.
      if (team_.plane()->anyone_gone() && Clock::now() >= next_check) {
        const auto death = next_check == TimePoint{}
                               ? std::nullopt
                               : team_.find_fatal_departure({.kind = OpKind::exchange}, {}, {});
        if (death) team_.fail(*death);
        next_check = deadline_after(ControlPlane::patience);
      }
    } else if (!backoff.pause()) {
      if (idle_since == TimePoint{}) idle_since = Clock::now();
      sleep_in_background(idle_since);
    }
  }
}

void Messenger::sleep_in_background(TimePoint idle_since) {
  const std::uint32_t ticket = doorbell_.arm();
  std::unique_lock first_lock(mutex_);
  for (Matcher* matcher : busy_) matcher->prepare_to_sleep();
  if (step(std::move(first_lock))) return;
  awaited_in_background_.clear();
  Signature call;
  std::optional<Signature> from_any;
  {
    const std::lock_guard lock(mutex_);
    if (stopping_ || busy_.empty()) return;
    for (const Matcher* matcher : busy_) {
      const Request* request = matcher->sample();
      if (request == nullptr) continue;
      call = request->call;
      awaited_in_background_.push_back(request->peer());
    }
    if (!from_any_.empty()) from_any = from_any_.front()->call;
  }
  // A transfer that nobody waits for has no deadline, but it must still end when its peer is lost.
  auto failure = team_.find_fatal_departure(call, awaited_in_background_, idle_since);
  if (!failure && from_any) failure = team_.find_fatal_departure(*from_any, possible_senders(), idle_since);
  if (failure) return team_.fail(*failure);
  doorbell_.sleep(ticket, ControlPlane::tick_period);
}

}  // namespace collectives::detail
