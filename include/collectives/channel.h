// How to bring a network of your own. It moves bytes, and the library adds the algorithms, the checks, the
// deadlines and the blame.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>

namespace collectives {

/// A reliable, ordered stream of bytes to and from one other rank, like a non-blocking socket. All groups
/// that contain both ranks share it.
///
/// One thread at a time calls a channel, but different channels are called at once. No method may wait, or
/// keep a pointer that it was given. A method reports a broken channel by throwing any std::exception.
class Channel {
 public:
  /// A descriptor to sleep on, and the events of poll() to wait for.
  struct Readiness {
    int descriptor = -1;
    short events = 0;
  };

  virtual ~Channel() = default;

  /// What the peer needs to reach this end. It travels over the job's own secured connections.
  virtual std::string address() = 0;
  /// Starts to connect. It is called once at each end, with the other end's address(), before any method
  /// below.
  virtual void connect(std::string_view peer_address) = 0;

  /// Takes the first bytes of `parts`, which count as one sequence, and returns how many. That is zero while
  /// the channel is full or still connecting.
  virtual std::size_t write(std::span<const std::span<const std::byte>> parts) = 0;
  /// Fills the start of `into` with bytes that have arrived, and returns how many. Zero means that there are
  /// none.
  virtual std::size_t read(std::span<std::byte> into) = 0;
  /// Works on what write() has taken, and returns whether all of it would arrive if this process ended now.
  virtual bool flush() { return true; }

  /// Called before a thread sleeps until there is something to read or, if `writing`, until write() or
  /// flush() can get further. A channel that has no descriptor for that calls the `wake` that it was opened
  /// with. One that does neither still works, and is tried again every 50 ms.
  virtual Readiness prepare_to_sleep(bool /*writing*/) { return {}; }
};

/// Makes one rank's channels. Pass it in GroupOptions::channels.
class ChannelProvider {
 public:
  struct Ends {
    /// World ranks.
    int rank = 0;
    int peer = 0;
    /// The numeric IP address of this rank on its route to the peer.
    std::string local_address{};
    /// Wakes the threads that sleep on the channel. Any thread may call it until the channel is destroyed.
    std::function<void()> wake{};
  };

  virtual ~ChannelProvider() = default;

  /// What backend_name() gives. It is the same on all ranks, and no other provider of the job has it.
  virtual std::string_view name() const noexcept = 0;
  /// Called at both ends, on a thread of the library, when two ranks first have something to say. It must not
  /// wait for the peer. The provider outlives its channels.
  ///
  /// A group that has taken in newcomers opens all its channels anew, and the old ones last as long as the
  /// old groups.
  virtual std::unique_ptr<Channel> open(const Ends& ends) = 0;
};

}  // namespace collectives
