#include "net/tcp_health.h"

#include <linux/sockios.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

namespace collectives::detail {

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
  tcp_info info{};
  socklen_t size = sizeof info;
  if (::getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &size) != 0) return false;
  // A packet that this host's own firewall or routes drop is not retransmitted, and only backs off.
  return info.tcpi_retransmits > 0 || (info.tcpi_backoff > 0 && info.tcpi_snd_wnd >= info.tcpi_snd_mss);
}

bool has_unsent_bytes(int socket) {
  int bytes = 0;
  return ::ioctl(socket, SIOCOUTQNSD, &bytes) == 0 && bytes > 0;
}

}  // namespace collectives::detail
