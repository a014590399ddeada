// What is particular to libfabric. It is loaded once in a process, so tests of that run in a fresh one.
#include <collectives/error.h>
#include <gtest/gtest.h>
#include <poll.h>
#include <sys/socket.h>

#include <csignal>
#include <iostream>

#include "base/wire.h"
#include "channels/fabric/fabric_channels.h"
#include "support/built_backends.h"
#include "unit/channels/channel_end.h"

namespace collectives::test {
namespace {

std::vector<sighandler_t> signal_handlers() {
  std::vector<sighandler_t> handlers;
  for (int signal = 1; signal < NSIG; ++signal) {
    struct sigaction action{};
    ::sigaction(signal, nullptr, &action);
    handlers.push_back(action.sa_handler);
  }
  return handlers;
}

[[noreturn]] void exit_with_a_fabric_channel_open() {
  ::setenv("FI_PROVIDER", fabric_test_provider, 1);
  const std::vector<sighandler_t> before = signal_handlers();
  const ChannelEnd end(detail::make_fabric_channels(), 0, 1);
  std::exit(signal_handlers() == before ? 0 : 1);
}

[[noreturn]] void exit_with_the_error_of_an_unknown_provider() {
  ::setenv("FI_PROVIDER", "pigeons", 1);
  try {
    detail::make_fabric_channels();
  } catch (const Error& error) {
    std::cerr << error.what();
    ::_exit(error.code() == ErrorCode::unavailable ? 0 : 1);
  }
  ::_exit(1);
}

TEST(Fabric, LeavesTheProgramsSignalHandlersAlone) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(exit_with_a_fabric_channel_open(), ::testing::ExitedWithCode(0), "");
}

TEST(Fabric, SaysWhenTheChosenProviderDoesNotExist) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(exit_with_the_error_of_an_unknown_provider(), ::testing::ExitedWithCode(0),
              "FI_PROVIDER=\"pigeons\"");
}

TEST(Fabric, IgnoresStraysOnItsPortAndMessagesWithoutTheToken) {
  ::setenv("FI_PROVIDER", fabric_test_provider, 1);
  ChannelEnd end(detail::make_fabric_channels(), 0, 1);
  const std::string address = end->address();
  detail::WireReader reader(address);
  const auto token = reader.get<std::uint64_t>();
  const auto port = reader.get<std::string>();
  const auto visit = [&](std::string_view words) {
    detail::Fd stray(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
    EXPECT_EQ(::connect(stray.get(), reinterpret_cast<const sockaddr*>(port.data()), port.size()), 0);
    EXPECT_EQ(::send(stray.get(), words.data(), words.size(), MSG_NOSIGNAL), std::ssize(words));
    return stray;
  };
  const detail::Fd leaving = visit("");
  ::shutdown(leaving.get(), SHUT_WR);
  const detail::Fd silent = visit("");
  const detail::Fd speaking = visit("GET /metrics HTTP/1.1\r\nHost: localhost\r\nAccept: */*\r\n\r\n");
  ChannelEnd stranger(detail::make_fabric_channels(), 1, 0);
  stranger->connect(detail::encode(token + 1, port));
  stranger.write_up_to(10);

  ChannelEnd peer(detail::make_fabric_channels(), 1, 0);
  connect_ends(end, peer);
  peer.write_up_to(5);
  end.read_up_to(5);
  EXPECT_EQ(end.read_some(10), 0);
  EXPECT_FALSE(stranger->flush());

  // libfabric 1.17 leaks a connection that is still pending when its port closes.
  for (const detail::Fd* stray : {&leaving, &silent, &speaking}) {
    ::shutdown(stray->get(), SHUT_WR);
    EXPECT_TRUE(
        detail::wait_ready(stray->get(), POLLRDHUP, detail::deadline_after(std::chrono::seconds(20))));
  }
}

}  // namespace
}  // namespace collectives::test
