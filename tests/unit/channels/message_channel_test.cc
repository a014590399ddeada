// What real links seldom do: deliver out of order, refuse a send, or carry nonsense.
#include "channels/message/message_channel.h"

#include <collectives/error.h>
#include <gtest/gtest.h>

#include "fuzz/mutate.h"
#include "unit/channels/channel_end.h"

namespace collectives::detail {
namespace {

/// Keeps what is sent, for the test to deliver.
struct HeldLink final : MessageLink {
  Slots slots() override { return {.memory = memory.data(), .count = 4, .bytes_each = slot_bytes}; }
  std::string address() override { return {}; }
  void connect(std::string_view /*peer_address*/, std::uint64_t /*peer_token*/) override {}
  bool send(std::size_t slot, std::size_t bytes) override {
    const Bytes message = Bytes(memory).subspan(slot * slot_bytes, bytes);
    if (!refuses) sent.emplace_back(message.begin(), message.end());
    return !refuses;
  }

  static constexpr std::size_t slot_bytes = 100;
  std::array<std::byte, 4 * slot_bytes> memory{};
  std::vector<std::vector<std::byte>> sent;
  bool refuses = false;
};

struct HeldEnd {
  int wakes = 0;
  std::shared_ptr<HeldLink> link = std::make_shared<HeldLink>();
  MessageChannel channel{[this] { ++wakes; }, [this](MessageChannel&) { return link; }};
};

struct HeldPair {
  HeldPair() {
    writer.channel.connect(reader.channel.address());
    reader.channel.connect(writer.channel.address());
  }

  std::size_t write() { return writer.channel.write(std::array{Bytes(bytes)}); }

  const std::vector<std::byte> bytes = test::stream_bytes(0, 150);
  std::vector<std::byte> inbox = std::vector<std::byte>(150);
  HeldEnd writer;
  HeldEnd reader;
};

TEST(MessageChannels, PutMessagesInOrderAndFlushOnlyOnceAcknowledged) {
  HeldPair pair;
  ASSERT_EQ(pair.write(), pair.bytes.size());
  ASSERT_EQ(pair.writer.link->sent.size(), 3);
  for (const int message : {2, 1, 0}) {
    EXPECT_EQ(pair.reader.channel.read(pair.inbox), 0);
    pair.reader.channel.on_message(pair.writer.link->sent[message]);
    pair.writer.channel.on_sent(message);
  }
  EXPECT_EQ(pair.reader.channel.read(pair.inbox), pair.bytes.size());
  EXPECT_EQ(pair.inbox, pair.bytes);
  EXPECT_FALSE(pair.writer.channel.flush());
  pair.writer.channel.on_message(pair.reader.link->sent.at(0));
  EXPECT_TRUE(pair.writer.channel.flush());
}

TEST(MessageChannels, TakeNothingThatTheLinkRefusesAndWakeTheWriterLater) {
  HeldPair pair;
  pair.writer.link->refuses = true;
  EXPECT_EQ(pair.write(), 0);
  pair.writer.link->refuses = false;
  pair.writer.channel.resume();
  EXPECT_EQ(pair.writer.wakes, 1);
  EXPECT_EQ(pair.write(), pair.bytes.size());
}

TEST(MessageChannels, BreakOnAHeaderWithAnyFieldOutOfRange) {
  for (std::size_t field = 0; field < 5; ++field) {
    HeldPair pair;
    pair.write();
    std::vector<std::byte> message = pair.writer.link->sent.at(0);
    message[field * 8 + 7] ^= std::byte{0xff};
    pair.reader.channel.on_message(message);
    EXPECT_THROW(pair.reader.channel.read(pair.inbox), Error) << field;
  }
}

TEST(MessageChannelFuzz, AMessageIsRefusedOrGivesNoMoreThanItHolds) {
  std::mt19937 random(1);
  for (int round = 0; round < 2000; ++round) {
    HeldPair pair;
    pair.write();
    const std::vector<std::byte>& sent = pair.writer.link->sent.at(0);
    const std::string message = mutate({reinterpret_cast<const char*>(sent.data()), sent.size()}, random);
    pair.reader.channel.on_message(std::as_bytes(std::span(message)));
    try {
      ASSERT_LT(pair.reader.channel.read(pair.inbox), message.size());
    } catch (const Error& error) {
      ASSERT_EQ(error.code(), ErrorCode::peer_lost);
    }
  }
}

TEST(MessageChannels, BreakOnAMessageThatIsCutShort) {
  for (std::size_t length = 0; length < HeldLink::slot_bytes; ++length) {
    HeldPair pair;
    pair.write();
    pair.reader.channel.on_message(Bytes(pair.writer.link->sent.at(0)).first(length));
    EXPECT_THROW(pair.reader.channel.read(pair.inbox), Error) << length;
  }
}

}  // namespace
}  // namespace collectives::detail
