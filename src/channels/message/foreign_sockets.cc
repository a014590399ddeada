#include "channels/message/foreign_sockets.h"

#include <dirent.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <algorithm>
#include <charconv>
#include <cstring>
#include <memory>

namespace collectives::detail {
namespace {

/// Family and port lie at the same place in both kinds of address.
bool is_same_ip_endpoint(const sockaddr_in6& left, const std::string& bytes) {
  sockaddr_in6 right{};
  std::memcpy(&right, bytes.data(), std::min(bytes.size(), sizeof right));
  if (left.sin6_family != right.sin6_family || left.sin6_port != right.sin6_port) return false;
  if (left.sin6_family == AF_INET) return std::memcmp(&left, &right, offsetof(sockaddr_in, sin_zero)) == 0;
  return left.sin6_family == AF_INET6 &&
         std::memcmp(&left.sin6_addr, &right.sin6_addr, sizeof(in6_addr)) == 0;
}

bool has_an_end_among(int socket, std::span<const std::string> endpoints) {
  for (const bool is_local : {true, false}) {
    sockaddr_in6 end{};
    socklen_t length = sizeof end;
    auto* const address = reinterpret_cast<sockaddr*>(&end);
    if ((is_local ? ::getsockname(socket, address, &length) : ::getpeername(socket, address, &length)) != 0)
      return false;
    if (std::ranges::any_of(endpoints, [&](const auto& other) { return is_same_ip_endpoint(end, other); }))
      return true;
  }
  return false;
}

}  // namespace

void close_sockets_on_exec(std::span<const std::string> endpoints) {
  const std::unique_ptr<DIR, int (*)(DIR*)> folder(::opendir("/proc/self/fd"), ::closedir);
  if (!folder) return;
  while (const dirent* entry = ::readdir(folder.get())) {
    const std::string_view name = entry->d_name;
    int descriptor = -1;
    std::from_chars(name.begin(), name.end(), descriptor);
    if (has_an_end_among(descriptor, endpoints)) ::fcntl(descriptor, F_SETFD, FD_CLOEXEC);
  }
}

}  // namespace collectives::detail
