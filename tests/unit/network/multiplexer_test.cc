#include "channels/multiplexer.h"

#include <gtest/gtest.h>

#include <random>

#include "base/wire.h"

namespace collectives::detail {
namespace {

/// Moves a random part of what it could, as a socket may.
class FickleChannel final : public Channel {
 public:
  FickleChannel(std::string& out, std::string& in, std::mt19937& random)
      : out_(out), in_(in), random_(random) {}

  std::string address() override { return {}; }
  void connect(std::string_view /*peer_address*/) override {}
  std::size_t write(std::span<const Bytes> parts) override {
    const std::size_t before = out_.size();
    const std::size_t end = before + some_of(capacity - before);
    for (const Bytes part : parts)
      out_.append(reinterpret_cast<const char*>(part.data()), std::min(part.size(), end - out_.size()));
    return out_.size() - before;
  }
  std::size_t read(MutableBytes into) override {
    const std::size_t bytes = in_.copy(reinterpret_cast<char*>(into.data()), some_of(into.size()));
    in_.erase(0, bytes);
    return bytes;
  }

 private:
  static constexpr std::size_t capacity = 100'000;

  std::size_t some_of(std::size_t bytes) {
    return random_() % 4 == 0 ? std::min<std::size_t>(bytes, random_() % 20) : bytes;
  }

  std::string& out_;
  std::string& in_;
  std::mt19937& random_;
};

struct Lanes : ::testing::Test {
  static constexpr Multiplexer::LaneId closed_lane = 99;

  Lanes() {
    near.attach(std::make_unique<FickleChannel>(forth, back, random));
    far.attach(std::make_unique<FickleChannel>(back, forth, random));
  }

  static std::vector<std::byte> pattern(std::size_t bytes, std::size_t key) {
    std::vector<std::byte> data(bytes);
    for (std::size_t index = 0; index < bytes; ++index)
      data[index] = static_cast<std::byte>(index % 251 + key);
    return data;
  }

  /// Returns what arrives.
  std::vector<std::byte> carry(Multiplexer::LaneId lane, Bytes rest) {
    std::vector<std::byte> received(rest.size());
    MutableBytes room = received;
    for (int steps = 0; steps < 100'000 && !(room.empty() && near.has_sent(lane, true)); ++steps) {
      rest = rest.subspan(rest.empty() ? 0 : near.write(lane, {&rest, 1}));
      near.has_sent(lane, false);
      room = room.subspan(far.read(lane, room));
      far.tend(false);
    }
    return received;
  }

  /// Returns how much was taken while the far end only kept its channel empty.
  std::size_t write_unread(Multiplexer::LaneId lane, Bytes bytes) {
    std::size_t taken = 0;
    for (int steps = 0; steps < 2000; ++steps) {
      taken += near.write(lane, std::array{bytes.subspan(taken)});
      far.prepare_to_sleep();
    }
    return taken;
  }

  std::mt19937 random{1};
  std::string forth;
  std::string back;
  Multiplexer near{[](Multiplexer::LaneId) { return true; }, [] {}};
  Multiplexer far{[](Multiplexer::LaneId id) { return id != closed_lane; }, [] {}};
};

TEST_F(Lanes, CarryTheirOwnBytesInOrderBothWaysAtOnce) {
  struct Flow {
    Multiplexer* from;
    Multiplexer* to;
    Multiplexer::LaneId lane;
    std::vector<std::byte> sent;
    std::vector<std::byte> received = std::vector<std::byte>(sent.size());
    std::size_t written = 0;
    std::size_t read = 0;
  };
  std::vector<Flow> flows;
  flows.reserve(6);
  for (std::size_t key = 0; key < 6; ++key) {
    flows.push_back({key % 2 == 0 ? &near : &far, key % 2 == 0 ? &far : &near, key / 2,
                     pattern(key < 2 ? 2 * Multiplexer::window + 1 : 300'000, key)});
  }
  const auto length = [this] { return 1 + random() % (1U << random() % 21); };
  for (int steps = 0; steps < 200'000; ++steps) {
    Flow& flow = flows[random() % flows.size()];
    const Bytes first = slice(Bytes(flow.sent), flow.written, length());
    const Bytes second = slice(Bytes(flow.sent), flow.written + first.size(), length());
    if (!first.empty()) flow.written += flow.from->write(flow.lane, std::array{first, second});
    flow.from->has_sent(flow.lane, random() % 8 == 0);
    flow.read += flow.to->read(flow.lane, slice(MutableBytes(flow.received), flow.read, length()));
    if (std::ranges::all_of(flows, [](const Flow& each) { return each.read == each.sent.size(); })) break;
  }
  for (const Flow& flow : flows) EXPECT_TRUE(flow.received == flow.sent) << flow.read;
}

TEST_F(Lanes, ThatNobodyReadsHoldOneWindowAndNoOtherLaneUp) {
  const auto large = pattern(2 * Multiplexer::window, 1);
  EXPECT_EQ(write_unread(1, large), Multiplexer::window);
  EXPECT_EQ(write_unread(closed_lane, large), Multiplexer::window);
  EXPECT_TRUE(carry(2, large) == large);
}

TEST_F(Lanes, ThatAreGivenUpInMidFrameFreeTheirMemoryAndSendNothingWrong) {
  const auto original = pattern(400'000, 1);
  auto doomed = original;
  ASSERT_EQ(near.write(1, std::array{Bytes(doomed)}), doomed.size());
  ASSERT_FALSE(near.has_sent(1, false));
  near.let_go(1);
  std::ranges::fill(doomed, std::byte{0});
  const auto other = pattern(1000, 2);
  EXPECT_TRUE(carry(2, other) == other);
  EXPECT_EQ(far.read(1, doomed), doomed.size());
  EXPECT_TRUE(doomed == original);
}

TEST_F(Lanes, AskNothingOfAPeerThatHasFinishedSending) {
  for (int message = 0; message < 40; ++message) {
    const auto data = pattern(300'000, 1);
    ASSERT_TRUE(carry(1, data) == data);
    far.tend(false);
    ASSERT_EQ(back, "");
  }
}

TEST(MultiplexerFuzz, MalformedFramesBreakTheChannelAndNothingElse) {
  int broken = 0;
  for (unsigned seed = 0; seed < 500; ++seed) {
    std::mt19937 random(seed);
    std::string in;
    std::string out;
    const auto number = [&] {
      return static_cast<std::uint32_t>(random() % 3 == 0 ? random() >> random() % 32 : 0);
    };
    for (int frame = 0; frame < 8; ++frame) {
      const Multiplexer::Header header{random() % 3, random() % 4 == 0 ? number() : number() % 300,
                                       random() % 4 == 0   ? Multiplexer::wants_credit
                                       : random() % 4 == 0 ? number()
                                                           : 0};
      in += encode(header) + std::string(header.length % 1000, 'x');
    }
    Multiplexer multiplexer([](Multiplexer::LaneId id) { return id != 0; }, [] {});
    multiplexer.attach(std::make_unique<FickleChannel>(out, in, random));
    try {
      for (int step = 0; step < 50; ++step) {
        std::vector<std::byte> room(random() % 20'000);
        ASSERT_LE(multiplexer.read(1, room), room.size());
        if (random() % 10 == 0) multiplexer.close(1 + random() % 2);
      }
    } catch (const BrokenChannel&) {
      ++broken;
    }
  }
  EXPECT_GT(broken, 50);
  EXPECT_LT(broken, 450);
}

}  // namespace
}  // namespace collectives::detail
