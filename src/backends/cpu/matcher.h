#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <memory_resource>
#include <string>
#include <vector>

#include "backends/backend.h"
#include "backends/cpu/keyed_queue.h"
#include "call/completion.h"
#include "call/op.h"
#include "channels/pipe.h"
#include "control/team.h"

namespace collectives::detail {

/// How far the requests that one caller has with one peer have come, so that a wait need not look at each.
/// It is written under the messenger's lock, and a spinning thread reads the atomics without it.
struct TransferProgress {
  void reset(int other) noexcept {
    peer = other;
    unfinished.store(0, std::memory_order_relaxed);
    moved.store(0, std::memory_order_relaxed);
    failed = false;
  }
  void add_request() noexcept {
    unfinished.store(unfinished.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
  }
  void add_moved(std::size_t amount) noexcept {
    moved.store(moved.load(std::memory_order_relaxed) + amount, std::memory_order_relaxed);
  }
  void end_request(bool has_failed) noexcept {
    failed |= has_failed;
    add_moved(1);
    unfinished.store(unfinished.load(std::memory_order_relaxed) - 1, std::memory_order_release);
  }
  bool done() const noexcept { return unfinished.load(std::memory_order_acquire) == 0; }

  int peer = 0;
  std::atomic<std::size_t> unfinished{0};
  /// The bytes that have gone through the pipe, plus one for each request that has ended.
  std::atomic<std::size_t> moved{0};
  bool failed = false;
};

/// One send or receive in flight.
struct Request {
  void reset(const Transfer& transfer, TransferProgress& counted_in) noexcept {
    call = signature_of(transfer);
    const Bytes memory = bytes_of(transfer.buffer());
    bytes = {const_cast<std::byte*>(memory.data()), memory.size()};  // only a receive writes to it
    moved = 0;
    progress = &counted_in;
    progress->add_request();
  }
  bool is_send() const noexcept { return call.kind == OpKind::send; }
  int peer() const noexcept { return call.detail; }
  int tag() const noexcept { return static_cast<int>(call.sequence); }

  Signature call;
  MutableBytes bytes;
  std::uint32_t id = 0;
  std::size_t moved = 0;
  bool failed = false;
  TransferProgress* progress = nullptr;
  /// Set while a request that nobody blocks on is in flight.
  std::shared_ptr<Completion> completion;
  /// Numbers a messenger's requests. Of the receives that could take a message, the first does.
  std::uint64_t number = 0;
  /// Of a receive from any_peer.
  OnMatch on_match;
};

/// The point-to-point protocol with one peer: pairs sends with receives by tag, and moves their data.
/// It never waits, and is used by one thread at a time.
class Matcher {
 public:
  /// There is no pipe to oneself. Requests that end are appended to `finished`. The queues take their memory
  /// from `pool`. A matcher takes a receive out of `from_any`, which all share, when it has a message for it.
  Matcher(Team& team, int peer, std::unique_ptr<Pipe> pipe, std::vector<Request*>& from_any,
          std::vector<Request*>& finished, std::pmr::memory_resource& pool);

  /// A short cut for one small blocking transfer while nothing else is in flight. It may spin for a moment,
  /// and changes nothing if it returns false.
  bool try_directly(const Transfer& transfer);
  void add(Request& request);
  /// Adds a receive from any_peer, if a message for it has come already.
  bool try_to_add(Request& receive);
  /// Moves what can be moved now. Returns whether anything did.
  bool step();
  /// Ends every request as failed.
  void fail_all();

  bool busy() const noexcept { return pending_ != 0 || !from_any_.empty(); }
  /// Any of its own requests in flight, or null.
  const Request* sample() const noexcept;
  void prepare_to_sleep();
  /// Why the connection broke, if it has.
  const std::string& breakage() const noexcept { return breakage_; }
  /// How many more sends than receives with `tag` wait for their other end on this same rank. The result
  /// is cut off at `limit`, either way.
  std::ptrdiff_t surplus_of_sends(int tag, std::ptrdiff_t limit);

 private:
  using Queue = std::pmr::deque<Request*>;
  struct Early {
    Frame frame;
    std::vector<std::byte> payload;
  };

  void add_to_self(Request& request);
  void claim(Request& receive) const;
  Request* take_receive(int tag);
  bool write();
  bool write_notice();
  bool write_announcement();
  Frame next_frame_of(const Request& request) const;
  bool write_data();
  bool read_data();
  void note_error();
  bool read();
  void start_moving(Request& request);
  void take(const Frame& frame, Bytes payload);
  void match(Request& receive, const Frame& frame, Bytes payload);
  void finish(Request& request);

  Team& team_;
  int peer_;
  std::unique_ptr<Pipe> pipe_;
  DataStream* stream_;
  std::vector<Request*>& from_any_;
  std::vector<Request*>& finished_;
  std::size_t pending_ = 0;
  std::uint32_t next_id_ = 0;
  std::string breakage_;

  // A request in flight is in exactly one of these.
  KeyedQueue<Request*> posted_;   // receives that no message has matched, by tag
  KeyedQueue<Request*> offered_;  // sends that wait for an accept, by id; to oneself, by tag
  Queue to_write_;                // sends to announce, and receives to accept
  Queue streaming_;               // sends whose data is going through the pipe, in the order accepted
  Queue receiving_;               // receives whose data is coming through it, likewise
  KeyedQueue<Early> early_;       // messages that were in front of a wanted one, by tag

  std::optional<Frame> announcement_;  // of the first in to_write_, once begun
  std::optional<Frame> notice_;        // a pause or resume, once begun
  std::size_t early_bytes_ = 0;
  bool asked_to_pause_ = false;
  bool paused_ = false;
  std::size_t sent_without_reading_ = 0;
};

}  // namespace collectives::detail
