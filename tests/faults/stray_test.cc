// Strangers that reach one of Gloo's ports before the peer that it was opened for.
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>

#include "core/fd.h"
#include "faults/stage.h"

namespace {

enum class Stray { stays_silent, hangs_up, speaks_http };

Stray stray_kind = Stray::stays_silent;
std::atomic<int> strays_to_come = 0;

void visit_as_stray(int listener) {
  static std::vector<collectives::detail::Fd> visitors;
  sockaddr_storage address{};
  socklen_t length = sizeof address;
  ASSERT_EQ(::getsockname(listener, reinterpret_cast<sockaddr*>(&address), &length), 0);
  collectives::detail::Fd visitor(::socket(address.ss_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  ASSERT_EQ(::connect(visitor.get(), reinterpret_cast<sockaddr*>(&address), length), 0);
  if (stray_kind == Stray::speaks_http) {
    constexpr std::string_view request = "GET /metrics HTTP/1.1\r\nHost: localhost\r\nAccept: */*\r\n\r\n";
    ASSERT_EQ(::send(visitor.get(), request.data(), request.size(), MSG_NOSIGNAL), std::ssize(request));
  }
  if (stray_kind != Stray::hangs_up) visitors.push_back(std::move(visitor));
}

}  // namespace

// Takes the place of the C library's, so that a stranger is always first. Only Gloo asks for a backlog of 1.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): the C library's names are reserved
extern "C" int listen(int listener, int backlog) noexcept {
  const auto result = static_cast<int>(::syscall(SYS_listen, listener, backlog));
  if (result == 0 && backlog == 1 && strays_to_come > 0) {
    --strays_to_come;
    visit_as_stray(listener);
  }
  return result;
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
    strays_to_come = 1000;
    const Error error = error_of([&] { world.split_group({world.ranks()}, over_gloo); });
    EXPECT_EQ(error.code(), ErrorCode::peer_lost);
    EXPECT_NE(std::string(error.what()).find("Gloo says"), std::string::npos) << error.what();
  });
}

}  // namespace
}  // namespace collectives::test
