// A byte stream over a library that moves whole messages, as Gloo and libfabric do.
//
// A writer sends only what the reader has room for, and a thread of the link stores and acknowledges each
// message as it comes. So memory is bounded, and nothing that write() took waits for the peer's next call.
#pragma once

#include <collectives/channel.h>

#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "base/memory.h"
#include "base/sizes.h"

namespace collectives::detail {

std::uint64_t random_token();

/// Carries one channel's messages, reliably but in any order. Its threads report to the channel from when
/// connect() is called, or earlier, until it is destroyed. No method may wait, or call the channel.
class MessageLink {
 public:
  /// The memory that messages are sent from: equal slots, end to end.
  struct Slots {
    std::byte* memory = nullptr;
    std::size_t count = 0;
    std::size_t bytes_each = 0;
  };

  virtual ~MessageLink() = default;

  virtual Slots slots() = 0;
  virtual std::string address() = 0;
  virtual void connect(std::string_view peer_address, std::uint64_t peer_token) = 0;
  /// Starts to send the first `bytes` of a slot. Slots are used in turn. A link that returns false has sent
  /// nothing, and calls resume() when another try is worthwhile.
  virtual bool send(std::size_t slot, std::size_t bytes) = 0;
};

class MessageChannel final : public Channel {
 public:
  /// The most bytes that are written and not yet read, in each direction.
  static constexpr std::size_t window = 1 * mib;

  using MakeLink = std::function<std::shared_ptr<MessageLink>(MessageChannel&)>;

  MessageChannel(std::function<void()> wake, const MakeLink& make_link);
  ~MessageChannel() override;

  std::string address() override;
  void connect(std::string_view peer_address) override;
  std::size_t write(std::span<const Bytes> parts) override;
  std::size_t read(MutableBytes into) override;
  bool flush() override;
  Readiness prepare_to_sleep(bool writing) override;

  /// A random number that every message to this end carries. Only the peer is told it.
  std::uint64_t token() const noexcept { return token_; }
  /// The token of the end that `message` is for.
  static std::optional<std::uint64_t> token_of(Bytes message) noexcept;

  // The link's threads report through these, and call resume() after one or several.
  /// `message` may go on past its end, since Gloo does not say how much has come.
  void on_message(Bytes message);
  void on_sent(std::size_t slot);
  void on_broken(std::string_view reason);
  /// Has resume() send a message even if there is nothing to tell.
  void request_probe();
  /// Sends what the peer is owed, and wakes the sleepers if anything has changed for them.
  void resume();

 private:
  /// Positions count bytes from the start of a stream.
  struct Header {
    std::uint64_t token;
    /// Where the payload belongs, and its length.
    std::uint64_t position;
    std::uint64_t payload_bytes;
    /// How far the sender has stored, and read, the opposite stream.
    std::uint64_t received;
    std::uint64_t consumed;
  };

  // These need the mutex.
  bool has_free_slot() const noexcept { return peer_token_ && !is_sending_[next_slot_]; }
  MutableBytes next_slot() const noexcept;
  bool send_next_slot(std::size_t payload_bytes);
  void send_update();
  void store(std::uint64_t position, Bytes payload);
  void set_problem(std::string_view reason);
  void throw_if_broken() const;

  const std::function<void()> wake_;
  const std::uint64_t token_;
  const ForkMark fork_mark_;

  std::mutex mutex_;
  std::optional<std::uint64_t> peer_token_;
  std::string problem_;
  bool has_news_ = false;
  bool owes_update_ = false;

  MessageLink::Slots slots_;
  std::vector<bool> is_sending_;
  std::size_t next_slot_ = 0;
  bool is_writer_blocked_ = false;
  std::uint64_t written_ = 0;
  std::uint64_t peer_received_ = 0;
  std::uint64_t peer_consumed_ = 0;

  Mapping ring_;
  std::uint64_t received_ = 0;
  std::uint64_t consumed_ = 0;
  std::uint64_t reported_consumed_ = 0;
  /// The start and end of each payload that has overtaken another.
  std::map<std::uint64_t, std::uint64_t> early_;

  /// Set once the link is being destroyed, when its threads must no longer reach it through the channel.
  bool is_closing_ = false;
  std::shared_ptr<MessageLink> link_;
};

}  // namespace collectives::detail
