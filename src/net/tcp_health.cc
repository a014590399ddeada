#include "net/tcp_health.h"

#include <linux/sockios.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <algorithm>

namespace collectives::detail {
namespace {

/// All zeros if it cannot be read.
tcp_info kernel_view_of(int socket) {
  tcp_info info{};
  socklen_t size = sizeof info;
  ::getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &size);
  return info;
}

}  // namespace

void close_when_cut_off(int socket, Milliseconds limit) {
  using std::chrono::seconds;
  const auto set = [socket](int level, int option, int value) {
    ::setsockopt(socket, level, option, &value, sizeof value);
  };
  set(SOL_SOCKET, SO_KEEPALIVE, 1);
  set(IPPROTO_TCP, TCP_KEEPIDLE, static_cast<int>(limit / seconds(2)));
  set(IPPROTO_TCP, TCP_KEEPINTVL, static_cast<int>(limit / seconds(10)));
  // Keepalive probes are sent only while nothing else is unacknowledged. This limit covers both cases.
  set(IPPROTO_TCP, TCP_USER_TIMEOUT, static_cast<int>(limit.count()));
}

bool loses_packets(int socket) {
  const tcp_info info = kernel_view_of(socket);
  // A packet that this host's own firewall or routes drop is not retransmitted, and only backs off.
  return info.tcpi_retransmits > 0 || (info.tcpi_backoff > 0 && info.tcpi_snd_wnd >= info.tcpi_snd_mss);
}

bool is_cut_off(int socket, Milliseconds limit) {
  const tcp_info info = kernel_view_of(socket);
  return Milliseconds(std::min(info.tcpi_last_ack_recv, info.tcpi_last_data_recv)) >= limit &&
         loses_packets(socket);
}

bool has_unsent_bytes(int socket) {
  int bytes = 0;
  return ::ioctl(socket, SIOCOUTQNSD, &bytes) == 0 && bytes > 0;
}

}  // namespace collectives::detail
