#include "channels/message/message_channel.h"

#include <random>

#include "base/errors.h"
#include "base/wire.h"

namespace collectives::detail {

std::uint64_t random_token() {
  std::random_device random;
  return std::uniform_int_distribution<std::uint64_t>()(random);
}

MessageChannel::MessageChannel(std::function<void()> wake, const MakeLink& make_link)
    : wake_(std::move(wake)), token_(random_token()), ring_(make_memory_file(window), window) {
  link_ = make_link(*this);
  slots_ = link_->slots();
  is_sending_.resize(slots_.count);
}

MessageChannel::~MessageChannel() {
  if (fork_mark_.in_child()) {
    abandon(std::move(link_));
    return;
  }
  {
    const std::lock_guard lock(mutex_);
    is_closing_ = true;
  }
  link_.reset();
}

std::string MessageChannel::address() { return encode(token_, link_->address()); }

void MessageChannel::connect(std::string_view peer_address) {
  WireReader reader(peer_address);
  const auto peer_token = reader.get<std::uint64_t>();
  const std::lock_guard lock(mutex_);
  link_->connect(reader.get<std::string>(), peer_token);
  peer_token_ = peer_token;
  send_update();
}

std::size_t MessageChannel::write(std::span<const Bytes> parts) {
  const std::lock_guard lock(mutex_);
  const std::uint64_t start = written_;
  Bytes rest;
  const auto has_more = [&] {
    for (; rest.empty() && !parts.empty(); parts = parts.subspan(1)) rest = parts.front();
    return !rest.empty();
  };
  while (problem_.empty() && has_more()) {
    is_writer_blocked_ = true;
    const std::size_t room = window - (written_ - peer_consumed_);
    if (room == 0 || !has_free_slot()) break;
    const MutableBytes payload = slice(next_slot(), sizeof(Header), room);
    std::size_t filled = 0;
    while (filled < payload.size() && has_more()) {
      const Bytes piece = slice(rest, 0, payload.size() - filled);
      copy_bytes(payload.data() + filled, piece);
      filled += piece.size();
      rest = rest.subspan(piece.size());
    }
    if (!send_next_slot(filled)) break;
    is_writer_blocked_ = false;
  }
  if (written_ == start) throw_if_broken();
  return written_ - start;
}

std::size_t MessageChannel::read(MutableBytes into) {
  const std::lock_guard lock(mutex_);
  if (received_ == consumed_) throw_if_broken();
  const std::size_t bytes = std::min<std::uint64_t>(into.size(), received_ - consumed_);
  const Bytes ring(ring_.data(), window);
  const Bytes first = slice(ring, consumed_ % window, bytes);
  copy_bytes(into.data(), first);
  copy_bytes(into.data() + first.size(), ring.first(bytes - first.size()));
  consumed_ += bytes;
  owes_update_ |= consumed_ - reported_consumed_ >= window / 4;
  // The caller may exit as soon as it has these bytes, so their acknowledgement must be on its way.
  send_update();
  return bytes;
}

bool MessageChannel::flush() {
  const std::lock_guard lock(mutex_);
  if (peer_received_ == written_) return true;
  throw_if_broken();
  return false;
}

Channel::Readiness MessageChannel::prepare_to_sleep(bool /*writing*/) {
  std::unique_lock lock(mutex_);
  const bool is_readable = received_ != consumed_;
  lock.unlock();
  // Every other change wakes the sleepers when it happens.
  if (is_readable) wake_();
  return {};
}

std::optional<std::uint64_t> MessageChannel::token_of(Bytes message) noexcept {
  Header header{};
  if (message.size() < sizeof header) return std::nullopt;
  std::memcpy(&header, message.data(), sizeof header);
  return header.token;
}

void MessageChannel::on_message(Bytes message) {
  const std::lock_guard lock(mutex_);
  if (token_of(message) != token_) return set_problem("a message came that was not for this channel");
  Header header{};
  std::memcpy(&header, message.data(), sizeof header);
  if (header.payload_bytes > message.size() - sizeof header) return set_problem("a message was cut short");
  if (header.received > written_ || header.consumed > header.received)
    return set_problem("the peer acknowledged bytes that were never sent");
  has_news_ |= header.received > peer_received_ || header.consumed > peer_consumed_;
  peer_received_ = std::max(peer_received_, header.received);
  peer_consumed_ = std::max(peer_consumed_, header.consumed);
  if (header.payload_bytes != 0) store(header.position, message.subspan(sizeof header, header.payload_bytes));
}

void MessageChannel::store(std::uint64_t position, Bytes payload) {
  const std::uint64_t limit = consumed_ + window;
  if (position < received_ || position > limit || payload.size() > limit - position)
    return set_problem("the peer sent bytes that there is no room for");
  const MutableBytes room = slice(MutableBytes(ring_.data(), window), position % window, payload.size());
  copy_bytes(room.data(), payload.first(room.size()));
  copy_bytes(ring_.data(), payload.subspan(room.size()));
  if (position != received_) {
    early_[position] = position + payload.size();
    return;
  }
  received_ += payload.size();
  while (const auto next = early_.extract(received_)) received_ = next.mapped();
  has_news_ = owes_update_ = true;
}

void MessageChannel::on_sent(std::size_t slot) {
  const std::lock_guard lock(mutex_);
  is_sending_[slot] = false;
}

void MessageChannel::on_broken(std::string_view reason) {
  const std::lock_guard lock(mutex_);
  set_problem(reason);
}

void MessageChannel::request_probe() {
  const std::lock_guard lock(mutex_);
  owes_update_ = true;
}

void MessageChannel::resume() {
  std::unique_lock lock(mutex_);
  send_update();
  const bool can_write = has_free_slot() && !owes_update_ && written_ - peer_consumed_ < window;
  if (can_write && std::exchange(is_writer_blocked_, false)) has_news_ = true;
  if (!std::exchange(has_news_, false) || is_closing_) return;
  lock.unlock();
  wake_();
}

MutableBytes MessageChannel::next_slot() const noexcept {
  return {slots_.memory + next_slot_ * slots_.bytes_each, slots_.bytes_each};
}

bool MessageChannel::send_next_slot(std::size_t payload_bytes) {
  const Header header{.token = *peer_token_,
                      .position = written_,
                      .payload_bytes = payload_bytes,
                      .received = received_,
                      .consumed = consumed_};
  std::memcpy(next_slot().data(), &header, sizeof header);
  try {
    if (!link_->send(next_slot_, sizeof header + payload_bytes)) return false;
  } catch (const std::exception& error) {
    set_problem(error.what());
    return false;
  }
  is_sending_[next_slot_] = true;
  next_slot_ = (next_slot_ + 1) % slots_.count;
  written_ += payload_bytes;
  reported_consumed_ = consumed_;
  owes_update_ = false;
  return true;
}

void MessageChannel::send_update() {
  if (owes_update_ && has_free_slot() && problem_.empty() && !is_closing_) send_next_slot(0);
}

void MessageChannel::set_problem(std::string_view reason) {
  if (problem_.empty()) problem_ = reason;
  has_news_ = true;
}

void MessageChannel::throw_if_broken() const {
  if (!problem_.empty()) throw Error(ErrorCode::peer_lost, problem_);
}

}  // namespace collectives::detail
