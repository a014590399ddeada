#include "backends/cpu/matcher.h"

#include "backends/cpu/agreement.h"
#include "base/wait.h"
#include "channels/multiplexer.h"
#include "channels/tuning.h"

namespace collectives::detail {
namespace {

/// What unmatched messages from one peer may take before it is asked to hold further ones back.
constexpr std::size_t most_early_bytes = 4 * mib;
/// What a rank may send before it looks for such a request.
constexpr std::size_t most_unread_bytes = most_early_bytes / 4;

std::size_t cost_of(const Frame& frame) { return frame.length + cache_line; }

/// Returns whether that was the last of it.
bool advance(Request& request, std::size_t bytes) {
  request.progress->add_moved(bytes);
  return (request.moved += bytes) == request.bytes.size();
}

Frame announcement(const Request& send, Frame::Kind kind) {
  return {.count = send.call.count, .id = send.id, .tag = send.tag(), .kind = kind, .type = send.call.type};
}

}  // namespace

Matcher::Matcher(Team& team, int peer, std::unique_ptr<Pipe> pipe, std::vector<Request*>& from_any,
                 std::vector<Request*>& finished, std::pmr::memory_resource& pool)
    : team_(team),
      peer_(peer),
      pipe_(std::move(pipe)),
      stream_(pipe_ ? pipe_->data_stream() : nullptr),
      from_any_(from_any),
      finished_(finished),
      posted_(pool),
      offered_(pool),
      to_write_(&pool),
      streaming_(&pool),
      receiving_(&pool),
      early_(pool) {}

bool Matcher::try_directly(const Transfer& transfer) {
  const Bytes bytes = bytes_of(transfer.buffer());
  // A network may take half a frame, which only a queued request could finish.
  if (!pipe_ || stream_ != nullptr || notice_ || asked_to_pause_ || bytes.size() > pipe_->max_payload())
    return false;
  const Frame frame{.count = transfer.buffer().count(),
                    .tag = transfer.tag(),
                    .length = static_cast<std::uint32_t>(bytes.size()),
                    .type = static_cast<std::uint8_t>(transfer.buffer().type())};
  if (transfer.is_send()) {
    if (paused_ || sent_without_reading_ > most_unread_bytes || !pipe_->try_write(frame, bytes)) return false;
    sent_without_reading_ += cost_of(frame);
    return true;
  }
  for (Backoff backoff(team_.cores()); early_.empty();) {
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

bool Matcher::try_to_add(Request& receive) {
  if (pipe_ ? early_.find(receive.tag()) == nullptr : offered_.find(receive.tag()) == nullptr) return false;
  claim(receive);
  add(receive);
  return true;
}

void Matcher::claim(Request& receive) const {
  receive.call.detail = receive.progress->peer = peer_;
  receive.on_match(peer_);
}

Request* Matcher::take_receive(int tag) {
  if (const auto any = std::ranges::find(from_any_, tag, &Request::tag); any != from_any_.end()) {
    Request* const receive = *any;
    if (Request* const* named = posted_.find(tag); named == nullptr || receive->number < (*named)->number) {
      from_any_.erase(any);
      claim(*receive);
      ++pending_;
      return receive;
    }
  }
  return posted_.take(tag).value_or(nullptr);
}

void Matcher::add_to_self(Request& request) {
  Request* const other =
      request.is_send() ? take_receive(request.tag()) : offered_.take(request.tag()).value_or(nullptr);
  if (other == nullptr) return (request.is_send() ? offered_ : posted_).push(request.tag(), &request);
  Request& send = request.is_send() ? request : *other;
  match(request.is_send() ? *other : request, announcement(send, Frame::Kind::eager), send.bytes);
  if (team_.failed()) return offered_.push(send.tag(), &send);
  finish(send);
}

bool Matcher::step() {
  if (!pipe_ || !breakage_.empty()) return false;
  bool moved = false;
  try {
    moved |= write();
    moved |= read_data();
    try {
      moved |= read();
    } catch (const BrokenChannel&) {
      // Since those two looked, the peer may have finished the transfers and left. If a request still needs
      // the peer after that, a later step meets the same error.
      if (!write() && !read_data()) throw;
      moved = true;
    }
  } catch (const std::exception&) {
    note_error();
  }
  return moved;
}

void Matcher::prepare_to_sleep() {
  try {
    if (pipe_ && breakage_.empty()) pipe_->prepare_to_sleep();
  } catch (const std::exception&) {
    note_error();
  }
}

void Matcher::note_error() {
  try {
    throw;
  } catch (const BrokenChannel& broken) {
    breakage_ = broken.what();
    team_.note_broken_link(peer_);
  } catch (const std::exception& error) {
    team_.fail(team_.own_failure(ErrorCode::system, fmt::format("failed: {}", error.what())));
  }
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
  try {
    if (notice_ && pipe_->try_write(*notice_, {})) notice_.reset();
  } catch (const BrokenChannel&) {
    notice_.reset();  // what the peer sent before it went is still there to be read
  }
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
  if (paused_ || request.bytes.size() > pipe_->max_payload())
    return announcement(request, Frame::Kind::offer);
  Frame frame = announcement(request, Frame::Kind::eager);
  frame.length = static_cast<std::uint32_t>(request.bytes.size());
  return frame;
}

// One piece at a time, so that the other direction gets its turn.
bool Matcher::write_data() {
  if (streaming_.empty()) return false;
  Request& send = *streaming_.front();
  Bytes piece = Bytes(send.bytes).subspan(send.moved);
  if (stream_ == nullptr) {
    piece = slice(piece, 0, std::min(pipe_->max_payload() / 2, shm_handover_bytes(send.bytes.size())));
    if (!pipe_->try_write({.length = static_cast<std::uint32_t>(piece.size()), .kind = Frame::Kind::data},
                          piece))
      return false;
  } else if (!piece.empty()) {
    piece = piece.first(stream_->write(piece));
  }
  if (!advance(send, piece.size()) || (stream_ != nullptr && !stream_->has_delivered()))
    return !piece.empty();
  streaming_.pop_front();
  finish(send);
  return true;
}

bool Matcher::read_data() {
  if (stream_ == nullptr || receiving_.empty()) return false;
  Request& receive = *receiving_.front();
  const std::size_t bytes = stream_->read(receive.bytes.subspan(receive.moved));
  if (advance(receive, bytes)) {
    receiving_.pop_front();
    finish(receive);
  }
  return bytes != 0;
}

// It reads only while a request needs something, so messages that nobody wants yet hold back their
// sender instead of piling up here. A blocked write counts: the peer may be blocked the same way.
bool Matcher::read() {
  if (posted_.empty() && from_any_.empty() && offered_.empty() &&
      (stream_ != nullptr || receiving_.empty()) && to_write_.empty())
    return false;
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
  if (frame.kind == Frame::Kind::accept) {
    const std::optional<Request*> send = offered_.take(frame.id);
    if (!send) throw BrokenChannel("the peer accepted what was not offered");
    return start_moving(**send);
  }
  if (frame.kind == Frame::Kind::data && stream_ == nullptr) {
    Request& receive = *receiving_.front();
    copy_bytes(receive.bytes.data() + receive.moved, payload);
    if (!advance(receive, payload.size())) return;
    receiving_.pop_front();
    return finish(receive);
  }
  const std::size_t element = size_of(static_cast<DataType>(frame.type));
  const bool is_whole =
      element != 0 && frame.count <= payload.size() && frame.count * element == payload.size();
  if (frame.kind != Frame::Kind::offer && (frame.kind != Frame::Kind::eager || !is_whole))
    throw BrokenChannel("a message is malformed");
  if (Request* receive = take_receive(frame.tag)) return match(*receive, frame, payload);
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
  (request.is_send() ? streaming_ : receiving_).push_back(&request);
}

void Matcher::finish(Request& request) {
  --pending_;
  finished_.push_back(&request);
}

void Matcher::fail_all() {
  if (pipe_) pipe_->let_go();
  const auto fail = [this](Request* request) {
    request->failed = true;
    finish(*request);
  };
  for (KeyedQueue<Request*>* queue : {&posted_, &offered_}) {
    while (!queue->empty()) fail(queue->take(queue->any().first).value());
  }
  for (Queue* queue : {&to_write_, &streaming_, &receiving_}) {
    std::ranges::for_each(*queue, fail);
    queue->clear();
  }
}

const Request* Matcher::sample() const noexcept {
  for (const KeyedQueue<Request*>* queue : {&posted_, &offered_}) {
    if (!queue->empty()) return queue->any().second;
  }
  for (const Queue* queue : {&to_write_, &streaming_, &receiving_}) {
    if (!queue->empty()) return queue->front();
  }
  return nullptr;
}

std::ptrdiff_t Matcher::surplus_of_sends(int tag, std::ptrdiff_t limit) {
  return offered_.count(tag, limit) - posted_.count(tag, limit) -
         std::ranges::count(from_any_, tag, &Request::tag);
}

}  // namespace collectives::detail
