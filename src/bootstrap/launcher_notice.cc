#include "bootstrap/launcher_notice.h"

#include "base/text.h"
#include "base/wire.h"
#include "net/socket.h"

namespace collectives::detail {
namespace {

/// A notice is padded to this, and written just after its connection is made.
constexpr std::size_t notice_bytes = 128;
constexpr Milliseconds notice_patience{250};

}  // namespace

void tell_launcher(std::string_view socket, const Notice& notice) {
  if (socket.empty()) return;
  std::string bytes = encode(notice.kind, notice.subject.empty() ? socket : notice.subject, notice.job);
  bytes.resize(notice_bytes);
  try {
    const TimePoint deadline = deadline_after(notice_patience);
    write_all(connect_local(socket.substr(0, socket.find('/')), deadline).get(), bytes, deadline);
  } catch (const Error&) {
    return;  // it is on another host, or gone
  }
}

std::uint64_t job_id_in(std::string_view socket) {
  return static_cast<std::uint64_t>(parse_integer(socket.substr(socket.rfind('/') + 1)).value_or(0));
}

NoticeBox::NoticeBox() : name_("collectives-run-" + random_hex(12)), listener_(listen_local(name_)) {}

std::string NoticeBox::make_socket_variable(std::uint64_t job) {
  return fmt::format("{}/{}/{}", name_, processes_++, static_cast<std::int64_t>(job));
}

std::optional<Notice> NoticeBox::next() {
  while (const Fd caller = accept_connection(listener_.get())) {
    if (!peer_is_same_user(caller.get())) continue;
    try {
      const std::string bytes = read_exactly(caller.get(), notice_bytes, deadline_after(notice_patience));
      WireReader reader(bytes);
      return Notice{reader.get<Notice::Kind>(), reader.get<std::string>(), reader.get<std::uint64_t>()};
    } catch (const Error&) {
      continue;  // the sender was killed or stopped in between
    }
  }
  return std::nullopt;
}

}  // namespace collectives::detail
