#include "channels/shm/shm_pipe.h"

#include "channels/shm/shared_copy.h"

namespace collectives::detail {
namespace {

/// One writer and one reader. The writer publishes a cell by storing its number with release order, and
/// the reader gives cells and data back likewise.
struct Ring {
  struct Cell {
    std::atomic<std::uint64_t> number;  // from 1
    Frame frame;
    std::array<std::byte, 32> payload;  // a longer one lies in the data that follows the ring
  };

  std::atomic<std::uint64_t> cells_read;
  std::atomic<std::uint64_t> data_read;
  alignas(2 * cache_line) std::array<Cell, 16> cells;

  std::byte* data() noexcept { return reinterpret_cast<std::byte*>(this + 1); }
};
static_assert(sizeof(Ring) == Segment::ring_header_bytes && sizeof(Ring::Cell) == cache_line);

/// How many cells and bytes one end has gone through. Both ends place each payload the same way.
struct Position {
  std::uint64_t cells = 0;
  std::uint64_t data = 0;
};

class ShmPipe final : public Pipe {
 public:
  ShmPipe(const Segment& segment, int peer)
      : out_(*reinterpret_cast<Ring*>(segment.ring(segment.roster().rank, peer))),
        in_(*reinterpret_cast<Ring*>(segment.ring(peer, segment.roster().rank))),
        capacity_(shm_ring_bytes(segment.roster().size)),
        doorbell_(segment.doorbell(peer)) {}

  std::size_t max_payload() const noexcept override { return capacity_ / 4; }

  bool try_write(const Frame& frame, Bytes payload) override {
    Position next = written_;
    Ring::Cell& cell = cell_at(out_, next);
    std::byte* place = advance(out_, next, payload.size());
    const auto fits = [&] {
      return next.cells - freed_.cells <= out_.cells.size() && next.data - freed_.data <= capacity_;
    };
    if (!fits()) {
      freed_ = {out_.cells_read.load(std::memory_order_acquire),
                out_.data_read.load(std::memory_order_acquire)};
      if (!fits()) return false;
    }
    copy_to_shared(place, payload);
    cell.frame = frame;
    cell.number.store(next.cells, std::memory_order_release);
    written_ = next;
    doorbell_.ring();
    return true;
  }

  std::optional<Arrival> peek() override {
    const Ring::Cell& cell = cell_at(in_, read_);
    // Asking for the start of the payload beside the cell saves a short message one trip between cores.
    const std::byte* likely_payload = in_.data() + read_.data % capacity_;
    for (std::size_t line = 0; line < 2; ++line) __builtin_prefetch(likely_payload + line * cache_line);
    if (cell.number.load(std::memory_order_acquire) != read_.cells + 1) return std::nullopt;
    peeked_ = read_;
    payload_ = {advance(in_, peeked_, cell.frame.length), cell.frame.length};
    return Arrival{cell.frame, payload_};
  }

  void pop() override {
    give_back_lines(payload_);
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
  std::byte* advance(Ring& ring, Position& position, std::size_t length) const {
    Ring::Cell& cell = cell_at(ring, position);
    ++position.cells;
    if (length <= cell.payload.size()) return cell.payload.data();
    std::size_t offset = position.data % capacity_;
    if (offset + length > capacity_) position.data += capacity_ - std::exchange(offset, 0);
    position.data += round_up(length, cache_line);
    return ring.data() + offset;
  }

  Ring& out_;
  Ring& in_;
  std::size_t capacity_;
  Doorbell& doorbell_;  // the peer's
  Position written_;
  Position freed_;  // as last seen, so that the reader's cache line is fetched only when the ring seems full
  Position read_;
  Position peeked_;
  Bytes payload_;  // of the frame that was peeked at
};

}  // namespace

std::unique_ptr<Pipe> make_shm_pipe(const Segment& segment, int peer) {
  return std::make_unique<ShmPipe>(segment, peer);
}

}  // namespace collectives::detail
