// Receiving from any rank.
#include "testing/conformance/model.h"

namespace collectives::test {
namespace {

Bytes message_from(int sender, int number, std::size_t bytes) {
  return random_bytes(bytes, sender * 100 + number);
}

/// Every rank, the receiver too, sends three messages to each in turn.
void check_all_to_one(Rank& self, int receiver, std::size_t bytes) {
  constexpr int messages = 3;
  std::vector<Array> sent;
  std::vector<Work> sends;
  for (int number = 0; number < messages; ++number) {
    const Array& message = sent.emplace_back(self, DataType::uint8, message_from(self.rank, number, bytes));
    sends.push_back(self.group.isend(message.buffer(), receiver, 5, self.options));
  }
  std::vector<int> received(self.size);
  for (int left = self.rank == receiver ? messages * self.size : 0; left > 0; --left) {
    const Array into(self, DataType::uint8, Bytes(bytes));
    int sender = -1;
    if (left % 2 == 0) {
      sender = self.group.recv_any(into.buffer(), 5, self.options);
    } else {
      self.group.irecv_any(into.buffer(), sender, 5, self.options).wait();
    }
    EXPECT_EQ(difference(DataType::uint8, into.read(), message_from(sender, received.at(sender)++, bytes)),
              "");
  }
  for (Work& send : sends) send.wait();
}

/// A message goes to the earliest receive that could take it, and never to one with another tag.
void check_order_of_receives(Rank& self) {
  const int from = self.world.prev_rank();
  std::vector<Array> into;
  into.reserve(4);
  for (int index = 0; index < 4; ++index) into.emplace_back(self, DataType::uint8, Bytes(8));
  std::array<int, 2> senders{-1, -1};
  std::array works = {self.group.irecv_any(into[3].buffer(), senders[0], 2, self.options),
                      self.group.irecv(into[0].buffer(), from, 1, self.options),
                      self.group.irecv_any(into[1].buffer(), senders[1], 1, self.options),
                      self.group.irecv(into[2].buffer(), from, 1, self.options)};
  self.group.barrier(self.options);
  for (int number = 0; number < 4; ++number) {
    const Array message(self, DataType::uint8, message_from(self.rank, number, 8));
    self.group.send(message.buffer(), self.world.next_rank(), number < 3 ? 1 : 2, self.options);
  }
  for (Work& work : works) work.wait();
  EXPECT_EQ(senders, (std::array{from, from}));
  for (int number = 0; number < 4; ++number) EXPECT_EQ(into[number].read(), message_from(from, number, 8));
}

TEST_P(Conformance, ReceivingFromAnyRank) {
  on_every_rank([](Rank& self) {
    const Array spare(self, DataType::uint8, Bytes(4));
    const auto refuses = [&](int tag) {
      try {
        self.group.recv_any(spare.buffer(), tag, self.options);
      } catch (const Error& error) {
        return error.code() == ErrorCode::invalid_argument;
      }
      return false;
    };
    EXPECT_TRUE(refuses(-1));
    if (!self.layout.traits.has_tags || self.size == 1) {
      EXPECT_TRUE(refuses(0));
    }
    if (!self.layout.traits.has_tags) return;
    check_all_to_one(self, 0, 24);
    check_all_to_one(self, self.size - 1, Communicator::max_eager_bytes + 1);
    if (self.size > 1) check_order_of_receives(self);
    self.group.barrier(self.options);
  });
}

}  // namespace
}  // namespace collectives::test
