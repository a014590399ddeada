// Strangers that reach one of Gloo's ports before the peer that it was opened for.
#include <poll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cstring>

#include "base/fd.h"
#include "faults/stage.h"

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
  if (thread.data() == std::string_view("coll-connect") && refuses_next_dial.exchange(false)) {
    std::memcpy(&refused_address.emplace(Address{.length = length}).storage, address, length);
    errno = ECONNREFUSED;
    return -1;
  }
  return static_cast<int>(::syscall(SYS_connect, socket, address, length));
}

namespace collectives::test {
namespace {

const GroupOptions over_gloo = {.cpu_backend = BackendKind::gloo};

TEST(Strays, DoNotKeepAGroupFromForming) {
  stage::run_staged(3, [] {
    GroupCoordinator world = init({.cpu_backend = BackendKind::shm, .device = Device::cpu()});
    for (const Stray kind : {Stray::stays_silent, Stray::hangs_up, Stray::speaks_http}) {
      // Which end of a pair listens depends on the ports, so both get a visit, and then only one.
      for (const bool visits_all : {true, false}) {
        stray_kind = kind;
        strays_to_come = visits_all || world.rank() == 1 ? 2 : 0;
        GroupCoordinator group = world.split_group({world.ranks()}, over_gloo).value();
        EXPECT_EQ(strays_to_come, 0);
        std::vector<float> ones(many, 1);  // only large messages use Gloo's own connections
        group.all_reduce(ones);
        EXPECT_EQ(ones, std::vector<float>(many, 3));
      }
    }
  });
}

TEST(Strays, ThatNeverStopAreAnErrorAndNoHang) {
  stage::run_staged(2, [] {
    GroupCoordinator world = init({.cpu_backend = BackendKind::shm, .device = Device::cpu()});
    stray_kind = Stray::hangs_up;
    strays_to_come = 20;
    const Error error = error_of([&] { world.split_group({world.ranks()}, over_gloo); });
    EXPECT_EQ(error.code(), ErrorCode::peer_lost);
    EXPECT_NE(std::string(error.what()).find("Gloo says"), std::string::npos) << error.what();
  });
}

TEST(Strays, MayStillComeForAPairThatWasGivenUp) {
  const auto body = [] {
    GroupCoordinator world = init({.cpu_backend = BackendKind::shm, .device = Device::cpu()});
    refuses_next_dial = true;
    GroupCoordinator group = world.split_group({world.ranks()}, over_gloo).value();
    // A pair's own port has closed by now.
    if (refused_address && pairs_share_a_listener) {
      const detail::Fd late = dial_pair(*refused_address, 0);
      ::shutdown(late.get(), SHUT_WR);
      pollfd hang_up{.fd = late.get(), .events = POLLIN, .revents = 0};
      EXPECT_EQ(::poll(&hang_up, 1, 20'000), 1);
    }
    std::vector<float> refusals(many, refused_address ? 1 : 0);
    group.all_reduce(refusals);
    EXPECT_GE(refusals.back(), 1);
  };
  // Freed memory is overwritten at once, so that a use of it shows without a sanitizer.
  const auto environment = [](int) -> std::map<std::string, std::string> {
    return {{"GLIBC_TUNABLES", "glibc.malloc.perturb=165:glibc.malloc.tcache_count=0"}};
  };
  stage::run_staged(2, body, {.environment = environment});
}

}  // namespace
}  // namespace collectives::test
