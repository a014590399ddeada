// Loading libfabric. That happens once in a process, so each test runs in a fresh one.
#include <collectives/error.h>
#include <gtest/gtest.h>

#include <csignal>
#include <iostream>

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

}  // namespace
}  // namespace collectives::test
