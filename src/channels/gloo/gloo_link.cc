// The rules that make Gloo safe to use:
// - A message longer than its receive ends the process, so every receive is as long as a send slot.
// - A wait that times out breaks the connection, so waits get no timeout, and are aborted instead.
// - A receive stays posted after its wait is aborted, so a pair goes before its buffer and memory do.
// - Closing a pair resets it, which can end a peer that is accepting it, so a pair first gets time to
// connect.
// - A pair that fails tells only the receives that have not begun, so all operations share one buffer object.
#include "channels/gloo/gloo_link.h"

#include <array>
#include <condition_variable>

#include "base/thread.h"
#include "base/wire.h"
#include "channels/message/foreign_sockets.h"

namespace collectives::detail {
namespace {

/// True of Gloo since 2023. All its versions call themselves 0.5.0.
constexpr bool pairs_share_a_listener =
#if __has_include(<gloo/transport/tcp/listener.h>)
    true;
#else
    false;
#endif

class GlooLink final : public MessageLink {
 public:
  GlooLink(gloo::transport::Device& device, MessageChannel& channel, bool leads)
      : channel_(channel), peer_(leads ? 1 : 0), memory_(make_memory_file(memory_bytes), memory_bytes) {
    for (Candidate& candidate : candidates_) {
      candidate.context = device.createContext(1 - peer_, 2);
      candidate.context->setTimeout(never);
      candidate.buffer = candidate.context->createUnboundBuffer(memory_.data(), memory_.size());
      const std::vector<char> address = candidate.context->createPair(peer_)->address().bytes();
      addresses_.emplace_back(address.begin(), address.end());
    }
    close_sockets_on_exec(addresses_);
    std::ranges::generate(nonces_, random_token);
  }

  ~GlooLink() override {
    {
      std::unique_lock lock(mutex_);
      is_closing_ = true;
      connected_.wait_for(lock, time_to_finish_connecting,
                          [this] { return std::ranges::none_of(candidates_, &Candidate::is_connecting); });
      for (Candidate& candidate : candidates_) {
        candidate.buffer->abortWaitRecv();
        // Only closing a pair ends its wait for a connection.
        candidate.was_cut_short = candidate.is_connecting;
        if (candidate.is_connecting) candidate.context->getPair(peer_)->close();
      }
    }
    for (Candidate& candidate : candidates_) finish_thread(candidate.thread);
    for (Candidate& candidate : candidates_) discard(candidate);
  }

  Slots slots() override { return {.memory = memory_.data(), .count = slot_count, .bytes_each = slot_bytes}; }

  std::string address() override { return encode(addresses_, nonces_); }

  void connect(std::string_view peer_address, std::uint64_t peer_token) override {
    WireReader reader(peer_address);
    peer_addresses_ = reader.get<std::vector<std::string>>();
    const auto peer_nonces = reader.get<Nonces>();
    std::memcpy(memory_.data() + sent_greetings_offset, peer_nonces.data(), sizeof peer_nonces);
    if (peer_addresses_.size() != candidates_.size())
      throw_invalid("the peer's address is not one of Gloo's");
    peer_token_ = peer_token;
    for (std::size_t index = 0; index < candidates_.size(); ++index)
      candidates_[index].thread = start_thread("coll-gloo-recv", [this, index] { run(index); });
  }

  bool send(std::size_t slot, std::size_t bytes) override {
    const std::lock_guard lock(mutex_);
    if (!is_ready_) return false;
    const SigpipeGuard guard;
    try {
      chosen_->buffer->send(peer_, peer_token_, slot * slot_bytes, bytes);
    } catch (const std::exception& error) {
      throw_error(ErrorCode::peer_lost, "Gloo says {}", error.what());
    }
    return true;
  }

 private:
  /// Gloo has no way to say "none", and multiplies some timeouts by five.
  static constexpr Milliseconds never = longest_timeout / 10;
  static constexpr Milliseconds time_to_finish_connecting{250};
  /// Each direction's slots cover the window.
  static constexpr std::size_t slot_count = 8;
  static constexpr std::size_t slot_bytes = MessageChannel::window / slot_count;
  /// The memory holds the send slots, the receive slots, and then the greetings that come and go.
  static constexpr std::size_t receives_offset = slot_count * slot_bytes;
  static constexpr std::size_t greetings_offset = 2 * receives_offset;
  static constexpr std::size_t candidate_count = 3;
  using Nonces = std::array<std::uint64_t, candidate_count>;
  static constexpr std::size_t nonce_bytes = sizeof(std::uint64_t);
  static constexpr std::size_t sent_greetings_offset = greetings_offset + sizeof(Nonces);
  static constexpr std::size_t memory_bytes = sent_greetings_offset + sizeof(Nonces);

  struct Candidate {
    std::shared_ptr<gloo::transport::Context> context;
    std::unique_ptr<gloo::transport::UnboundBuffer> buffer;
    bool is_connecting = false;
    bool was_cut_short = false;
    std::thread thread;
  };

  /// The life of one candidate. That of the chosen one goes on to receive.
  void run(std::size_t index) {
    Candidate& candidate = candidates_[index];
    try {
      if (connect_pair(index) && greet(index)) return carry(candidate);
    } catch (const std::exception&) {
      std::unique_lock lock(mutex_);
      const bool is_last_hope = chosen_ == &candidate || ++failures_ == candidate_count;
      lock.unlock();
      if (is_last_hope) report(std::current_exception());
    }
    discard(candidate);
  }

  bool connect_pair(std::size_t index) {
    Candidate& candidate = candidates_[index];
    std::unique_lock lock(mutex_);
    if (is_closing_) return false;
    candidate.is_connecting = true;
    gloo::transport::Pair& pair = *candidate.context->getPair(peer_);
    lock.unlock();
    const std::shared_ptr<void> at_end(nullptr, [&](void*) {
      lock.lock();
      candidate.is_connecting = false;
      connected_.notify_all();
    });
    pair.connect({peer_addresses_[index].begin(), peer_addresses_[index].end()});
    return true;
  }

  /// Returns whether this candidate is chosen. The follower greets on every pair, and the leader answers on
  /// one. A send goes only after its receive was announced, so one greeting proves both directions. Gloo
  /// tells the token to whoever has connected, so a greeting holds a number that only the peer was given.
  bool greet(std::size_t index) {
    Candidate& candidate = candidates_[index];
    const bool leads = peer_ == 1;
    const auto send_greeting = [&] {
      candidate.buffer->send(peer_, ~peer_token_, sent_greetings_offset + index * nonce_bytes, nonce_bytes);
    };
    std::unique_lock lock(mutex_);
    // Posting on a closed pair marks it as failed. Gloo would end the process if its connection then arrived.
    if (is_closing_ || chosen_ != nullptr) return false;
    const std::size_t offset = greetings_offset + index * nonce_bytes;
    candidate.buffer->recv(peer_, ~channel_.token(), offset, nonce_bytes);
    if (!leads) send_greeting();
    lock.unlock();
    if (!candidate.buffer->waitRecv(never)) return false;
    if (std::memcmp(memory_.data() + offset, &nonces_[index], nonce_bytes) != 0)
      throw_error(ErrorCode::peer_lost, "a stranger has connected in the peer's place");
    close_sockets_on_exec(std::array{addresses_[index], peer_addresses_[index]});
    lock.lock();
    if (is_closing_ || chosen_ != nullptr) return false;
    chosen_ = &candidate;
    for (Candidate& other : candidates_) {
      if (&other != chosen_) other.buffer->abortWaitRecv();
    }
    if (leads) send_greeting();
    for (std::size_t slot = 0; slot < slot_count; ++slot) post_receive(slot);
    is_ready_ = true;
    return true;
  }

  void post_receive(std::size_t slot) {
    chosen_->buffer->recv(peer_, channel_.token(), receives_offset + slot * slot_bytes, slot_bytes);
  }

  /// Gloo waits for sends and receives apart, so each needs a thread. Both end in the order posted.
  void carry(Candidate& candidate) {
    std::thread sends = start_thread("coll-gloo-send", [&] {
      try {
        if (!candidate.buffer->waitSend(never)) return;  // the greeting
        for (std::size_t slot = 0; candidate.buffer->waitSend(never); slot = (slot + 1) % slot_count) {
          channel_.on_sent(slot);
          channel_.resume();
        }
      } catch (const std::exception&) {
        // Nothing to add: the other thread gets the same error, after the messages that came before it.
      }
    });
    receive(*candidate.buffer);
    candidate.buffer->abortWaitSend();
    sends.join();
  }

  void receive(gloo::transport::UnboundBuffer& buffer) {
    channel_.resume();
    std::exception_ptr failure;
    try {
      // Messages that came before a failure still count. Timing out can then do no more harm.
      for (std::size_t slot = 0; buffer.waitRecv(failure ? Milliseconds(1) : never);
           slot = (slot + 1) % slot_count) {
        channel_.on_message({memory_.data() + receives_offset + slot * slot_bytes, slot_bytes});
        channel_.resume();
        try {
          if (!failure) post_receive(slot);
        } catch (const std::exception&) {
          failure = std::current_exception();
        }
      }
    } catch (const std::exception&) {
      report(failure ? failure : std::current_exception());
    }
  }

  void report(const std::exception_ptr& error) {
    channel_.on_broken("Gloo says " + message_of(error));
    channel_.resume();
  }

  /// Destroying a pair, unlike closing it, lets the kernel deliver what was sent.
  void discard(Candidate& candidate) {
    std::unique_lock lock(mutex_);
    std::unique_ptr<gloo::transport::Pair> pair = std::move(candidate.context->getPair(peer_));
    // Such a Gloo keeps a plain pointer to a connecting pair, even a closed one, and its thread calls the
    // pair when the connection arrives or fails. That thread ends only after the context is freed, so no time
    // is safe for freeing either.
    if (pairs_share_a_listener && candidate.was_cut_short && pair) {
      abandon(std::move(pair));
      abandon(candidate.context);
    }
    lock.unlock();  // destroying the pair waits for Gloo's thread
  }

  MessageChannel& channel_;
  /// The peer's rank in each context of two: the leader is 0.
  const int peer_;
  Mapping memory_;
  std::vector<std::string> addresses_;
  std::vector<std::string> peer_addresses_;
  std::uint64_t peer_token_ = 0;
  Nonces nonces_{};

  std::mutex mutex_;
  std::condition_variable connected_;
  std::array<Candidate, candidate_count> candidates_;
  Candidate* chosen_ = nullptr;
  std::size_t failures_ = 0;
  bool is_ready_ = false;
  bool is_closing_ = false;
};

}  // namespace

std::shared_ptr<MessageLink> make_gloo_link(gloo::transport::Device& device, MessageChannel& channel,
                                            bool leads) {
  return std::make_shared<GlooLink>(device, channel, leads);
}

}  // namespace collectives::detail
