// TaskGroup and the CPU's thread pool. This file belongs to tsan_tests, so ThreadSanitizer runs it too.
#include <collectives/compute.h>
#include <collectives/error.h>
#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <latch>
#include <thread>

#include "compute/cpu/thread_pool.h"

namespace collectives::compute::test {
namespace {

void wait_for_stop(const std::stop_token& stop) {
  while (!stop.stop_requested()) std::this_thread::yield();
}

/// What wait() throws, if anything.
std::string error_of(TaskGroup& tasks) {
  try {
    tasks.wait();
    return "none";
  } catch (const std::exception& error) {
    return error.what();
  }
}

TEST(TaskGroup, RunsTasksAtOnce) {
  TaskGroup tasks;
  for (const int count : {3, 8, 2}) {
    std::latch all_started(count);
    std::atomic<int> ended{0};
    for (int task = 0; task < count; ++task) {
      tasks.run([&] {
        all_started.arrive_and_wait();
        ++ended;
      });
    }
    tasks.wait();
    EXPECT_EQ(ended.load(), count);
  }
}

TEST(TaskGroup, ReachesItsBoundAndKeepsToIt) {
  TaskGroup tasks(2);
  std::latch both_started(2);
  std::atomic<int> running{0};
  std::atomic<int> excesses{0};
  for (int task = 0; task < 20; ++task) {
    tasks.run([&, task] {
      if (++running > 2) ++excesses;
      if (task < 2) both_started.arrive_and_wait();
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
      --running;
    });
  }
  tasks.wait();
  EXPECT_EQ(excesses.load(), 0);
}

TEST(TaskGroup, StartsTasksInOrderAndWaitsForThoseThatTasksAdd) {
  TaskGroup tasks(1);
  std::vector<int> order;
  tasks.run([&] {
    for (int task = 0; task < 3; ++task) tasks.run([&, task] { order.push_back(task); });
  });
  tasks.wait();
  EXPECT_EQ(order, (std::vector{0, 1, 2}));
}

TEST(TaskGroup, TheFirstErrorCancelsTheRestAndThenTheGroupIsAsNew) {
  TaskGroup tasks(2);
  std::latch ready(2);
  std::atomic<int> started{0};
  tasks.run([&](const std::stop_token& stop) {
    ready.count_down();
    wait_for_stop(stop);
    tasks.run([&] { ++started; });
    throw std::runtime_error("second");
  });
  tasks.run([&] {
    ready.wait();
    throw std::runtime_error("first");
  });
  tasks.run([&] { ++started; });
  ready.count_down();
  EXPECT_EQ(error_of(tasks), "first");
  EXPECT_EQ(started.load(), 0);

  tasks.run([&](const std::stop_token& stop) { started += stop.stop_requested() ? 100 : 1; });
  EXPECT_EQ(error_of(tasks), "none");
  EXPECT_EQ(started.load(), 1);
}

TEST(TaskGroup, CancellingIsNoErrorAndAStopCallbackMayCallTheGroup) {
  TaskGroup tasks(1);
  std::latch running(1);
  std::latch stopped(1);
  const auto held = std::make_shared<int>(0);
  tasks.run([&, held](const std::stop_token& stop) {
    const std::stop_callback callback(stop, [&] {
      tasks.cancel();
      stopped.count_down();
    });
    running.count_down();
    stopped.wait();
  });
  tasks.run([held] { ++*held; });
  running.wait();
  tasks.cancel();
  EXPECT_EQ(error_of(tasks), "none");
  EXPECT_EQ(*held, 0);
  EXPECT_EQ(held.use_count(), 1);
}

TEST(TaskGroup, ItsDestructorCancelsAndWaits) {
  std::latch running(1);
  int ended = 0;
  {
    TaskGroup tasks(1);
    tasks.run([&](const std::stop_token& stop) {
      running.count_down();
      wait_for_stop(stop);
      tasks.run([&] { ended += 10; });
      ++ended;
      throw 42;
    });
    tasks.run([&] { ended += 100; });
    running.wait();
  }
  EXPECT_EQ(ended, 1);
}

TEST(TaskGroup, LogsAnErrorThatNobodyWaitedFor) {
  std::latch running(1);
  ::testing::internal::CaptureStderr();
  {
    TaskGroup tasks;
    tasks.run([&] {
      running.count_down();
      throw std::runtime_error("the disk is full");
    });
    running.wait();
  }
  EXPECT_NE(::testing::internal::GetCapturedStderr().find("the disk is full"), std::string::npos);
}

TEST(TaskGroup, RefusesEmptyTasksAndWaitingForItself) {
  TaskGroup tasks;
  EXPECT_THROW(tasks.run(std::function<void()>()), Error);
  tasks.run([&] { tasks.wait(); });
  EXPECT_NE(error_of(tasks).find("its own TaskGroup"), std::string::npos);
}

TEST(ThreadPool, DoesEachItemOnceForEveryCaller) {
  for (const std::size_t threads : {1, 2, 9}) {
    detail::ThreadPool pool(threads);
    TaskGroup callers;
    for (int caller = 0; caller < 3; ++caller) {
      callers.run([&] {
        for (std::size_t count = 0; count < 300; ++count) {
          const std::size_t grain = count % 7 + 1;
          std::vector<int> done(count);
          pool.for_each(count, grain, [&](std::size_t first, std::size_t last) {
            for (std::size_t at = first; at < last; ++at) done[at] += last - first <= grain ? 1 : 100;
            if (first == count / 2 && count % 16 == 0) std::this_thread::yield();
          });
          ASSERT_TRUE(done == std::vector<int>(count, 1)) << count << " items, " << threads << " threads";
        }
      });
    }
    callers.wait();
  }
}

TEST(ThreadPool, WakesItsHelpersAndIsWokenByThem) {
  detail::ThreadPool pool(3);
  const std::thread::id caller = std::this_thread::get_id();
  for (int round = 0; round < 3; ++round) {
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
    std::latch all_inside(3);
    std::vector<int> done(3);
    pool.for_each(3, 1, [&](std::size_t item, std::size_t /*last*/) {
      all_inside.arrive_and_wait();
      if (std::this_thread::get_id() != caller) std::this_thread::sleep_for(std::chrono::milliseconds(5));
      done[item] = 1;
    });
    EXPECT_EQ(done, std::vector<int>(3, 1));
  }
}

TEST(ThreadPool, WorksAndEndsInAForkedChild) {
  auto pool = std::make_unique<detail::ThreadPool>(2);
  const pid_t child = ::fork();
  if (child == 0) {
    std::size_t done = 0;
    pool->for_each(10, 1, [&](std::size_t first, std::size_t last) { done += last - first; });
    pool.reset();
    ::execl(done == 10 ? "/bin/true" : "/bin/false", "child",
            nullptr);  // past the sanitizers' checks at exit
    ::_exit(2);
  }
  int status = -1;
  ASSERT_EQ(::waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
}

TEST(ThreadPool, ThreadsShareACpuDeviceItsWeightsAndItsCache) {
  constexpr std::size_t rows = 30;
  constexpr std::size_t size = 96;
  ComputeDevice device("cpu", {.threads = 2});
  const Weights weights = device.make_weights(size, size, DataType::float32);
  device.write_rows(weights, 0, std::vector<float>(size * size, 1));
  const Weights zeros = device.make_weights(size, size, Quantization::q8_0);
  const KvCache cache =
      device.make_kv_cache({.sequences = 3, .capacity = rows, .kv_heads = 3, .head_size = 32});
  std::vector<std::int32_t> positions(rows);
  for (std::size_t row = 0; row < rows; ++row) positions[row] = static_cast<std::int32_t>(row);
  TaskGroup tasks;
  for (std::int32_t sequence = 0; sequence < 3; ++sequence) {
    tasks.run([&, sequence] {
      const std::vector<std::int32_t> sequences(rows, sequence);
      std::vector<float> products(rows * size);
      const Matrix product(products, rows, size);
      for (int round = 0; round < 10; ++round) {
        std::vector<float> values(rows * size, static_cast<float>(sequence));
        device.multiply(Matrix(values, rows, size), weights, product);
        device.multiply(Matrix(values, rows, size), zeros, product, {.accumulate = true});
        device.attend(product, product, product, sequences, positions, cache, Matrix(values, rows, size));
        for (const float value : values) ASSERT_NEAR(value, static_cast<double>(sequence * size), 1e-3);
      }
    });
  }
  tasks.wait();
}

}  // namespace
}  // namespace collectives::compute::test
