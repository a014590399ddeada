#include "backends/cpu/matcher.h"

#include "backends/cpu/agreement.h"
#include "base/wait.h"
#include "channels/tuning.h"

namespace collectives::detail {
namespace {

/// What unmatched messages from one peer may take before it is asked to hold further ones back.
constexpr std::size_t most_early_bytes = 4 * mib;
/// What a rank may send before it looks for such a request.
constexpr std::size_t most_unread_bytes = most_early_bytes / 4;

std::size_t cost_of(const Frame& frame) { return frame.length + cache_line; }

void advance(Request& request, std::size_t bytes) {
  request.moved.store(request.moved.load(std::memory_order_relaxed) + bytes, std::memory_order_relaxed);
  request.progress->add_moved(bytes);
}

bool has_moved_all(const Request& request) {
  return request.moved.load(std::memory_order_acquire) == request.bytes.size();
}

Frame announcement(const Request& send, Frame::Kind kind) {
  return {.count = send.call.count, .id = send.id, .tag = send.tag(), .kind = kind, .type = send.call.type};
}

}  // namespace

Matcher::Matcher(Team& team, int peer, std::unique_ptr<Pipe> pipe, std::unique_ptr<Courier> courier,
                 std::vector<Request*>& finished, std::pmr::memory_resource& pool)
    : team_(team),
      peer_(peer),
      pipe_(std::move(pipe)),
      courier_(std::move(courier)),
      finished_(finished),
      posted_(pool),
      offered_(pool),
      to_write_(&pool),
      streaming_(&pool),
      receiving_(&pool),
      couriered_(&pool),
      early_(pool) {}

bool Matcher::try_directly(const Transfer& transfer) {
  const Bytes bytes = bytes_of(transfer.buffer());
  // A socket may take half a frame, which only a queued request could finish.
  if (!pipe_ || courier_ || notice_ || asked_to_pause_ || bytes.size() > pipe_->max_payload()) return false;
  const Frame frame{.count = transfer.buffer().count(),
                    .tag = transfer.tag(),
                    .length = static_cast<std::uint32_t>(bytes.size()),
                    .type = static_cast<std::uint8_t>(transfer.buffer().type())};
  if (transfer.is_send()) {
    if (paused_ || sent_without_reading_ > most_unread_bytes || !pipe_->try_write(frame, bytes)) return false;
    sent_without_reading_ += cost_of(frame);
    return true;
  }
  for (Backoff backoff(team_.crowded()); early_.empty();) {
    if (const auto arrival = pipe_->peek()) {
      const Frame& sent = arrival->frame;
      if (sent.kind != frame.kind || sent.tag != frame.tag || sent.count != frame.count ||
          sent.type != frame.type)
        break;
      copy_bytes(const_cast<std::byte*>(bytes.data()), arrival->payload);
      pipe_->pop();
      return true;
    }
    if (!backoff.pause()) break;
  }
  return false;
}

void Matcher::add(Request& request) {
  ++pending_;
  if (!pipe_) return add_to_self(request);
  if (request.is_send()) {
    request.id = next_id_++;
    return to_write_.push_back(&request);
  }
  const std::optional<Early> early = early_.take(request.tag());
  if (!early) return posted_.push(request.tag(), &request);
  match(request, early->frame, early->payload);
  early_bytes_ -= cost_of(early->frame);
}

void Matcher::add_to_self(Request& request) {
  const std::optional<Request*> other = (request.is_send() ? posted_ : offered_).take(request.tag());
  if (!other) return (request.is_send() ? offered_ : posted_).push(request.tag(), &request);
  Request& send = request.is_send() ? request : **other;
  match(request.is_send() ? **other : request, announcement(send, Frame::Kind::eager), send.bytes);
  if (team_.failed()) return offered_.push(send.tag(), &send);
  finish(send);
}

bool Matcher::step() {
  bool moved = false;
  for (; !couriered_.empty() && has_moved_all(*couriered_.front()); couriered_.pop_front()) {
    --couriered_.front()->progress->with_courier;
    finish(*couriered_.front());
    moved = true;
  }
  if (!pipe_ || !breakage_.empty()) return moved;
  try {
    if (!couriered_.empty()) courier_->check();
    moved |= write();
    moved |= read();
  } catch (const std::exception& error) {
    breakage_ = error.what();
    team_.note_broken_link(peer_);
  }
  return moved;
}

bool Matcher::write() {
  bool moved = false;
  while (write_notice() && !to_write_.empty() && write_announcement()) moved = true;
  return write_data() || moved;
}

/// Returns whether the pipe is free for other frames.
bool Matcher::write_notice() {
  const bool should_pause = early_bytes_ > (asked_to_pause_ ? most_early_bytes / 2 : most_early_bytes);
  if (!notice_ && !announcement_ && should_pause != asked_to_pause_) {
    notice_ = {.kind = should_pause ? Frame::Kind::pause : Frame::Kind::resume};
    asked_to_pause_ = should_pause;
  }
  if (notice_ && pipe_->try_write(*notice_, {})) notice_.reset();
  return !notice_;
}

bool Matcher::write_announcement() {
  Request& request = *to_write_.front();
  if (!announcement_) {
    // A rank that only sends would otherwise never see a pause.
    if (sent_without_reading_ > most_unread_bytes) {
      for (int frames = 64; frames > 0 && !team_.failed() && read();) --frames;
      sent_without_reading_ = 0;
    }
    announcement_ = next_frame_of(request);
  }
  const Frame frame = *announcement_;
  if (!pipe_->try_write(frame, request.bytes.first(frame.length))) return false;
  announcement_.reset();
  to_write_.pop_front();
  sent_without_reading_ += cost_of(frame);
  if (frame.kind == Frame::Kind::offer) {
    offered_.push(request.id, &request);
  } else if (frame.kind == Frame::Kind::accept) {
    start_moving(request);
  } else {
    finish(request);
  }
  return true;
}

Frame Matcher::next_frame_of(const Request& request) const {
  if (!request.is_send()) return announcement(request, Frame::Kind::accept);
  if (!request.accepted && (paused_ || request.bytes.size() > pipe_->max_payload()))
    return announcement(request, Frame::Kind::offer);
  Frame frame = announcement(request, request.accepted ? Frame::Kind::data : Frame::Kind::eager);
  frame.length = static_cast<std::uint32_t>(request.bytes.size());
  return frame;
}

bool Matcher::write_data() {
  if (streaming_.empty()) return false;
  // One piece at a time, so that the other direction gets its turn.
  Request& send = *streaming_.front();
  const std::size_t offset = send.moved.load(std::memory_order_relaxed);
  const Bytes piece = slice(send.bytes, offset, pipe_->max_payload());
  if (!pipe_->try_write({.length = static_cast<std::uint32_t>(piece.size()), .kind = Frame::Kind::data},
                        piece)) {
    return false;
  }
  advance(send, piece.size());
  if (has_moved_all(send)) {
    streaming_.pop_front();
    finish(send);
  }
  return true;
}

// It reads only while a request needs something, so messages that nobody wants yet hold back their
// sender instead of piling up here. A blocked write counts: the peer may be blocked the same way.
bool Matcher::read() {
  if (posted_.empty() && offered_.empty() && receiving_.empty() && to_write_.empty()) return false;
  const auto arrival = pipe_->peek();
  if (!arrival) return false;
  take(arrival->frame, arrival->payload);
  pipe_->pop();
  return true;
}

void Matcher::take(const Frame& frame, Bytes payload) {
  if (frame.kind == Frame::Kind::pause || frame.kind == Frame::Kind::resume) {
    paused_ = frame.kind == Frame::Kind::pause;
    return;
  }
  if (frame.kind == Frame::Kind::accept) return start_moving(*offered_.take(frame.id).value());
  if (frame.kind == Frame::Kind::data) {
    Request& receive = *receiving_.front();
    copy_bytes(receive.bytes.data() + receive.moved.load(std::memory_order_relaxed), payload);
    advance(receive, payload.size());
    if (!has_moved_all(receive)) return;
    receiving_.pop_front();
    return finish(receive);
  }
  if (const auto receive = posted_.take(frame.tag)) return match(**receive, frame, payload);
  early_bytes_ += cost_of(frame);
  early_.push(frame.tag, {frame, {payload.begin(), payload.end()}});
}

void Matcher::match(Request& receive, const Frame& frame, Bytes payload) {
  if (frame.count != receive.call.count || frame.type != receive.call.type) {
    const Signature send{.sequence = receive.call.sequence,
                         .count = frame.count,
                         .detail = team_.rank(),
                         .kind = OpKind::send,
                         .type = frame.type};
    posted_.push(receive.tag(), &receive);  // for fail_all()
    return team_.fail(transfer_mismatch(team_, peer_, send, receive.call));
  }
  if (frame.kind == Frame::Kind::offer) {
    receive.id = frame.id;
    return to_write_.push_back(&receive);
  }
  copy_bytes(receive.bytes.data(), payload);
  finish(receive);
}

void Matcher::start_moving(Request& request) {
  if (request.bytes.empty()) return finish(request);
  if (!courier_) return (request.is_send() ? streaming_ : receiving_).push_back(&request);
  // Small messages come as offers during a pause. Gloo searches a list of all that it has in flight for each
  // message, so a flood of them stays on the pipe.
  if (request.bytes.size() <= pipe_->max_payload()) {
    request.accepted = request.is_send();
    return (request.is_send() ? to_write_ : receiving_).push_back(&request);
  }
  couriered_.push_back(&request);
  ++request.progress->with_courier;
  courier_->start({request.id, request.is_send(), request.bytes, &request.moved});
}

void Matcher::finish(Request& request) {
  --pending_;
  finished_.push_back(&request);
}

void Matcher::fail_all() {
  if (courier_) courier_->cancel();
  const auto fail = [this](Request* request) {
    request->failed = true;
    finish(*request);
  };
  for (KeyedQueue<Request*>* queue : {&posted_, &offered_}) {
    while (!queue->empty()) fail(queue->take(queue->any().first).value());
  }
  for (Queue* queue : {&to_write_, &streaming_, &receiving_, &couriered_}) {
    std::ranges::for_each(*queue, fail);
    queue->clear();
  }
}

const Request* Matcher::sample() const noexcept {
  for (const KeyedQueue<Request*>* queue : {&posted_, &offered_}) {
    if (!queue->empty()) return queue->any().second;
  }
  for (const Queue* queue : {&to_write_, &streaming_, &receiving_, &couriered_}) {
    if (!queue->empty()) return queue->front();
  }
  return nullptr;
}

std::size_t Matcher::moved_for(const Progress& progress) const noexcept {
  return progress.moved.load(std::memory_order_relaxed) +
         (progress.with_courier != 0 ? courier_->moved() : 0);
}

pollfd Matcher::interest() const noexcept {
  const bool needs_pipe = pipe_ && breakage_.empty() && pending_ > couriered_.size();
  return needs_pipe ? pipe_->interest() : pollfd{.fd = -1, .events = 0, .revents = 0};
}

std::ptrdiff_t Matcher::surplus_of_sends(int tag, std::ptrdiff_t limit) {
  return offered_.count(tag, limit) - posted_.count(tag, limit);
}

}  // namespace collectives::detail
