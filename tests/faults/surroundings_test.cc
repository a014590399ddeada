// The library among its surroundings: the process that it is a guest in, a job that starts badly, strangers
// on its ports, and a network that fails.
#include <fcntl.h>
#include <netinet/in.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <optional>
#include <thread>

#include "faults/stage.h"
#include "net/socket.h"
#include "support/network_namespaces.h"

namespace {
const pid_t first_process = ::getpid();
}  // namespace

// A forked child lacks its parent's other threads, so LeakSanitizer would report there whatever they held.
extern "C" int __lsan_is_turned_off() {  // NOLINT(readability-identifier-naming): LeakSanitizer's name
  return static_cast<int>(::getpid() != first_process);
}

namespace collectives::test {
namespace {

ON_EACH_BACKEND(Guest);

/// Runs `body` in a forked child, which then exits through exit(). Returns whether all went well there.
bool succeeds_in_child(const std::function<bool()>& body) {
  const pid_t child = ::fork();
  if (child == 0) std::exit(body() ? 0 : 1);
  int status = -1;
  return ::waitpid(child, &status, 0) == child && status == 0;
}

bool is_refused_as_forked(const std::function<void()>& call) {
  const Error error = error_of(call);
  return error.code() == ErrorCode::invalid_argument &&
         std::string(error.what()).find("forked child") != std::string::npos;
}

TEST_P(Guest, IsUnharmedByAForkedChild) {
  const auto body = [] {
    // Static, so that exit() in the child destroys them.
    static std::optional<GroupCoordinator> world = init({.device = Device::cpu()});
    static std::vector<int> received(1);
    static Work pending = world->irecv(received, world->prev_rank(), 9);
    world->async([] { world->barrier(); }).wait();

    EXPECT_TRUE(succeeds_in_child([] { return true; }));
    EXPECT_TRUE(succeeds_in_child([] {
      world->abort();
      return is_refused_as_forked([] { world->barrier(); }) &&
             is_refused_as_forked([] { world->send(received, 0); }) &&
             is_refused_as_forked([] { world->async([] {}).wait(); }) &&
             is_refused_as_forked([] { world->split_group({{0}}); }) &&
             is_refused_as_forked([] { world->shrink(); }) && is_refused_as_forked([] { pending.wait(); });
    }));

    expect_working(*world);
    const std::vector<int> mine = {world->rank()};
    world->send(mine, world->next_rank(), 9);
    pending.wait();
    EXPECT_EQ(received[0], world->prev_rank());
    expect_working(world->split_group({world->ranks()})->cpu_group());
  };
  stage::run_staged(3, body, {.environment = environment});
}

std::vector<void (*)(int)> signal_handlers() {
  std::vector<void (*)(int)> handlers;
  for (int signal = 1; signal < NSIG; ++signal) {
    struct sigaction action{};
    ::sigaction(signal, nullptr, &action);
    handlers.push_back(action.sa_handler);
  }
  return handlers;
}

TEST_P(Guest, InstallsNoSignalHandlerAndPrintsNothing) {
  const auto body = [] {
    const auto handlers = signal_handlers();
    const detail::Fd output(::memfd_create("output", 0));
    ASSERT_EQ(std::fflush(nullptr), 0);
    for (const int stream : {STDOUT_FILENO, STDERR_FILENO}) ::dup2(output.get(), stream);
    {
      GroupCoordinator world = init({.device = Device::cpu()});
      stage::meet(0, 3);
      std::vector<float> data(many);
      if (world.rank() == 1) stage::raise_after(30ms, SIGKILL);
      // Writing to the dead rank's sockets must raise no SIGPIPE either.
      const Error error = error_of([&] {
        while (true) world.all_reduce(data);
      });
      expect_error(error, ErrorCode::peer_lost, {1});
      GroupCoordinator survivors = world.shrink();
      expect_working(survivors);
      EXPECT_EQ(signal_handlers(), handlers);
    }
    ASSERT_EQ(std::fflush(nullptr), 0);
    std::string printed(1000, '\0');
    printed.resize(static_cast<std::size_t>(::pread(output.get(), printed.data(), printed.size(), 0)));
    EXPECT_EQ(printed, "");
  };
  stage::run_staged(3, body, {.environment = environment, .may_die = {1}});
}

/// The error that init() gives once all `ranks` processes are ready to call it.
Error error_of_init(int ranks, std::chrono::milliseconds timeout = 20s) {
  stage::meet(0, ranks);
  return error_of([&] { init({.timeout = timeout, .device = Device::cpu()}); });
}

TEST(StartUp, NamesARankThatNeverComes) {
  stage::run_staged(3, [] {
    if (testing::rank() != 1)
      expect_error(error_of_init(2, 1s), ErrorCode::timeout, {1}, {"rank 1 did not arrive"});
  });
}

TEST(StartUp, NamesARankThatIsClaimedTwice) {
  stage::run_staged(
      3,
      [] {
        expect_error(error_of_init(3), ErrorCode::contract_violation, {1}, {"2 processes claim rank 1"});
      },
      {.environment = [](int rank) { return rank == 2 ? Variables{{"RANK", "1"}} : Variables(); }});
}

TEST(StartUp, NamesARankWithAnotherWorldSize) {
  stage::run_staged(
      3, [] { expect_error(error_of_init(3), ErrorCode::contract_violation, {2}, {"size 3", "size 4"}); },
      {.environment = [](int rank) { return rank == 2 ? Variables{{"WORLD_SIZE", "4"}} : Variables(); }});
}

/// The TCP ports on which the library listens. Gloo's, which stray_test.cc visits, do not close on exec.
std::vector<std::uint16_t> own_ports() {
  std::vector<std::uint16_t> ports;
  for (int fd = 0; fd < 1024; ++fd) {
    const auto option = [fd](int name) {
      int value = 0;
      socklen_t length = sizeof value;
      return ::getsockopt(fd, SOL_SOCKET, name, &value, &length) == 0 ? value : -1;
    };
    if (option(SO_ACCEPTCONN) == 1 && option(SO_DOMAIN) == AF_INET && ::fcntl(fd, F_GETFD) == FD_CLOEXEC)
      ports.push_back(detail::local_port(fd));
  }
  return ports;
}

TEST(Stranger, WithAnHttpRequestIsDroppedAndTheJobGoesOn) {
  stage::run_staged(2, [] {
    GroupCoordinator world = init({.cpu_backend = BackendKind::tcp, .device = Device::cpu()});
    std::vector<std::uint16_t> ports = own_ports();
    ASSERT_EQ(ports.size(), 1U);
    ports.push_back(static_cast<std::uint16_t>(std::stoi(std::getenv("MASTER_PORT"))));
    std::vector<detail::Fd> idle;
    for (const std::uint16_t port : ports) {
      const auto deadline = Clock::now() + 10s;
      idle.push_back(detail::connect_tcp("127.0.0.1", port, deadline));
      const detail::Fd probe = detail::connect_tcp("127.0.0.1", port, deadline);
      detail::write_all(
          probe.get(),
          "GET /healthz HTTP/1.1\r\nHost: 127.0.0.1\r\nUser-Agent: monitor/1.0\r\nAccept: */*\r\n"
          "Connection: close\r\n\r\n",
          deadline);
      EXPECT_EQ(error_of([&] { detail::read_exactly(probe.get(), 1, deadline); }).code(),
                ErrorCode::peer_lost);
    }
    expect_working(world);
    stage::meet(0, 2);
    GroupCoordinator again = world.shrink();
    EXPECT_EQ(again.size(), 2);
    expect_working(again);
  });
}

/// Ranks 0 and 1 have a host each, and ranks 2 and 3 share the one that `body` cuts off.
void run_with_partition(
    const std::function<void(GroupCoordinator& world, const std::function<void()>& cut)>& body) {
  const NetworkNamespaces network(3);
  if (const std::string why = network.obstacle_to_filters(); !why.empty()) GTEST_SKIP() << why;
  const auto cut = [&] {
    stage::meet(0, 4);
    if (testing::rank() == 0) {
      network.filter(2, "drop", "drop");
      stage::mark_fault();
    }
    stage::meet(1, 4);
  };
  const auto join_and_run = [&] {
    GroupCoordinator world = init({.timeout = 5s, .device = Device::cpu()});
    ASSERT_EQ(world.cpu_group().backend_name(), "shm+tcp");
    body(world, cut);
  };
  stage::run_staged(4, join_and_run,
                    {.environment = [&](int rank) { return network.environment(std::min(rank, 2)); }});
}

TEST(Partition, NamesTheHostsRanksAtTheDeadlineAndTheStoresSideGoesOn) {
  run_with_partition([](GroupCoordinator& world, const auto& cut) {
    const bool cut_off = world.rank() >= 2;
    expect_working(world);
    cut();
    std::vector<float> data(many);
    const Error error = error_of([&] { world.all_reduce(data, ReduceOp::sum, {.timeout = 1s}); });
    expect_within(2s);
    expect_error(error, ErrorCode::timeout, cut_off ? std::vector{0, 1} : std::vector{2, 3}, {"cut off"});
    if (cut_off) {
      expect_error(error_of([&] { world.shrink(); }), ErrorCode::unavailable, {0, 1}, {"minority"});
    } else {
      GroupCoordinator group = world.shrink();
      EXPECT_EQ(group.shrink_report().lost_ranks, (std::vector{2, 3}));
      expect_working(group);
    }
  });
}

TEST(Partition, EndsAWaitWithNoTimeout) {
  run_with_partition([](GroupCoordinator& world, const auto& cut) {
    auto across = world.split_group({{0, 2}, {1, 3}});
    cut();
    // The heartbeats that this causes are never acknowledged, which keeps keepalive probes from being sent.
    const Error error = error_of([&] { across->barrier({.timeout = no_timeout}); });
    // The world's timeout and five seconds, and the kernel's timers are coarse.
    expect_within(13s);
    expect_error(error, ErrorCode::peer_lost, {(world.rank() + 2) % 4}, {"cut off"});
  });
}

}  // namespace
}  // namespace collectives::test
