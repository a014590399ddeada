// What <collectives/channel.h> asks of every backend.
#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <csignal>
#include <deque>
#include <future>
#include <random>
#include <set>

#include "base/sizes.h"
#include "channels/fabric/fabric_channels.h"
#include "channels/gloo/gloo_channels.h"
#include "own_backend/unix_channels.h"
#include "support/built_backends.h"
#include "unit/channels/channel_end.h"

namespace collectives::test {
namespace {

using detail::mib;

class ChannelContract : public ::testing::TestWithParam<std::string> {
 protected:
  static void SetUpTestSuite() { ::setenv("FI_PROVIDER", fabric_test_provider, 1); }

  ~ChannelContract() override {
    if (child_ != 0) kill_peer();
  }

  static std::shared_ptr<ChannelProvider> provider() {
    if (GetParam() == "gloo") return detail::make_gloo_channels();
    if (GetParam() == "fabric") return detail::make_fabric_channels();
    return std::make_shared<own_backend::UnixChannels>();
  }

  /// Runs `body` on one end in a child process, which then ends without any clean-up. Returns the other end.
  std::unique_ptr<ChannelEnd> start_peer(const std::function<void(ChannelEnd&)>& body) {
    std::array<int, 2> sockets{};
    EXPECT_EQ(::socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, sockets.data()), 0);
    child_ = ::fork();
    const int rank = child_ == 0 ? 1 : 0;
    const detail::Fd socket(sockets[rank]);
    ::close(sockets[1 - rank]);
    const auto join = [&] {
      auto end = std::make_unique<ChannelEnd>(provider(), rank, 1 - rank);
      std::string address = "@" + (*end)->address();
      ::send(socket.get(), address.data(), address.size(), MSG_NOSIGNAL);
      address.resize(4096);
      address.resize(static_cast<std::size_t>(::recv(socket.get(), address.data(), address.size(), 0)));
      (*end)->connect(address.substr(1));
      return end;
    };
    if (child_ != 0) return join();
    try {
      const std::unique_ptr<ChannelEnd> end = join();
      body(*end);
      ::_exit(0);
    } catch (...) {
      ::_exit(1);
    }
  }

  int await_peer() {
    int status = 0;
    ::waitpid(std::exchange(child_, 0), &status, 0);
    return status;
  }

  void kill_peer() {
    ::kill(child_, SIGKILL);
    await_peer();
  }

 private:
  pid_t child_ = 0;
};

void exchange_in_random_sizes(ChannelEnd& end, std::size_t total, unsigned seed) {
  std::mt19937 dice(seed);
  const auto random_size = [&] { return 1 + dice() % (std::size_t{1} << (dice() % 19)); };
  while (end.bytes_written() < total || end.bytes_read() < total) {
    const std::size_t unwritten = total - end.bytes_written();
    const std::size_t written = unwritten == 0 ? 0 : end.write_some(std::min(unwritten, random_size()));
    if (written + end.read_some(random_size()) == 0) end.sleep(unwritten != 0);
  }
  end.flush();
}

TEST_P(ChannelContract, CarriesRandomSizesBothWaysWithSeveralPeersAtOnce) {
  const std::shared_ptr<ChannelProvider> hub = provider();
  std::deque<ChannelEnd> ends;
  for (const int peer : {0, 2}) {
    ChannelEnd& mine = ends.emplace_back(hub, 1, peer);
    connect_ends(mine, ends.emplace_back(provider(), peer, 1));
  }
  std::vector<std::future<void>> runs;
  runs.reserve(ends.size());
  for (ChannelEnd& end : ends)
    runs.push_back(
        std::async(std::launch::async, exchange_in_random_sizes, std::ref(end), 5 * mib, runs.size()));
  for (std::future<void>& run : runs) run.get();
}

TEST_P(ChannelContract, FillsUpAndFlushesWhileThePeerMakesNoCall) {
  ChannelEnd reader(provider(), 0, 1);
  ChannelEnd writer(provider(), 1, 0);
  connect_ends(reader, writer);
  // Many small writes must fit as well as a few large ones.
  for (std::size_t total = 1; total <= 100; ++total) writer.write_up_to(total);
  while (writer.write_some(50'000) != 0 || writer.sleep_for(true, 200))
    ASSERT_LT(writer.bytes_written(), 16 * mib);
  writer.flush();

  const std::size_t total = writer.bytes_written() + 2 * mib;
  std::future<void> reading = std::async(std::launch::async, [&] { reader.read_up_to(total); });
  writer.write_up_to(total);
  reading.get();
  EXPECT_EQ(reader.read_some(1), 0);
}

TEST_P(ChannelContract, WakesAReaderForEachByteAndOtherwiseLetsItSleep) {
  const auto end = start_peer([](ChannelEnd& peer) {
    for (std::size_t total = 1; true; ++total) {
      peer.read_up_to(total);
      peer.write_up_to(total);
    }
  });
  for (std::size_t total = 1; total <= 200; ++total) {
    end->write_up_to(total);
    end->read_up_to(total);
  }
  for (int late = 0; end->sleep_for(false, 50); ++late) ASSERT_LT(late, 5);
}

TEST_P(ChannelContract, DeliversWhatWasFlushedBeforeAnExit) {
  constexpr std::size_t total = 100'000;
  const auto end = start_peer([](ChannelEnd& peer) {
    peer.write_up_to(total);
    peer.flush();
  });
  ASSERT_EQ(await_peer(), 0);
  end->read_up_to(total);
  EXPECT_THROW(end->read_up_to(total + 1), std::exception);
}

TEST_P(ChannelContract, ThrowsWhenThePeerDiesInTheMiddleOfATransfer) {
  const auto end = start_peer([](ChannelEnd& peer) { exchange_in_random_sizes(peer, SIZE_MAX, 1); });
  end->write_up_to(100'000);
  end->read_up_to(2 * mib);
  kill_peer();
  EXPECT_THROW(end->write_up_to(64 * mib), std::exception);
  EXPECT_THROW(end->read_up_to(64 * mib), std::exception);
}

TEST_P(ChannelContract, CanBeDestroyedWhileItConnects) {
  for (const int rank : {0, 1}) {
    ChannelEnd absent(provider(), 1 - rank, rank);
    ChannelEnd end(provider(), rank, 1 - rank);
    end->connect(absent->address());
    end.write_some(10);
    end.sleep_for(false, 20);
    EXPECT_EQ(end.read_some(1), 0);
  }
}

TEST_P(ChannelContract, RefusesAMalformedAddress) {
  ChannelEnd end(provider(), 1, 0);
  EXPECT_THROW(end->connect("?"), std::exception);
}

std::set<int> sockets_kept_on_exec() {
  std::set<int> sockets;
  for (int descriptor = 0; descriptor < 256; ++descriptor) {
    sockaddr_storage name{};
    socklen_t length = sizeof name;
    const bool has_name = ::getsockname(descriptor, reinterpret_cast<sockaddr*>(&name), &length) == 0 &&
                          length > sizeof name.ss_family;
    if (has_name && ::fcntl(descriptor, F_GETFD) == 0) sockets.insert(descriptor);
  }
  return sockets;
}

TEST_P(ChannelContract, LeavesNoConnectionToAChildAndSurvivesItsExit) {
  const std::set<int> before = sockets_kept_on_exec();
  auto first = std::make_unique<ChannelEnd>(provider(), 0, 1);
  auto second = std::make_unique<ChannelEnd>(provider(), 1, 0);
  connect_ends(*first, *second);
  const auto exchange = [&](std::size_t total) {
    for (const auto& [from, to] :
         {std::pair(first.get(), second.get()), std::pair(second.get(), first.get())}) {
      from->write_up_to(total);
      to->read_up_to(total);
    }
  };
  exchange(1);
  // Gloo's spare pairs close a moment after the first one works.
  for (int tries = 0; tries < 500 && sockets_kept_on_exec() != before; ++tries) ::poll(nullptr, 0, 10);
  EXPECT_EQ(sockets_kept_on_exec(), before);

  const pid_t child = ::fork();
  if (child == 0) {
    first.reset();
    second.reset();
    ::_exit(0);
  }
  int status = -1;
  ::waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  exchange(1000);
}

INSTANTIATE_TEST_SUITE_P(Backends, ChannelContract, ::testing::ValuesIn(with_optional_backends({"unix"})),
                         [](const auto& test) { return test.param; });

}  // namespace
}  // namespace collectives::test
