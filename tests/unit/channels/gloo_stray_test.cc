// Strangers that reach one of Gloo's ports before the peer that it was opened for.
#include <collectives/error.h>
#include <gtest/gtest.h>
#include <malloc.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cstring>

#include "base/fd.h"
#include "channels/gloo/gloo_channels.h"
#include "unit/channels/channel_end.h"

namespace {

enum class Stray { stays_silent, hangs_up, speaks_http };

Stray stray_kind = Stray::stays_silent;
std::atomic<int> strays_to_come = 0;
std::atomic<bool> pairs_share_a_listener = false;
std::atomic<bool> refuses_next_dial = false;

struct Address {
  sockaddr_storage storage{};
  socklen_t length = sizeof storage;

  sockaddr* get() { return reinterpret_cast<sockaddr*>(&storage); }
};

std::optional<Address> refused_address;

/// A listener that pairs share is first told the number of the pair. They count from 0.
collectives::detail::Fd dial_pair(Address address, std::int64_t pair) {
  collectives::detail::Fd visitor(::socket(address.storage.ss_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  EXPECT_EQ(::connect(visitor.get(), address.get(), address.length), 0);
  if (pairs_share_a_listener) {
    EXPECT_EQ(::send(visitor.get(), &pair, sizeof pair, MSG_NOSIGNAL), ssize_t{sizeof pair});
  }
  return visitor;
}

void visit_as_stray(int listener, std::int64_t pair) {
  static std::vector<collectives::detail::Fd> visitors;
  Address address;
  ASSERT_EQ(::getsockname(listener, address.get(), &address.length), 0);
  collectives::detail::Fd visitor = dial_pair(address, pair);
  if (stray_kind == Stray::speaks_http) {
    constexpr std::string_view request = "GET /metrics HTTP/1.1\r\nHost: localhost\r\nAccept: */*\r\n\r\n";
    ASSERT_EQ(::send(visitor.get(), request.data(), request.size(), MSG_NOSIGNAL), std::ssize(request));
  }
  if (stray_kind != Stray::hangs_up) visitors.push_back(std::move(visitor));
}

}  // namespace

// Takes the place of the C library's, so that a stranger is always first. Only Gloo asks for a backlog of 1,
// or of -1 where its pairs share the listener.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): the C library's names are reserved
extern "C" int listen(int listener, int backlog) noexcept {
  const auto result = static_cast<int>(::syscall(SYS_listen, listener, backlog));
  if (result != 0 || (backlog != 1 && backlog != -1)) return result;
  pairs_share_a_listener = backlog == -1;
  for (int pair = 0; strays_to_come > 0 && (pair == 0 || pairs_share_a_listener); ++pair) {
    --strays_to_come;
    visit_as_stray(listener, pair);
  }
  return result;
}

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): as above
extern "C" int connect(int socket, const sockaddr* address, socklen_t length) {
  std::array<char, 16> thread{};
  ::prctl(PR_GET_NAME, thread.data());
  if (thread.data() == std::string_view("coll-gloo-recv") && refuses_next_dial.exchange(false)) {
    std::memcpy(&refused_address.emplace(Address{.length = length}).storage, address, length);
    errno = ECONNREFUSED;
    return -1;
  }
  return static_cast<int>(::syscall(SYS_connect, socket, address, length));
}

namespace collectives::test {
namespace {

/// Has a stray come first for each of the first `strays` pairs that the end makes.
std::unique_ptr<ChannelEnd> visited_end(int rank, int strays) {
  strays_to_come = strays;
  auto end = std::make_unique<ChannelEnd>(detail::make_gloo_channels(), rank, 1 - rank);
  EXPECT_EQ(strays_to_come, 0);
  return end;
}

void expect_to_carry(ChannelEnd& first, ChannelEnd& second) {
  first.write_up_to(300'000);
  second.write_up_to(300'000);
  first.read_up_to(300'000);
  second.read_up_to(300'000);
}

TEST(Strays, DoNotKeepAChannelFromConnecting) {
  for (const Stray kind : {Stray::stays_silent, Stray::hangs_up, Stray::speaks_http}) {
    // Which end of a pair listens depends on the ports, so both get a visit, and then only one.
    for (const bool visits_both : {true, false}) {
      stray_kind = kind;
      const auto first = visited_end(0, 2);
      const auto second = visited_end(1, visits_both ? 2 : 0);
      connect_ends(*first, *second);
      expect_to_carry(*first, *second);
    }
  }
}

TEST(Strays, ThatSpeakGlooAndKnowTheTokenAreRefused) {
  for (const int rank : {0, 1}) {
    ChannelEnd honest(detail::make_gloo_channels(), rank, 1 - rank);
    ChannelEnd stray(detail::make_gloo_channels(), 1 - rank, rank);
    // An address ends with the numbers that only its peer is told.
    std::string guess = honest->address();
    std::fill(guess.end() - 3 * sizeof(std::uint64_t), guess.end(), '\0');
    honest->connect(stray->address());
    stray->connect(guess);
    // An end that has been turned away, or has given up, moves nothing.
    const auto moved = [](const auto& move) -> std::size_t {
      try {
        return move();
      } catch (const Error&) {
        return 0;
      }
    };
    for (int round = 0; round < 20; ++round) {
      moved([&] { return stray.write_some(100); });
      ASSERT_EQ(moved([&] { return honest.write_some(100) + honest.read_some(100); }), 0);
      honest.sleep_for(true, 20);
    }
  }
}

TEST(Strays, ThatTakeEveryPairAreAnError) {
  stray_kind = Stray::hangs_up;
  const auto first = visited_end(0, 3);
  const auto second = visited_end(1, 3);
  connect_ends(*first, *second);
  // The library tells the other end, which may notice nothing by itself.
  for (const auto deadline = detail::deadline_after(std::chrono::seconds(30));
       detail::Clock::now() < deadline;) {
    try {
      for (ChannelEnd* end : {first.get(), second.get()}) {
        end->read_some(1);
        end->sleep_for(false, 5);
      }
    } catch (const std::exception& error) {
      EXPECT_NE(std::string(error.what()).find("Gloo says"), std::string::npos) << error.what();
      return;
    }
  }
  ADD_FAILURE() << "neither end failed";
}

TEST(Strays, MayStillComeForAPairThatWasGivenUp) {
  // Freed memory is overwritten at once, so that a use of it shows without a sanitizer.
  ::mallopt(M_PERTURB, 165);
  const std::array providers = {detail::make_gloo_channels(), detail::make_gloo_channels()};
  {
    ChannelEnd first(providers[0], 0, 1);
    ChannelEnd second(providers[1], 1, 0);
    refuses_next_dial = true;
    connect_ends(first, second);
    expect_to_carry(first, second);
  }
  ASSERT_TRUE(refused_address);
  // A pair's own port has closed by now.
  for (int pair = 0; pair < 3 && pairs_share_a_listener; ++pair) {
    const detail::Fd late = dial_pair(*refused_address, pair);
    ::shutdown(late.get(), SHUT_WR);
  }
  ChannelEnd first(providers[0], 0, 1);
  ChannelEnd second(providers[1], 1, 0);
  connect_ends(first, second);
  expect_to_carry(first, second);
}

}  // namespace
}  // namespace collectives::test
