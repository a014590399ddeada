#include "channels/multiplexer.h"

#include "base/errors.h"

namespace collectives::detail {
namespace {

/// A message that fits comes with its header in one read. For 32 and 64 KiB on loopback, the second copy was
/// 2 to 7% cheaper than a second read.
constexpr std::size_t staging_bytes = 72 * kib;
/// Of a longer message, no more than this is copied twice.
constexpr std::size_t first_read_bytes = 8 * kib;

std::exception_ptr current_breakage() {
  return std::make_exception_ptr(BrokenChannel(message_of(std::current_exception())));
}

}  // namespace

Multiplexer::Multiplexer(std::function<bool(LaneId)> is_open, std::function<void()> wake)
    : is_open_(std::move(is_open)),
      wake_(std::move(wake)),
      staging_(std::make_unique_for_overwrite<std::byte[]>(staging_bytes)) {}

void Multiplexer::attach(std::unique_ptr<Channel> channel) {
  const std::lock_guard lock(mutex_);
  if (read_error_) return;
  channel_ = std::move(channel);
  push();
  wake_();
}

void Multiplexer::fail(const std::exception_ptr& error) {
  const std::lock_guard lock(mutex_);
  if (read_error_) return;
  read_error_ = error;
  stop_writing(error);
}

bool Multiplexer::is_connecting() {
  const std::lock_guard lock(mutex_);
  return !channel_ && !read_error_;
}

std::size_t Multiplexer::write(LaneId id, std::span<const Bytes> parts) {
  const std::lock_guard lock(mutex_);
  was_used_ = true;
  Lane& lane = lanes_[id];
  const auto must_wait = [&] { return lane.last_frame > written_ || awaited_flush_ > flushed_; };
  if (must_wait()) push();
  if (lane.credit == 0) pull(nullptr, {});
  if (write_error_) std::rethrow_exception(write_error_);
  if (must_wait() || lane.credit == 0) return 0;

  Outgoing& frame = queue_.emplace_back();
  const std::size_t room = std::min(lane.credit, longest_frame);
  std::size_t length = 0;
  for (std::size_t index = 0; index < std::min(parts.size(), most_parts); ++index)
    length += (frame.parts[index] = slice(parts[index], 0, room - length)).size();
  lane.credit -= length;
  // Credit comes only on request, so that nothing is sent to a rank that has finished and may be gone.
  const bool asks = lane.credit < window / 2 && !std::exchange(lane.has_asked, true);
  frame.header = {id, static_cast<std::uint32_t>(length), asks ? wants_credit : 0};
  lane.last_frame = ++queued_;
  push();
  return length;
}

void Multiplexer::push() {
  if (!channel_ || write_error_ || flushed_ == queued_) return;
  const std::uint64_t before = written_ + flushed_;
  try {
    while (true) {
      if (flushed_ < written_ && channel_->flush()) flushed_ = written_;
      if (queue_.empty()) break;
      Outgoing& frame = queue_.front();
      std::array<Bytes, most_parts + 1> rest;
      std::size_t count = 0;
      std::size_t skipped = frame.sent;
      const auto add = [&](Bytes part) {
        if (skipped < part.size()) rest[count++] = part.subspan(skipped);
        skipped -= std::min(skipped, part.size());
      };
      add(std::as_bytes(std::span(&frame.header, 1)));
      std::ranges::for_each(frame.parts, add);
      const std::size_t taken = channel_->write(std::span(rest).first(count));
      if (taken == 0) break;
      frame.sent += taken;
      if (frame.sent < sizeof(Header) + frame.header.length) continue;
      queue_.erase(queue_.begin());
      ++written_;
    }
  } catch (const std::exception&) {
    return stop_writing(current_breakage());
  }
  if (std::exchange(was_blocked_, flushed_ < queued_) && written_ + flushed_ != before) wake_();
}

// As on a socket, what the channel took counts as sent. The peer may well have read it, and then left.
void Multiplexer::stop_writing(const std::exception_ptr& error) {
  if (!write_error_) write_error_ = error;
  queue_.clear();
  flushed_ = written_;
  wake_();
}

bool Multiplexer::has_sent(LaneId id, bool answered) {
  const std::lock_guard lock(mutex_);
  const Lane& lane = lanes_[id];
  if (lane.last_frame > flushed_) push();
  if (lane.last_frame > flushed_) {
    if (write_error_) std::rethrow_exception(write_error_);
    if (queued_ > lane.last_frame) awaited_flush_ = std::max(awaited_flush_, lane.last_frame);
    return false;
  }
  if (answered && lane.has_asked) pull(nullptr, {});
  return !answered || !lane.has_asked || read_error_;
}

void Multiplexer::let_go(LaneId id) {
  const std::lock_guard lock(mutex_);
  copy_borrowed(id);
}

void Multiplexer::copy_borrowed(LaneId id) {
  for (Outgoing& frame : queue_) {
    if (frame.header.lane != id || !frame.copy.empty()) continue;
    for (const Bytes part : frame.parts) frame.copy.insert(frame.copy.end(), part.begin(), part.end());
    frame.parts = {frame.copy};
  }
}

void Multiplexer::close(LaneId id) {
  const std::lock_guard lock(mutex_);
  copy_borrowed(id);
  const auto lane = lanes_.find(id);
  if (lane == lanes_.end()) return;
  if (incoming_lane_ == &lane->second) incoming_lane_ = nullptr;
  lanes_.erase(lane);
}

std::size_t Multiplexer::read(LaneId id, MutableBytes into) {
  const std::lock_guard lock(mutex_);
  was_used_ = true;
  Lane& lane = lanes_[id];
  push();  // the peer may be waiting for that
  const Bytes kept = slice(Bytes(lane.inbox), lane.inbox_start, into.size());
  copy_bytes(into.data(), kept);
  std::size_t filled = kept.size();
  if (lane.inbox_start += filled; filled != 0 && lane.inbox_start == lane.inbox.size()) {
    lane.inbox_start = 0;
    lane.inbox.clear();
    if (lane.inbox.capacity() > staging_bytes) lane.inbox.shrink_to_fit();
  }
  if (filled < into.size()) filled += pull(&lane, into.subspan(filled));
  if (filled == 0 && read_error_) std::rethrow_exception(read_error_);
  lane.consumed += filled;
  grant_if_due(id, lane);
  return filled;
}

void Multiplexer::grant_if_due(LaneId id, Lane& lane) {
  if (!lane.was_asked || lane.consumed < window / 4 || write_error_) return;
  queue_.push_back({.header = {.lane = id, .credit = static_cast<std::uint32_t>(lane.consumed)}});
  ++queued_;
  lane.allowance += std::exchange(lane.consumed, 0);
  lane.was_asked = false;
  push();
}

std::size_t Multiplexer::pull(Lane* wanted, MutableBytes into) {
  if (!channel_ || read_error_) return 0;
  std::size_t filled = 0;
  try {
    while ((wanted == nullptr || filled < into.size()) && parse(wanted, into.subspan(filled), filled) != 0) {
    }
  } catch (const std::exception&) {
    read_error_ = current_breakage();
    stop_writing(read_error_);
  }
  // What this has left in a buffer, here or in the channel, no longer makes the descriptor readable.
  if (std::exchange(has_news_, false)) {
    has_arrivals_.store(true, std::memory_order_relaxed);
    wake_();
  }
  return filled;
}

/// Takes one step, and returns zero if the channel is empty.
std::size_t Multiplexer::parse(Lane* wanted, MutableBytes into, std::size_t& filled) {
  if (incoming_bytes_ == 0) {
    if (staged_.size() < sizeof(Header))
      return stage(into.size() < staging_bytes ? staging_bytes : first_read_bytes) ? 1 : 0;
    Header header;
    std::memcpy(static_cast<void*>(&header), staged_.data(), sizeof header);
    staged_ = staged_.subspan(sizeof header);
    start_frame(header);
    return sizeof header;
  }
  const bool is_wanted = wanted != nullptr && incoming_lane_ == wanted;
  const std::size_t most = is_wanted ? std::min(incoming_bytes_, into.size()) : incoming_bytes_;
  std::size_t moved = std::min(most, staged_.size());
  if (moved == 0 && is_wanted && most >= first_read_bytes) {
    moved = channel_->read(into.first(most));
    has_news_ |= moved != 0;
  } else if (moved == 0) {
    return stage(is_wanted ? first_read_bytes : staging_bytes) ? 1 : 0;
  } else {
    if (is_wanted) {
      copy_bytes(into.data(), staged_.first(moved));
    } else if (Lane* const lane = incoming_lane_) {
      if (lane->inbox_start > lane->inbox.size() / 2) {
        lane->inbox.erase(
            lane->inbox.begin(),
            lane->inbox.begin() + static_cast<std::ptrdiff_t>(std::exchange(lane->inbox_start, 0)));
      }
      lane->inbox.insert(lane->inbox.end(), staged_.data(), staged_.data() + moved);
      has_news_ = true;
    }
    staged_ = staged_.subspan(moved);
  }
  incoming_bytes_ -= moved;
  if (is_wanted) filled += moved;
  return moved;
}

bool Multiplexer::stage(std::size_t bytes) {
  const std::size_t kept = staged_.size();
  if (kept != 0) std::memmove(staging_.get(), staged_.data(), kept);
  staged_ = {staging_.get(), kept};
  const std::size_t got = channel_->read({staging_.get() + kept, bytes - kept});
  staged_ = {staging_.get(), kept + got};
  has_news_ |= got != 0;
  return got != 0;
}

void Multiplexer::start_frame(const Header& header) {
  if (header.length > longest_frame) throw BrokenChannel("a frame is too long");
  incoming_bytes_ = header.length;
  incoming_lane_ = lanes_.contains(header.lane) || is_open_(header.lane) ? &lanes_[header.lane] : nullptr;
  if (incoming_lane_ == nullptr) return;
  Lane& lane = *incoming_lane_;
  if (header.length > lane.allowance) throw BrokenChannel("a frame exceeds its lane's window");
  lane.allowance -= header.length;
  if (header.credit == wants_credit) {
    lane.was_asked = true;
    grant_if_due(header.lane, lane);
  } else if (header.credit != 0) {
    if (header.credit > window - lane.credit) throw BrokenChannel("a frame grants more than a window");
    lane.credit += header.credit;
    lane.has_asked = false;
    has_news_ = true;
  }
}

Channel::Readiness Multiplexer::prepare_to_sleep() {
  const std::lock_guard lock(mutex_);
  push();
  pull(nullptr, {});
  if (!channel_ || read_error_) return {};
  try {
    return channel_->prepare_to_sleep(flushed_ < queued_ && !write_error_);
  } catch (const std::exception&) {
    read_error_ = current_breakage();
    stop_writing(read_error_);
    return {};
  }
}

void Multiplexer::tend(bool also_read) {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) return;
  push();
  if (also_read && !std::exchange(was_used_, false)) pull(nullptr, {});
  if (read_error_) channel_.reset();
}

bool Multiplexer::is_idle() {
  const std::lock_guard lock(mutex_);
  push();
  pull(nullptr, {});
  return !channel_ || write_error_ || flushed_ == queued_;
}

bool Multiplexer::is_broken() {
  const std::lock_guard lock(mutex_);
  return write_error_ != nullptr;
}

bool Multiplexer::ask_descriptor(bool (*ask)(int)) {
  const std::lock_guard lock(mutex_);
  return channel_ && !read_error_ && ask(channel_->prepare_to_sleep(false).descriptor);
}

}  // namespace collectives::detail
