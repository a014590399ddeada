#include "channels/lane_pipe.h"

#include "channels/tuning.h"

namespace collectives::detail {
namespace {

class LanePipe final : public Pipe, private DataStream {
 public:
  LanePipe(const TeamLanes& lanes, int peer, Doorbell& doorbell)
      : frames_(lanes.make(peer, TeamLanes::Use::transfer_frames, doorbell)),
        data_(lanes.make(peer, TeamLanes::Use::transfer_data, doorbell)) {}

  std::size_t max_payload() const noexcept override { return eager_bytes; }

  bool try_write(const Frame& frame, Bytes payload) override {
    if (written_ == 0) outgoing_ = frame;
    const Bytes header = std::as_bytes(std::span(&outgoing_, 1));
    if (written_ < header.size() + payload.size()) {
      written_ += frames_.write(std::array{slice(header, written_, SIZE_MAX),
                                           payload.subspan(written_ - std::min(written_, header.size()))});
    }
    if (written_ < header.size() + payload.size()) return false;
    if (frame.kind != Frame::Kind::eager) {
      // It ends no request, and its answer can come before the channel reports it as sent.
      frames_.let_go();
    } else if (!frames_.has_sent()) {
      return false;
    }
    written_ = 0;
    return true;
  }

  std::optional<Arrival> peek() override {
    if (!fill(sizeof(Frame))) return std::nullopt;
    Frame frame;
    std::memcpy(static_cast<void*>(&frame), incoming_.data(), sizeof frame);
    if (frame.length > max_payload()) throw BrokenChannel("a message is too long");
    if (!fill(sizeof frame + frame.length)) return std::nullopt;
    return Arrival{frame, Bytes(incoming_).subspan(sizeof frame, frame.length)};
  }

  void pop() override { received_ = 0; }

  DataStream* data_stream() noexcept override { return this; }
  void prepare_to_sleep() override { frames_.prepare_to_sleep(); }  // both lanes are on one channel
  void let_go() override {
    frames_.let_go();
    data_.let_go();
  }

 private:
  std::size_t write(Bytes bytes) override { return data_.write({&bytes, 1}); }
  bool has_delivered() override { return data_.has_delivered(); }
  std::size_t read(MutableBytes into) override { return data_.read(into); }

  bool fill(std::size_t bytes) {
    if (incoming_.size() < bytes) incoming_.resize(bytes);
    if (received_ < bytes)
      received_ += frames_.read(std::span(incoming_).subspan(received_, bytes - received_));
    return received_ >= bytes;
  }

  Lane frames_;
  Lane data_;
  Frame outgoing_;
  std::size_t written_ = 0;
  std::vector<std::byte> incoming_;
  std::size_t received_ = 0;
};

}  // namespace

std::unique_ptr<Pipe> make_lane_pipe(const TeamLanes& lanes, int peer, Doorbell& doorbell) {
  return std::make_unique<LanePipe>(lanes, peer, doorbell);
}

}  // namespace collectives::detail
