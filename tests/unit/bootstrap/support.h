#pragma once

#include <collectives/error.h>
#include <collectives/types.h>
#include <gmock/gmock.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <future>
#include <thread>
#include <vector>

#include "base/errors.h"
#include "net/socket.h"

namespace collectives::detail {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

/// For waits that must succeed, however loaded the machine is.
inline constexpr Milliseconds ample = std::chrono::seconds(60);
inline TimePoint in_ample_time() { return deadline_after(ample); }

template <class Call>
Error error_from(Call&& call) {
  try {
    call();
  } catch (const Error& error) {
    return error;
  }
  ADD_FAILURE() << "no Error was thrown";
  return {ErrorCode::aborted, "no Error was thrown"};
}

inline void expect_error(const Error& error, ErrorCode code, const std::string& text,
                         const std::vector<int>& culprits = {}) {
  EXPECT_EQ(error.code(), code) << error.what();
  EXPECT_THAT(error.what(), HasSubstr(text));
  EXPECT_EQ(error.culprits(), culprits) << error.what();
}

template <class Call>
auto in_background(Call call) {
  return std::async(std::launch::async, std::move(call));
}

/// Runs `body(index)` on `count` threads, and returns the results in order.
template <class Body>
auto on_threads(int count, const Body& body) {
  std::vector<std::future<decltype(body(0))>> running;
  running.reserve(count);
  for (int index = 0; index < count; ++index) {
    running.push_back(in_background([&body, index] { return body(index); }));
  }
  std::vector<decltype(body(0))> results;
  results.reserve(count);
  for (auto& thread : running) results.push_back(thread.get());
  return results;
}

template <class Condition>
void await(const Condition& condition) {
  for (const TimePoint deadline = in_ample_time(); !condition();) {
    ASSERT_LT(Clock::now(), deadline);
    std::this_thread::sleep_for(Milliseconds(1));
  }
}

inline sockaddr_in loopback_endpoint(std::uint16_t port) {
  return {
      .sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}, .sin_zero = {}};
}

/// A loopback port that is bound but not listening. A store can take it, but no other test is given it.
class ReservedPort {
 public:
  ReservedPort() {
    const int yes = 1;
    const sockaddr_in any_port = loopback_endpoint(0);
    if (::setsockopt(socket_.get(), SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes) != 0 ||
        ::bind(socket_.get(), reinterpret_cast<const sockaddr*>(&any_port), sizeof any_port) != 0) {
      throw_errno("reserve a port");
    }
  }

  std::uint16_t number() const { return local_port(socket_.get()); }
  std::string address() const { return "127.0.0.1:" + std::to_string(number()); }

 private:
  Fd socket_{::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)};
};

}  // namespace collectives::detail
