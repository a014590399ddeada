#include "faults/stage.h"

#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <cstdlib>
#include <fstream>
#include <thread>

#include "base/fd.h"

namespace collectives::test {
namespace {

constexpr const char* stage_variable = "FAULT_TEST_STAGE";

struct Shared {
  std::atomic<Clock::rep> fault;
  std::array<std::atomic<int>, 64> cues;
  std::array<std::atomic<int>, 32> pids;
  std::atomic<std::size_t> text_length;
  std::array<char, 1024> text;
};

Shared& shared() {
  static auto* const memory =
      static_cast<Shared*>(::mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED,
                                  std::stoi(std::getenv(stage_variable)), 0));
  return *memory;
}

/// The harness ends a test that waits here for ever.
void wait_until(const std::function<bool()>& condition) {
  while (!condition()) std::this_thread::sleep_for(1ms);
}

::testing::ScopedTrace trace_of(const std::source_location& caller) {
  return {caller.file_name(), static_cast<int>(caller.line()), "checked here"};
}

}  // namespace

namespace stage {

void run_staged(int ranks, const std::function<void()>& body, testing::RankOptions options,
                std::source_location caller) {
  const detail::Fd file(::memfd_create("stage", 0));  // which the ranks inherit
  ASSERT_EQ(::ftruncate(file.get(), sizeof(Shared)), 0);
  options.environment = [&file, given = options.environment](int rank) {
    Variables variables = given ? given(rank) : Variables();
    variables[stage_variable] = std::to_string(file.get());
    return variables;
  };
  const auto sign_in_and_run = [&] {
    shared().pids.at(testing::rank()) = ::getpid();
    body();
  };
  testing::run_ranks(ranks, sign_in_and_run, options, caller);
}

void arrive(int cue) { ++shared().cues.at(cue); }

void await(int cue, int count) {
  wait_until([&] { return shared().cues.at(cue) >= count; });
}

void meet(int cue, int count) {
  arrive(cue);
  await(cue, count);
}

void mark_fault() { shared().fault = Clock::now().time_since_epoch().count(); }

std::chrono::milliseconds since_fault() {
  const Clock::duration fault(shared().fault);
  return std::chrono::ceil<std::chrono::milliseconds>(Clock::now().time_since_epoch() - fault);
}

void die() {
  mark_fault();
  ::kill(::getpid(), SIGKILL);
  std::abort();
}

void stop() {
  mark_fault();
  ::kill(::getpid(), SIGSTOP);
}

void raise_after(std::chrono::microseconds delay, int signal) {
  std::thread([=] {
    std::this_thread::sleep_for(delay);
    mark_fault();
    ::kill(::getpid(), signal);
  }).detach();
}

void await_stopped(int rank) {
  wait_until([&] {
    std::string stat;
    std::getline(std::ifstream("/proc/" + std::to_string(shared().pids.at(rank)) + "/stat"), stat);
    return stat.find(") T") != std::string::npos;
  });
}

void resume(int rank) {
  await_stopped(rank);
  ::kill(shared().pids.at(rank), SIGCONT);
}

void post(const std::string& text) {
  shared().text_length = text.copy(shared().text.data(), shared().text.size());
}

std::string posted() { return {shared().text.data(), shared().text_length}; }

}  // namespace stage

Error error_of(const std::function<void()>& call) {
  try {
    call();
  } catch (const Error& error) {
    return error;
  }
  ADD_FAILURE() << "the call did not fail";
  return {ErrorCode::system, "no error"};
}

void expect_error(const Error& error, ErrorCode code, const std::vector<int>& culprits,
                  const std::vector<std::string>& parts, std::source_location caller) {
  const auto trace = trace_of(caller);
  const std::string message = error.what();
  EXPECT_EQ(to_string(error.code()), to_string(code)) << message;
  EXPECT_EQ(error.culprits(), culprits) << message;
  for (const std::string& part : parts) {
    EXPECT_TRUE(message.find(part) != std::string::npos) << "`" << part << "` is not in: " << message;
  }
}

void expect_within(std::chrono::milliseconds limit, std::source_location caller) {
  const auto trace = trace_of(caller);
  EXPECT_LE(stage::since_fault().count(), limit.count()) << "milliseconds since the fault";
}

void expect_working(Communicator& group, std::source_location caller) {
  const auto trace = trace_of(caller);
  const int size = group.size();
  std::vector<int> gathered(static_cast<std::size_t>(size));
  // Newcomers get their world ranks in the order in which they join.
  const bool is_newcomer = std::getenv("COLLECTIVES_JOIN") != nullptr ||
                           std::cmp_not_equal(testing::rank(), std::stoi(std::getenv("RANK")));
  const std::vector<int> mine = {is_newcomer ? group.ranks()[group.rank()] : testing::rank()};
  EXPECT_EQ(group.rank_info(group.rank()).pid, ::getpid());
  group.all_gather(mine, gathered);
  EXPECT_EQ(gathered, group.ranks());
  const int before = (group.rank() + size - 1) % size;
  std::vector<int> received(1);
  group.exchange({Transfer::send(mine, (group.rank() + 1) % size), Transfer::recv(received, before)});
  EXPECT_EQ(received[0], group.ranks()[before]);
}

GroupCoordinator subgroup(GroupCoordinator& world, const std::vector<int>& ranks, const std::string& name) {
  return world.new_group(ranks, name, {.name = name});
}

Variables OnEachBackend::environment(int rank) {
  const int host = GetParam() == "shm" ? 0 : rank / (GetParam() == "shm+tcp" ? 2 : 1);
  Variables variables = asking_for(GetParam() == "gloo" || GetParam() == "fabric" ? GetParam() : "auto");
  variables["COLLECTIVES_HOST_ID"] = std::to_string(host);
  return variables;
}

void OnEachBackend::run(int ranks, const std::function<void(GroupCoordinator&, int)>& body,
                        const std::vector<int>& may_die, std::source_location caller) {
  const auto join_and_run = [&] {
    constexpr int joined = 63;
    GroupCoordinator world = init({.device = Device::cpu()});
    ASSERT_EQ(world.cpu_group().backend_name(), GetParam());
    stage::meet(joined, ranks);
    body(world, world.rank());
  };
  stage::run_staged(ranks, join_and_run, {.timeout = 30s, .environment = environment, .may_die = may_die},
                    caller);
}

}  // namespace collectives::test
