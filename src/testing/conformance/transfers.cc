// Point-to-point messages: their order, their tags and their progress.
#include <fmt/core.h>

#include <chrono>
#include <future>
#include <limits>

#include "testing/conformance/boundaries.h"
#include "testing/conformance/model.h"

namespace collectives::test {
namespace {

using namespace std::chrono_literals;
using detail::kib;
using detail::mib;

/// More than any ring, eager message or socket buffer holds.
constexpr std::size_t large_bytes = 5 * mib + 3;

struct Envelope {
  int from = 0;
  int to = 0;
  std::size_t count = 0;
  int tag = 0;
  int number = 0;  ///< Tells apart messages that are otherwise alike.
  DataType type = DataType::uint8;
};

/// One end of a message whose contents follow from its envelope.
class Message {
 public:
  static Message outgoing(Rank& self, const Envelope& envelope) { return {self, envelope, true}; }
  static Message incoming(Rank& self, const Envelope& envelope) { return {self, envelope, false}; }

  Transfer transfer() const {
    return sends_ ? Transfer::send(array_.buffer(), envelope_.to, envelope_.tag)
                  : Transfer::recv(array_.buffer(), envelope_.from, envelope_.tag);
  }
  Work start() const {
    return sends_ ? self_->group.isend(array_.buffer(), envelope_.to, envelope_.tag, self_->options)
                  : self_->group.irecv(array_.buffer(), envelope_.from, envelope_.tag, self_->options);
  }
  void run() const {
    sends_ ? self_->group.send(array_.buffer(), envelope_.to, envelope_.tag, self_->options)
           : self_->group.recv(array_.buffer(), envelope_.from, envelope_.tag, self_->options);
  }
  /// The receiver has the contents, and the sender still has.
  void check() const {
    const auto& [from, to, count, tag, number, type] = envelope_;
    EXPECT_EQ(difference(type, array_.read(), contents_), "")
        << fmt::format("in message {} from rank {} to rank {} with tag {}", number, from, to, tag);
  }

 private:
  Message(Rank& self, const Envelope& envelope, bool sends)
      : self_(&self),
        envelope_(envelope),
        sends_(sends),
        contents_(contents_of(envelope)),
        array_(self, envelope.type, sends ? contents_ : Bytes(contents_.size())) {}

  static Bytes contents_of(const Envelope& envelope) {
    std::uint64_t seed = envelope.count;
    for (const int field : {envelope.from, envelope.to, envelope.tag, envelope.number})
      seed = seed * 1009 + field;
    return random_bytes(envelope.count * size_of(envelope.type), seed);
  }

  Rank* self_;
  Envelope envelope_;
  bool sends_;
  Bytes contents_;
  Array array_;
};

using Messages = std::vector<Message>;

/// Adds this rank's ends of a message, if it has any.
void add_ends(Messages& messages, Rank& self, const Envelope& envelope) {
  if (envelope.from == self.rank) messages.push_back(Message::outgoing(self, envelope));
  if (envelope.to == self.rank) messages.push_back(Message::incoming(self, envelope));
}

void check_all(const Messages& messages) {
  for (const Message& message : messages) message.check();
}

void exchange_all(Rank& self, const Messages& messages) {
  std::vector<Transfer> transfers;
  for (const Message& message : messages) transfers.push_back(message.transfer());
  self.group.exchange(transfers, self.options);
}

void start_all_then_wait(const Messages& messages) {
  std::vector<Work> works;
  for (const Message& message : messages) works.push_back(message.start());
  for (Work& work : works) work.wait();
}

/// Every rank sends to the next one, which for a lone rank is itself.
struct RingStep {
  RingStep(Rank& self, std::size_t count, int tag, int number = 0, DataType type = DataType::uint8)
      : sent(Message::outgoing(self, {self.rank, self.world.next_rank(), count, tag, number, type})),
        received(Message::incoming(self, {self.world.prev_rank(), self.rank, count, tag, number, type})) {}

  void check() const {
    sent.check();
    received.check();
  }

  Message sent;
  Message received;
};

void check_ring_exchanges(Rank& self) {
  Dice dice(self.size);
  const auto pass_on = [&](DataType type, std::size_t count) {
    const RingStep step(self, count, 0, 0, type);
    const auto run = [&] {
      self.group.exchange({step.received.transfer(), step.sent.transfer()}, self.options);
    };
    dice.flip() ? self.group.async(run).wait() : run();
    step.check();
  };
  for (const DataType type : all_types) {
    pass_on(type, 0);
    pass_on(type, 1 + dice.below(1000));
  }
  for (const std::size_t boundary : detail::size_boundaries(self.size)) {
    for (const std::size_t count : {boundary - 1, boundary, boundary + 1}) pass_on(DataType::uint8, count);
  }
}

void check_exchange_with_everyone(Rank& self) {
  exchange_all(self, {});
  Dice dice(self.size);
  Messages messages;
  for (int number = 0; number < 3; ++number) {
    for (int from = 0; from < self.size; ++from) {
      for (int to = 0; to < self.size; ++to) {
        add_ends(messages, self, {from, to, dice.below(number == 0 ? 400 * kib : 100), 0, number});
      }
    }
  }
  exchange_all(self, messages);
  check_all(messages);
}

/// A small message must not overtake a large one, whichever calls send and receive them.
void check_order(Rank& self, int from, int to) {
  for (int style = 0; style < 9; ++style) {
    Messages messages;
    int number = 100 * style;
    for (const std::size_t count :
         std::to_array<std::size_t>({8, 300 * kib, 8, 0, 8, 70 * kib, 70 * kib, 1})) {
      add_ends(messages, self, {from, to, count, 0, ++number});
    }
    const int own_style = self.rank == from ? style / 3 : style % 3;
    if (own_style == 0) {
      for (const Message& message : messages) message.run();
    } else if (own_style == 1) {
      start_all_then_wait(messages);
    } else {
      self.group.async([&] { exchange_all(self, messages); }).wait();
    }
    check_all(messages);
  }
}

void check_blocking_calls_between_all_pairs(Rank& self) {
  Messages messages;
  for (int from = 0; from < self.size; ++from) {
    for (int to = 0; to < self.size; ++to) {
      if (from != to) add_ends(messages, self, {from, to, 33, 0, 0, DataType::float64});
    }
  }
  for (const Message& message : messages) message.run();
  check_all(messages);
}

TEST_P(Conformance, MessagesArriveWholeAndInOrder) {
  on_every_rank([](Rank& self) {
    check_ring_exchanges(self);
    check_exchange_with_everyone(self);
    check_blocking_calls_between_all_pairs(self);
    if (self.size > 1) check_order(self, 0, self.size - 1);
    if (self.size > 2) check_order(self, 1, 0);
  });
}

void check_unmatched_tags_hold_up_no_other(Rank& self, std::size_t unmatched_bytes, std::size_t other_bytes) {
  const RingStep sent_early(self, unmatched_bytes, 1);
  const RingStep awaited_early(self, unmatched_bytes, std::numeric_limits<int>::max());
  const RingStep other(self, other_bytes, 2);
  Work early_send = sent_early.sent.start();
  Work early_receive = awaited_early.received.start();

  exchange_all(self, {other.sent, other.received});
  other.check();
  EXPECT_FALSE(early_receive.test());
  self.group.barrier(self.options);

  sent_early.received.run();
  awaited_early.sent.start().wait();
  early_send.wait();
  early_receive.wait();
  sent_early.check();
  awaited_early.check();
}

/// The receiver takes the tags in another order than they were sent in, and each tag's messages in order.
void check_many_outstanding(Rank& self, bool receives_first) {
  constexpr int tags = 5;
  Dice dice(self.size);
  std::vector<RingStep> steps;
  for (int number = 0; number < 300; ++number) {
    const std::size_t count = dice.below(number % 16 == 0 ? 200 * kib : 64);
    steps.emplace_back(self, count, number % tags, number);
  }
  std::vector<Work> works;
  const auto start_sends = [&] {
    for (const RingStep& step : steps) works.push_back(step.sent.start());
  };
  const auto start_receives = [&] {
    for (int tag = tags - 1; tag >= 0; --tag) {
      for (std::size_t index = tag; index < steps.size(); index += tags)
        works.push_back(steps[index].received.start());
    }
  };
  receives_first ? start_receives() : start_sends();
  self.group.barrier(self.options);
  receives_first ? start_sends() : start_receives();
  for (Work& work : works) work.wait();
  for (const RingStep& step : steps) step.check();
}

/// The receiver has to read past more messages than it will hold, so the later ones wait at the sender.
void check_receiving_in_reverse(Rank& self, int from, int to) {
  Messages messages;
  for (int tag = 0; tag < 120; ++tag) add_ends(messages, self, {from, to, tag % 8 == 7 ? 5 : 60 * kib, tag});
  if (self.rank == to) {
    messages.back().run();
    messages.back().check();
    messages.pop_back();
    std::ranges::reverse(messages);
  }
  start_all_then_wait(messages);
  check_all(messages);
}

void check_sending_to_oneself(Rank& self, std::size_t count) {
  const auto out = Message::outgoing(self, {self.rank, self.rank, count, 3});
  const auto in = [&] { return Message::incoming(self, {self.rank, self.rank, count, 3}); };
  for (const Messages& messages : {Messages{out, in()}, Messages{in(), out}}) {
    start_all_then_wait(messages);
    check_all(messages);
  }
  const Message blocking = in();
  Work work = out.start();
  blocking.run();
  work.wait();
  blocking.check();
}

/// Every rank waits outside the library, so only the library's own threads can move the data.
void check_progress_while_asleep(Rank& self) {
  const RingStep step(self, large_bytes, 0);
  std::array<std::promise<void>, 2> finished;
  std::array works = {step.received.start(), step.sent.start()};
  for (std::size_t index = 0; index < works.size(); ++index) {
    works[index].on_completion([&, index](const std::exception_ptr&) { finished[index].set_value(); });
  }
  for (std::promise<void>& promise : finished) {
    EXPECT_TRUE(promise.get_future().wait_for(60s) == std::future_status::ready);
  }
  for (Work& work : works) work.wait();
  step.check();
}

/// Rank 0 is in the collective, and its peer does not join it until both transfers are over.
void check_progress_during_a_collective(Rank& self, int peer) {
  Messages messages;
  add_ends(messages, self, {0, peer, large_bytes});
  add_ends(messages, self, {peer, 0, large_bytes});
  std::vector<Work> works;
  for (const Message& message : messages) self.rank == 0 ? works.push_back(message.start()) : message.run();
  check_call(self, {.count = 100 * kib});
  for (Work& work : works) work.wait();
  check_all(messages);
}

TEST_P(Conformance, TransfersProgressIndependently) {
  if (!GetParam().traits.has_tags) GTEST_SKIP() << "A device group runs its transfers in the order issued.";
  on_every_rank([](Rank& self) {
    check_unmatched_tags_hold_up_no_other(self, 8, 8);
    check_unmatched_tags_hold_up_no_other(self, large_bytes, 2 * mib);
    check_many_outstanding(self, false);
    check_many_outstanding(self, true);
    for (const std::size_t count : std::to_array<std::size_t>({0, 7, mib}))
      check_sending_to_oneself(self, count);
    if (self.size > 1) check_receiving_in_reverse(self, 0, self.size - 1);
    check_progress_while_asleep(self);
    if (self.size > 1) check_progress_during_a_collective(self, 1);
    if (self.size > 2) check_progress_during_a_collective(self, self.size - 1);
  });
}

}  // namespace
}  // namespace collectives::test
