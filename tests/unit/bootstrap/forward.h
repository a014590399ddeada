#pragma once

#include <poll.h>

#include <array>

#include "net/retry.h"
#include "unit/bootstrap/support.h"

namespace collectives::detail {

/// Relays one connection, as a proxy would, until either end closes it. Returns the bytes of both directions.
inline std::string forward_one_connection(const Fd& listener, const std::string& address,
                                          std::uint16_t port) {
  wait_ready(listener.get(), POLLIN, in_ample_time());
  std::array<Fd, 2> ends{accept_connection(listener.get()), Fd()};
  for (const Retry retry(in_ample_time()); !ends[1];) {
    try {
      ends[1] = connect_tcp(address, port, in_ample_time());
    } catch (const Error&) {
      if (!retry.pause()) throw;
    }
  }
  std::string seen;
  std::array<char, 4096> buffer{};
  std::array<pollfd, 2> waits{{{ends[0].get(), POLLIN, 0}, {ends[1].get(), POLLIN, 0}}};
  try {
    while (::poll(waits.data(), waits.size(), static_cast<int>(ample.count())) != 0) {
      for (std::size_t from = 0; from < 2; ++from) {
        const std::string_view bytes(buffer.data(), read_some(ends[from].get(), buffer));
        write_all(ends[1 - from].get(), bytes, in_ample_time());
        seen += bytes;
      }
    }
  } catch (const Error& error) {
    EXPECT_EQ(error.code(), ErrorCode::peer_lost);
  }
  return seen;
}

}  // namespace collectives::detail
