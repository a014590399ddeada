// Work, and the order of what async() queues.
#include <atomic>
#include <chrono>
#include <future>
#include <numeric>
#include <stdexcept>
#include <thread>

#include "testing/conformance/model.h"

namespace collectives::test {
namespace {

using namespace std::chrono_literals;

/// Long enough that a caller which did not wait would nearly always be seen. Passing never depends on it.
void linger() { std::this_thread::sleep_for(10ms); }

struct CallbackLog {
  auto callback() {
    return [this](const std::exception_ptr& given) {
      error = given;
      ++calls;
    };
  }

  std::atomic<int> calls = 0;
  std::exception_ptr error;
};

void check_finished(Work& work) {
  EXPECT_TRUE(work.test());
  EXPECT_TRUE(work.wait_for(0ns));
  work.wait();
  CallbackLog log;
  work.on_completion(log.callback());
  EXPECT_EQ(log.calls, 1);
  EXPECT_FALSE(log.error);
}

/// `release` lets `work` finish.
void check_life_of(Work work, const std::function<void()>& release) {
  CallbackLog log;
  work.on_completion(log.callback());
  EXPECT_FALSE(work.test());
  const auto start = std::chrono::steady_clock::now();
  EXPECT_FALSE(work.wait_for(2ms));
  EXPECT_TRUE(std::chrono::steady_clock::now() - start >= 2ms);
  EXPECT_EQ(log.calls, 0);
  release();
  EXPECT_TRUE(work.wait_for(std::chrono::nanoseconds::max()));
  EXPECT_EQ(log.calls, 1);
  EXPECT_FALSE(log.error);
  check_finished(work);
  EXPECT_EQ(log.calls, 1);
}

void check_async_work(Rank& self) {
  std::promise<void> gate;
  const auto calls = [&] {
    gate.get_future().wait();
    check_call(self, {.count = 100});
  };
  check_life_of(self.group.async(calls), [&] { gate.set_value(); });
}

void check_transfer_work(Rank& self) {
  const auto contents = [](int rank) { return random_bytes(100, rank); };
  const Array sent(self, DataType::uint8, contents(self.rank));
  const Array received(self, DataType::uint8, Bytes(100));
  check_life_of(self.group.irecv(received.buffer(), self.world.prev_rank(), 0, self.options), [&] {
    self.group.barrier(self.options);
    self.group.isend(sent.buffer(), self.world.next_rank(), 0, self.options).wait(self.options.stream);
  });
  EXPECT_EQ(difference(DataType::uint8, received.read(), contents(self.world.prev_rank())), "");

  // Dropping the Work is all that waits for this message, and polling all that waits for its sender.
  const Array dropped(self, DataType::uint8, Bytes(100));
  linger();
  Work send = self.group.isend(sent.buffer(), self.world.next_rank(), 0, self.options);
  std::ignore = self.group.irecv(dropped.buffer(), self.world.prev_rank(), 0, self.options).test();
  EXPECT_EQ(difference(DataType::uint8, dropped.read(), contents(self.world.prev_rank())), "");
  while (!send.test()) std::this_thread::yield();
}

/// Odd ranks make directly the calls that even ranks queue, so a call out of order meets the wrong one.
void check_one_order(Rank& self) {
  std::vector<std::size_t> order;
  std::vector<Work> works;
  for (std::size_t number = 0; number < 12; ++number) {
    const auto call = [&, number] {
      if (number % 4 == 0) linger();
      check_call(self, {.kind = all_kinds[number % all_kinds.size()], .count = number, .seed = number});
      order.push_back(number);
    };
    self.rank % 2 == 0 ? works.push_back(self.group.async(call)) : call();
  }
  const Array last(self, DataType::int32, Bytes(4));
  self.group.all_reduce(last.buffer(), ReduceOp::max, self.options);
  std::vector<std::size_t> expected(12);
  std::iota(expected.begin(), expected.end(), 0);
  EXPECT_EQ(order, expected);
  for (Work& work : works) work.wait();
  self.group.synchronize(self.options);
}

void check_what_waits_for_the_queue(Rank& self) {
  const std::map<std::string, std::function<void(Work&)>> waiters = {
      {"synchronize", [&](Work&) { self.group.synchronize(self.options); }},
      {"barrier", [&](Work&) { self.group.barrier(self.options); }},
      {"dropping", [](Work& work) { const Work dropped = std::move(work); }},
      {"overwriting", [](Work& work) { work = Work(); }}};
  for (const auto& [name, waiter] : waiters) {
    std::atomic<bool> ran = false;
    Work work = self.group.async([&] {
      linger();
      ran = true;
    });
    waiter(work);
    EXPECT_TRUE(ran) << name << " did not wait";
  }
}

void check_exceptions(Rank& self) {
  const auto fail = [] { throw std::domain_error("the caller's own"); };
  CallbackLog log;
  Work work = self.group.async(fail);
  work.on_completion(log.callback());
  EXPECT_THROW(work.wait(), std::domain_error);
  EXPECT_THROW(work.wait(), std::domain_error);
  EXPECT_THROW(work.test(), std::domain_error);
  EXPECT_THROW(work.wait_for(1s), std::domain_error);
  EXPECT_EQ(log.calls, 1);
  ASSERT_TRUE(log.error);
  EXPECT_THROW(std::rethrow_exception(log.error), std::domain_error);
  EXPECT_NO_THROW({ const Work dropped = self.group.async(fail); });
  EXPECT_THROW(self.group.synchronize(self.options), std::domain_error);
  check_call(self, {.count = 3, .async = true});
}

TEST_P(Conformance, WorkAndAsync) {
  on_every_rank([](Rank& self) {
    Work nothing;
    check_finished(nothing);
    check_async_work(self);
    if (self.layout.traits.has_tags) check_transfer_work(self);
    check_one_order(self);
    check_what_waits_for_the_queue(self);
    check_exceptions(self);
  });
}

}  // namespace
}  // namespace collectives::test
