#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <memory_resource>
#include <string>
#include <vector>

#include "backends/cpu/pipe.h"
#include "core/completion.h"
#include "core/op.h"
#include "rendezvous/control/team.h"

namespace collectives::detail {

/// One send or receive in flight.
struct Request {
  void reset(const Transfer& transfer) noexcept {
    call = signature_of(transfer);
    const Bytes memory = bytes_of(transfer.buffer());
    bytes = {const_cast<std::byte*>(memory.data()), memory.size()};  // only a receive writes to it
    moved.store(0, std::memory_order_relaxed);
    done.store(false, std::memory_order_relaxed);
  }
  bool is_send() const noexcept { return call.kind == OpKind::send; }
  int peer() const noexcept { return call.detail; }
  int tag() const noexcept { return static_cast<int>(call.sequence); }

  Signature call;
  MutableBytes bytes;
  std::uint32_t id = 0;
  std::atomic<std::size_t> moved{0};
  std::atomic<bool> done{false};
  bool failed = false;
  /// Set while a request that nobody blocks on is in flight.
  std::shared_ptr<Completion> completion;
};

/// The point-to-point protocol with one peer: pairs sends with receives by tag, and moves their data.
/// It never waits, and is used by one thread at a time.
class Matcher {
 public:
  /// There is no pipe to oneself. With a courier, large messages go by that. Requests that end are
  /// appended to `finished`. The queues take their memory from `pool`.
  Matcher(Team& team, int peer, std::unique_ptr<Pipe> pipe, std::unique_ptr<Courier> courier,
          std::vector<Request*>& finished, std::pmr::memory_resource& pool);

  /// A short cut for one small blocking transfer while nothing else is in flight. It may spin for a moment,
  /// and changes nothing if it returns false.
  bool try_directly(const Transfer& transfer);
  void add(Request& request);
  /// Moves what can be moved now. Returns whether anything did.
  bool step();
  /// Ends every request as failed.
  void fail_all();

  bool busy() const noexcept { return pending_ != 0; }
  /// Any request in flight.
  const Request* sample() const noexcept;
  /// Changes whenever `request` comes nearer to its end.
  std::size_t progress_of(const Request& request) const noexcept;
  pollfd interest() const noexcept;
  /// Why the connection broke, if it has.
  const std::string& breakage() const noexcept { return breakage_; }
  /// How many more sends than receives with `tag` wait for their other end on this same rank.
  std::ptrdiff_t surplus_of_sends(int tag) const;

 private:
  using Queue = std::pmr::deque<Request*>;
  struct Early {
    Frame frame;
    std::vector<std::byte> payload;
  };

  void add_to_self(Request& request);
  bool write();
  bool write_notice();
  bool write_announcement();
  bool write_data();
  bool read();
  void start_moving(Request& request);
  void take(const Frame& frame, Bytes payload);
  void match(Request& receive, const Frame& frame, Bytes payload);
  void finish(Request& request);

  Team& team_;
  int peer_;
  std::unique_ptr<Pipe> pipe_;
  std::unique_ptr<Courier> courier_;
  std::vector<Request*>& finished_;
  std::size_t pending_ = 0;
  std::uint32_t next_id_ = 0;
  std::string breakage_;

  // A request in flight is in exactly one of these.
  Queue posted_;     // receives that no message has matched
  Queue to_write_;   // sends to announce, and receives to accept
  Queue offered_;    // sends that wait for an accept
  Queue streaming_;  // sends whose data is going through the pipe, in the order accepted
  Queue receiving_;  // receives whose data is coming through it, likewise
  Queue couriered_;
  std::deque<Early> early_;  // messages that were in front of a wanted one

  std::optional<Frame> announcement_;  // of the first in to_write_, once begun
  std::optional<Frame> notice_;        // a pause or resume, once begun
  std::size_t early_bytes_ = 0;
  bool asked_to_pause_ = false;
  bool paused_ = false;
  std::size_t sent_without_reading_ = 0;
};

}  // namespace collectives::detail
