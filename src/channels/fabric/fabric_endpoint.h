#pragma once

#include <array>
#include <atomic>
#include <thread>

#include "channels/fabric/fabric_port.h"
#include "channels/message/message_channel.h"

namespace collectives::detail {

/// The links to all peers over one port, and the thread that drives them. Most providers move data only while
/// they are called, and a rank's own threads may stay outside the library for any length of time.
class FabricEndpoint {
 public:
  explicit FabricEndpoint(const std::string& local_address);
  ~FabricEndpoint();

  /// The endpoint must outlive the link.
  std::shared_ptr<MessageLink> make_link(MessageChannel& channel);

 private:
  class PeerLink;

  static constexpr std::size_t send_slots = 16;
  /// All peers share these. A message finds its channel by its token.
  static constexpr std::size_t receive_slots = 128;

  /// Outlives its channel while the provider holds one of its sends.
  struct Peer {
    std::uint64_t token = 0;
    /// These two need `dispatch_mutex_`. The pointer is null once the channel is gone.
    MessageChannel* channel = nullptr;
    bool is_lost = false;

    // The rest needs `port_mutex_`.
    FabricPort::Memory memory;
    std::array<FabricPort::Operation, send_slots> sends;
    std::size_t unfinished_sends = 0;
    std::string address;
    fi_addr_t handle = FI_ADDR_NOTAVAIL;
    bool was_reached = false;
    TimePoint last_try = Clock::now();
    /// Since when the provider has taken no send.
    std::optional<TimePoint> refused_since;
  };

  bool send(Peer& peer, std::size_t slot, std::size_t bytes);
  void release(Peer& peer);
  void wake_thread() noexcept;

  // These run on the thread, and all but run() and sleep() with `dispatch_mutex_` held.
  void run();
  void sleep();
  bool dispatch();
  MessageChannel* finish_receive(const FabricPort::Completion& completion);
  MessageChannel* finish_send(const FabricPort::Completion& completion);
  void post_receives();
  void probe(Peer& peer);
  void lose(Peer& peer, std::string_view reason);

  /// Locks are taken in this order: this one, a channel's, `port_mutex_`.
  std::mutex dispatch_mutex_;
  std::mutex port_mutex_;

  FabricPort port_;
  FabricPort::Memory receive_memory_;
  std::array<FabricPort::Operation, receive_slots> receives_;
  /// By token. Reading it needs either mutex, and changing it needs both.
  std::map<std::uint64_t, Peer> peers_;
  /// Why the thread has ended. Needs `dispatch_mutex_`.
  std::string problem_;
  /// Needs `port_mutex_`.
  TimePoint next_probe_{};

  // The thread's own.
  std::vector<std::size_t> unposted_receives_;
  std::vector<FabricPort::Completion> completions_;

  Fd wakeup_;
  std::atomic<bool> is_stopping_ = false;
  std::thread thread_;
};

}  // namespace collectives::detail
