// What the fault tests share: ranks that can signal each other without the library, and checks of errors.
#pragma once

#include <collectives/testing.h>

#include <chrono>
#include <functional>
#include <map>
#include <source_location>
#include <string>
#include <vector>

#include "support/built_backends.h"

namespace collectives::test {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;
using Variables = std::map<std::string, std::string>;

/// Floats in a message that travels with its signature, and in one that takes many rounds on every backend.
inline constexpr std::size_t few = 2;
inline constexpr std::size_t many = 1'500'000;

/// Memory that a test's ranks share. Only ranks that run_staged() started can use it.
namespace stage {

/// run_ranks(), with a stage.
void run_staged(int ranks, const std::function<void()>& body, testing::RankOptions options = {},
                std::source_location caller = std::source_location::current());

/// Counts an arrival at `cue`, a small number.
void arrive(int cue);
/// Waits for `count` arrivals.
void await(int cue, int count = 1);
void meet(int cue, int count);

/// Notes the time of a fault that is about to happen.
void mark_fault();
std::chrono::milliseconds since_fault();
/// These mark the fault.
[[noreturn]] void die();
void stop();
/// Has another thread send this process `signal` after `delay`.
void raise_after(std::chrono::microseconds delay, int signal);

void await_stopped(int rank);
void resume(int rank);

/// One text that any rank can write and read.
void post(const std::string& text);
std::string posted();

}  // namespace stage

/// What `call` throws. It is a failure if it does not.
Error error_of(const std::function<void()>& call);

/// Checks the code, the culprits, and that the message has each of `parts`.
void expect_error(const Error& error, ErrorCode code, const std::vector<int>& culprits,
                  const std::vector<std::string>& parts = {},
                  std::source_location caller = std::source_location::current());

/// Checks that at most `limit` has passed since the fault.
void expect_within(std::chrono::milliseconds limit,
                   std::source_location caller = std::source_location::current());

/// Checks that a collective and a ring of transfers give the right results.
void expect_working(Communicator& group, std::source_location caller = std::source_location::current());

/// A new group of the world's ranks in `ranks`, which alone call this.
GroupCoordinator subgroup(GroupCoordinator& world, const std::vector<int>& ranks, const std::string& name);

/// Its parameter is a backend's name. With "shm+tcp", ranks 0 and 1 share a host, as do 2 and 3, and so on.
/// On a network alone, each rank has a host of its own.
class OnEachBackend : public ::testing::TestWithParam<std::string> {
 protected:
  static Variables environment(int rank);
  static void run(int ranks, const std::function<void(GroupCoordinator& world, int rank)>& body,
                  const std::vector<int>& may_die = {},
                  std::source_location caller = std::source_location::current());
};

}  // namespace collectives::test

#define ON_EACH_BACKEND(suite)                                                               \
  using suite = OnEachBackend; /* NOLINT(bugprone-macro-parentheses): a type's name */       \
  INSTANTIATE_TEST_SUITE_P(                                                                  \
      Faults, suite, ::testing::ValuesIn(with_optional_backends({"shm", "tcp", "shm+tcp"})), \
      [](const auto& test) { return test.param == "shm+tcp" ? "shm_tcp" : test.param; })
