// What carries point-to-point messages between two ranks.
#pragma once

#include <poll.h>

#include <atomic>
#include <cstdint>
#include <optional>

#include "base/memory.h"

namespace collectives::detail {

/// A small message is one `eager` frame. A large one is an `offer`; once its receive is posted an `accept`
/// comes back, and then the data moves. So an unmatched message never stands in another's way.
/// A rank that holds too many unmatched messages sends `pause`, and until `resume` all come as offers.
struct Frame {
  enum class Kind : std::uint8_t { eager, offer, accept, data, pause, resume };

  std::uint64_t count = 0;
  /// Numbers the sender's offers.
  std::uint32_t id = 0;
  std::int32_t tag = 0;
  /// Of the payload, in bytes.
  std::uint32_t length = 0;
  Kind kind = Kind::eager;
  std::uint8_t type = 0;
  std::uint16_t unused = 0;
};

/// An ordered stream of frames each way. Nothing here waits. A broken connection throws.
class Pipe {
 public:
  struct Arrival {
    Frame frame;
    Bytes payload;
  };

  virtual ~Pipe() = default;

  virtual std::size_t max_payload() const noexcept = 0;
  /// If it returns false, the same frame must be the next one tried, unless it is data.
  virtual bool try_write(const Frame& frame, Bytes payload) = 0;
  /// The next frame, valid until pop().
  virtual std::optional<Arrival> peek() = 0;
  virtual void pop() = 0;
  /// What to sleep on. A pipe with no descriptor rings the rank's doorbell instead.
  virtual pollfd interest() const noexcept { return {.fd = -1, .events = 0, .revents = 0}; }
};

/// Moves the data of accepted offers to and from one peer in the background, for pipes that do not carry it
/// themselves.
class Courier {
 public:
  struct Job {
    std::uint32_t id = 0;
    bool is_send = false;
    MutableBytes bytes{};
    /// Reaches bytes.size() when the courier is done with the job.
    std::atomic<std::size_t>* moved = nullptr;
  };

  virtual ~Courier() = default;

  virtual void start(const Job& job) = 0;
  /// The bytes of all jobs so far. They share a connection, so one job may have to wait for another.
  virtual std::size_t moved() const noexcept = 0;
  /// Throws if the connection has broken.
  virtual void check() = 0;
  /// Drops every job for good, and returns once their memory is let go.
  virtual void cancel() noexcept = 0;
};

}  // namespace collectives::detail
