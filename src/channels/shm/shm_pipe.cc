#include "channels/shm/shm_pipe.h"

#include <bit>
#include <limits>

#include "channels/shm/shared_copy.h"

namespace collectives::detail {
namespace {

/// One writer and one reader. The writer publishes a cell by storing its number with release order, and
/// the reader gives cells and data back likewise.
struct Ring {
  struct Cell {
    std::atomic<std::uint64_t> number;  // from 1
    Frame frame;
    std::array<std::byte, 32> payload;  // a longer one lies behind the ring, or in ReplyBlocks
  };

  std::atomic<std::uint64_t> cells_read;
  std::atomic<std::uint64_t> data_read;
  Handover handover;
  alignas(2 * cache_line) std::array<Cell, 16> cells;

  std::byte* data() noexcept { return reinterpret_cast<std::byte*>(this + 1); }
};
static_assert(sizeof(Ring) == Segment::ring_header_bytes && sizeof(Ring::Cell) == cache_line);

/// How many cells and bytes one end has gone through. Both ends place each payload the same way.
struct Position {
  std::uint64_t cells = 0;
  std::uint64_t data = 0;
};

/// Blocks that the two directions share. Each belongs to the end that read it last, so an answer is written
/// to cache lines that its writer holds already. On an EPYC that made round trips of 2 to 128 KiB 1.3 to 1.5
/// times as fast. A stream that goes one way soon has none left, and uses the ring.
class ReplyBlocks {
 public:
  /// A bit for each block. Those of one payload are adjacent.
  using Mask = std::uint16_t;

  ReplyBlocks(MutableBytes memory, bool starts_with_all)
      : start_(memory.data()),
        block_bytes_(round_down(memory.size() / count, cache_line)),
        held_(starts_with_all ? std::numeric_limits<Mask>::max() : 0) {}

  /// Zero unless this end's first blocks have room for that many bytes.
  Mask find(std::size_t bytes) const {
    const auto needed = static_cast<int>((bytes + block_bytes_ - 1) / block_bytes_);
    const int first = std::countr_zero(held_);
    return std::countr_one(static_cast<Mask>(held_ >> first)) < needed
               ? 0
               : static_cast<Mask>(((1 << needed) - 1) << first);
  }
  std::byte* start_of(Mask blocks) const { return start_ + std::countr_zero(blocks) * block_bytes_; }
  Mask peers() const { return static_cast<Mask>(~held_); }
  /// The blocks go to the other end, or come from it.
  void pass(Mask blocks) { held_ ^= blocks; }

 private:
  static constexpr std::size_t count = std::numeric_limits<Mask>::digits;

  std::byte* start_;
  std::size_t block_bytes_;
  Mask held_;
};

class ShmPipe final : public Pipe {
 public:
  ShmPipe(const Segment& segment, int peer)
      : out_(*reinterpret_cast<Ring*>(segment.ring(segment.roster().rank, peer))),
        in_(*reinterpret_cast<Ring*>(segment.ring(peer, segment.roster().rank))),
        capacity_(shm_ring_bytes(segment.roster().size)),
        doorbell_(segment.signals(peer).transfers),
        replies_({segment.reply_blocks(segment.roster().rank, peer), capacity_},
                 segment.roster().rank < peer) {}

  std::size_t max_payload() const noexcept override { return capacity_ / 4; }

  bool try_write(const Frame& frame, Bytes payload) override {
    Position next = written_;
    Ring::Cell& cell = cell_at(out_, next);
    // Between distant cores, a long message is faster through memory.
    const bool may_reply = payload.size() > cell.payload.size() &&
                           (frame.kind != Frame::Kind::data || !out_.handover.goes_through_memory());
    const ReplyBlocks::Mask blocks = may_reply ? replies_.find(payload.size()) : 0;
    std::byte* place = advance(out_, next, payload.size(), blocks);
    const auto fits = [&] {
      return next.cells - freed_.cells <= out_.cells.size() && next.data - freed_.data <= capacity_;
    };
    if (!fits()) {
      freed_ = {out_.cells_read.load(std::memory_order_acquire),
                out_.data_read.load(std::memory_order_acquire)};
      if (!fits()) return false;
    }
    blocks != 0 ? copy_to_shared(place, payload) : out_.handover.write(place, payload);
    replies_.pass(blocks);
    cell.frame = frame;
    cell.frame.reply_blocks = blocks;
    cell.number.store(next.cells, std::memory_order_release);
    written_ = next;
    doorbell_.ring();
    return true;
  }

  std::optional<Arrival> peek() override {
    const Ring::Cell& cell = cell_at(in_, read_);
    // Asking for the start of the payload beside the cell saves a short message one trip between cores.
    const std::byte* likely_payload =
        replies_.peers() != 0 ? replies_.start_of(replies_.peers()) : in_.data() + read_.data % capacity_;
    for (std::size_t line = 0; line < 2; ++line) __builtin_prefetch(likely_payload + line * cache_line);
    if (cell.number.load(std::memory_order_acquire) != read_.cells + 1) return std::nullopt;
    peeked_ = read_;
    blocks_ = cell.frame.reply_blocks;
    payload_ = {advance(in_, peeked_, cell.frame.length, blocks_), cell.frame.length};
    return Arrival{cell.frame, payload_};
  }

  void pop() override {
    blocks_ != 0 ? replies_.pass(blocks_) : in_.handover.give_back(payload_);
    read_ = peeked_;
    in_.data_read.store(read_.data, std::memory_order_release);
    in_.cells_read.store(read_.cells, std::memory_order_release);
    doorbell_.ring();
  }

 private:
  static Ring::Cell& cell_at(Ring& ring, const Position& position) {
    return ring.cells[position.cells % ring.cells.size()];
  }

  /// Steps over one frame, and returns where its payload lies. A payload never wraps around.
  std::byte* advance(Ring& ring, Position& position, std::size_t length, ReplyBlocks::Mask blocks) const {
    Ring::Cell& cell = cell_at(ring, position);
    ++position.cells;
    if (length <= cell.payload.size()) return cell.payload.data();
    if (blocks != 0) return replies_.start_of(blocks);
    std::size_t offset = position.data % capacity_;
    if (offset + length > capacity_) position.data += capacity_ - std::exchange(offset, 0);
    position.data += round_up(length, cache_line);
    return ring.data() + offset;
  }

  Ring& out_;
  Ring& in_;
  std::size_t capacity_;
  Doorbell& doorbell_;  // the peer's
  ReplyBlocks replies_;
  Position written_;
  Position freed_;  // as last seen, so that the reader's cache line is fetched only when the ring seems full
  Position read_;
  Position peeked_;
  // Of the frame that was peeked at.
  Bytes payload_;
  ReplyBlocks::Mask blocks_ = 0;
};

}  // namespace

std::unique_ptr<Pipe> make_shm_pipe(const Segment& segment, int peer) {
  return std::make_unique<ShmPipe>(segment, peer);
}

}  // namespace collectives::detail
