// What carries point-to-point messages between two ranks.
#pragma once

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
  /// For the pipe on shared memory.
  std::uint16_t reply_blocks = 0;
};

/// Carries the data of accepted offers without frames, straight from and to the callers' memory.
class DataStream {
 public:
  /// The bytes that it takes are borrowed until has_delivered().
  virtual std::size_t write(Bytes bytes) = 0;
  virtual bool has_delivered() = 0;
  virtual std::size_t read(MutableBytes into) = 0;

 protected:
  DataStream() = default;
  virtual ~DataStream() = default;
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

  /// Null if the data goes in frames.
  virtual DataStream* data_stream() noexcept { return nullptr; }
  /// Has the rank's doorbell rung when the pipe can move again.
  virtual void prepare_to_sleep() {}
  /// Gives back the memory of a write that is unfinished.
  virtual void let_go() {}
};

}  // namespace collectives::detail
