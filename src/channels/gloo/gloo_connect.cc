#include "channels/gloo/gloo_connect.h"

#include <fmt/core.h>

#include <deque>

#include "base/hash.h"
#include "base/thread.h"
#include "call/completion.h"
#include "channels/gloo/gloo_library.h"

namespace collectives::detail {
namespace {

constexpr int most_attempts = 5;
constexpr std::uint64_t address_topic = hash_text("gloo address");
constexpr std::uint64_t posted_topic = hash_text("gloo probe posted");
constexpr std::uint64_t verdict_topic = hash_text("gloo verdict");

/// True of Gloo since 2023. All its versions call themselves 0.5.0.
constexpr bool pairs_share_a_listener =
#if __has_include(<gloo/transport/tcp/listener.h>)
    true;
#else
    false;
#endif

/// One try at one pair. Each end sends one verdict: its problem as soon as it has one, since the other end
/// may be waiting for it, and otherwise nothing but the empty text, once the probe has passed.
class PairAttempt {
 public:
  PairAttempt(std::shared_ptr<gloo::transport::Context> context, int peer, Watch& watch)
      : context_(std::move(context)), pair_(*context_->createPair(peer)), peer_(peer), watch_(watch) {
    const std::vector<char> address = pair_.address().bytes();
    watch_.team().send(peer_, address_topic, {address.data(), address.size()});
  }
  PairAttempt(const PairAttempt&) = delete;
  PairAttempt& operator=(const PairAttempt&) = delete;
  ~PairAttempt() {
    if (!has_passed_) pair_.close();  // before the probe's memory goes
    // Such a Gloo keeps a plain pointer to a connecting pair, even a closed one, and its thread calls the
    // pair when the connection arrives or fails. That thread ends only after the context is freed, so no time
    // is safe for freeing either.
    if (pairs_share_a_listener && was_cut_short_ && !is_posted_)
      new (std::nothrow) std::pair(context_, std::move(context_->getPair(peer_)));
  }

  int peer() const noexcept { return peer_; }

  /// Gloo remembers what was announced on a slot even after its pair is gone, so each attempt needs its own.
  void connect(std::uint64_t slot) {
    const std::string address = watch_.team().receive(peer_, address_topic, watch_).body;
    probe_ = context_->createUnboundBuffer(&byte_, 1);
    watch_over(TimePoint::max(), [&] { pair_.connect({address.begin(), address.end()}); });
    // Posting on a closed pair marks it as failed. Gloo would end the process if its connection then arrived.
    if (problem_.empty()) {
      give_up_on_error([&] {
        const SigpipeGuard guard;
        is_sender() ? probe_->send(peer_, slot) : probe_->recv(peer_, slot);
        is_posted_ = true;
      });
    }
    watch_.team().send(peer_, posted_topic);
  }

  /// A send ends only after its receive was announced, so one byte proves both directions. With silent
  /// strangers it can happen that neither end fails, so the probe has `patience` from when both have posted
  /// it.
  void await_probe(Milliseconds patience) {
    watch_.team().receive(peer_, posted_topic, watch_);
    if (problem_.empty()) {
      watch_over(deadline_after(patience), [&] { is_sender() ? probe_->waitSend() : probe_->waitRecv(); });
    }
    if (problem_.empty()) watch_.team().send(peer_, verdict_topic);
  }

  /// Empty at both ends or at neither. Waiting for it also keeps a rank from leaving while its peer is still
  /// connecting, which would look like a failure.
  std::string verdict() {
    if (!theirs_) theirs_ = watch_.team().receive(peer_, verdict_topic, watch_).body;
    has_passed_ = problem_.empty() && theirs_->empty();
    return theirs_->empty() ? problem_ : *theirs_;
  }

 private:
  bool is_sender() const noexcept { return watch_.team().rank() < peer_; }

  /// Only closing a pair ends its wait for a connection. That cannot happen in a hook, so a helper thread
  /// waits while this one watches.
  void watch_over(TimePoint until, const std::function<void()>& wait) {
    Completion ended;
    std::thread helper = start_thread("coll-connect", [&] {
      try {
        wait();
        ended.finish();
      } catch (...) {
        ended.finish(std::current_exception());
      }
    });
    const std::shared_ptr<void> join(nullptr, [&](void*) {
      if (!ended.finished()) {
        was_cut_short_ = true;
        pair_.close();
        is_sender() ? probe_->abortWaitSend() : probe_->abortWaitRecv();
      }
      helper.join();
    });
    while (!ended.wait_until(deadline_after(watch_.poll(peer_)))) {
      if (auto mail = watch_.team().try_receive({&peer_, 1}, verdict_topic, Clock::now())) {
        theirs_ = std::move(mail->second.body);
      }
      if (theirs_ && !theirs_->empty()) return give_up(*theirs_);
      if (Clock::now() >= until) return give_up("Gloo's connection carries nothing");
    }
    if (ended.error()) give_up_on_error([&] { std::rethrow_exception(ended.error()); });
  }

  void give_up_on_error(const std::function<void()>& step) {
    try {
      step();
    } catch (const std::exception& error) {
      give_up(std::string("Gloo says ") + error.what());
    }
  }

  void give_up(const std::string& problem) {
    problem_ = problem;
    watch_.team().send(peer_, verdict_topic, problem_);
  }

  std::shared_ptr<gloo::transport::Context> context_;
  gloo::transport::Pair& pair_;
  int peer_;
  Watch& watch_;
  char byte_ = 0;
  std::unique_ptr<gloo::transport::UnboundBuffer> probe_;
  std::string problem_;
  std::optional<std::string> theirs_;
  bool was_cut_short_ = false;
  bool is_posted_ = false;
  bool has_passed_ = false;
};

}  // namespace

void connect_pairs(const std::shared_ptr<gloo::transport::Context>& context, std::span<const int> peers,
                   Watch& watch) {
  std::vector<int> unconnected(peers.begin(), peers.end());
  for (int attempt = 1; !unconnected.empty(); ++attempt) {
    std::deque<PairAttempt> pairs;
    for (const int peer : std::exchange(unconnected, {})) pairs.emplace_back(context, peer, watch);
    for (PairAttempt& pair : pairs) pair.connect(~std::uint64_t{0} - static_cast<std::uint64_t>(attempt));
    // From 2 s to 2 min, so that a machine or network that is merely slow does not use up the attempts.
    const Milliseconds patience =
        attempt == most_attempts ? std::chrono::minutes(2) : std::chrono::seconds(2 * attempt);
    for (PairAttempt& pair : pairs) pair.await_probe(patience);
    for (PairAttempt& pair : pairs) {
      const std::string problem = pair.verdict();
      if (problem.empty()) continue;
      if (attempt == most_attempts) watch.link_broke(pair.peer(), problem);
      watch.team().plane()->logger().write(
          LogLevel::info,
          fmt::format("connecting to rank {} of {} again: {}", pair.peer(), watch.team().label(), problem));
      unconnected.push_back(pair.peer());
    }
  }
}

}  // namespace collectives::detail
