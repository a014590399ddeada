#pragma once

#include <collectives/channel.h>

#include <array>
#include <atomic>
#include <exception>
#include <mutex>
#include <stdexcept>
#include <unordered_map>
#include <vector>

#include "base/memory.h"
#include "base/sizes.h"

namespace collectives::detail {

/// The channel to a peer has failed.
struct BrokenChannel : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// Carries any number of lanes, which are independent streams of bytes, over the channel to one peer.
///
/// Lanes take turns frame by frame. Each may have a window of bytes that its reader has not taken, and
/// whoever reads the channel keeps those for it. So a lane that nobody reads holds up no other. Any thread
/// may call, and nothing waits.
class Multiplexer {
 public:
  using LaneId = std::uint64_t;

  static constexpr std::size_t window = 4 * mib;
  static constexpr std::size_t longest_frame = 512 * kib;
  static constexpr std::size_t most_parts = 7;

  struct Header {
    LaneId lane = 0;
    std::uint32_t length = 0;
    /// Bytes by which the receiver's window on this lane grows, or `wants_credit`.
    std::uint32_t credit = 0;
  };
  static constexpr std::uint32_t wants_credit = UINT32_MAX;

  /// What comes for a lane that is not open is dropped. `wake` is called when one thread's call may have let
  /// another go on. Both run under the multiplexer's lock.
  Multiplexer(std::function<bool(LaneId)> is_open, std::function<void()> wake);

  void attach(std::unique_ptr<Channel> channel);
  /// There will be no channel. Calls throw `error`.
  void fail(const std::exception_ptr& error);
  bool is_connecting();

  /// Takes the start of `parts`, and returns how many bytes. Their memory is borrowed until has_sent().
  std::size_t write(LaneId id, std::span<const Bytes> parts);
  /// Whether the channel has all that the lane wrote. With `answered`, the peer must also have nothing left
  /// to say about it.
  bool has_sent(LaneId id, bool answered);
  /// Copies what is still borrowed.
  void let_go(LaneId id);
  /// Throws only when nothing is left that came before the channel broke.
  std::size_t read(LaneId id, MutableBytes into);
  void close(LaneId id);

  /// Moves all that can move, and says what to wait for.
  Channel::Readiness prepare_to_sleep();
  /// For a thread of the library: writes what is queued, and with `also_read` empties a channel that nobody
  /// has used since the last such call.
  void tend(bool also_read);
  /// Whether anything has been read since the last such call.
  bool take_arrivals() noexcept { return has_arrivals_.exchange(false, std::memory_order_relaxed); }
  /// Whether nothing is queued.
  bool is_idle();
  bool is_broken();
  /// The channel's, if it has one. `ask` runs under the lock.
  bool ask_descriptor(bool (*ask)(int));

 private:
  struct Lane {
    // Sending.
    std::size_t credit = window;
    bool has_asked = false;
    std::uint64_t last_frame = 0;
    // Receiving.
    std::size_t allowance = window;
    std::size_t consumed = 0;
    bool was_asked = false;
    std::vector<std::byte> inbox;
    std::size_t inbox_start = 0;
  };
  struct Outgoing {
    Header header;
    std::array<Bytes, most_parts> parts{};
    std::size_t sent = 0;
    std::vector<std::byte> copy{};
  };

  void push();
  void grant_if_due(LaneId id, Lane& lane);
  /// Reads until `into` is full, if a lane is wanted, or else until the channel is empty.
  std::size_t pull(Lane* wanted, MutableBytes into);
  std::size_t parse(Lane* wanted, MutableBytes into, std::size_t& filled);
  void start_frame(const Header& header);
  bool stage(std::size_t bytes);
  void copy_borrowed(LaneId id);
  void stop_writing(const std::exception_ptr& error);

  std::function<bool(LaneId)> is_open_;
  std::function<void()> wake_;
  std::mutex mutex_;
  std::unique_ptr<Channel> channel_;
  std::unordered_map<LaneId, Lane> lanes_;
  std::exception_ptr read_error_;
  std::exception_ptr write_error_;
  bool was_used_ = false;

  std::vector<Outgoing> queue_;
  // Frames are numbered from 1 as they are queued.
  std::uint64_t queued_ = 0;
  std::uint64_t written_ = 0;
  std::uint64_t flushed_ = 0;
  /// A channel flushes all or nothing, so no frame is added while a lane waits for this one.
  std::uint64_t awaited_flush_ = 0;
  bool was_blocked_ = false;

  std::unique_ptr<std::byte[]> staging_;
  Bytes staged_;
  Lane* incoming_lane_ = nullptr;  // null if the frame is to be dropped
  std::size_t incoming_bytes_ = 0;
  bool has_news_ = false;
  std::atomic<bool> has_arrivals_{false};
};

}  // namespace collectives::detail
