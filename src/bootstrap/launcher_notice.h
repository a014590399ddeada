// What a rank tells a `collectives run` that starts newcomers. The launcher gives each of its processes a
// socket's name and a number of its own, as "name/number/job", in COLLECTIVES_LAUNCHER_SOCKET.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "base/fd.h"

namespace collectives::detail {

struct Notice {
  enum class Kind : char {
    joined,      ///< init() has returned.
    not_needed,  ///< The job has ended without this newcomer.
    gave_up,     ///< The newcomer cannot join, and another would fare no better.
    left_out,    ///< The job goes on without the process, which may be stopped or stuck.
  };

  Kind kind = Kind::joined;
  /// The COLLECTIVES_LAUNCHER_SOCKET of the process that it is about. Empty for the sender.
  std::string subject{};
  /// With `joined`, JobFacts::id.
  std::uint64_t job = 0;
};

/// The only job that the launcher's newcomer may join, or zero if the launcher knows of none.
std::uint64_t job_id_in(std::string_view socket);

/// Does nothing if `socket` is empty, or no launcher listens there.
void tell_launcher(std::string_view socket, const Notice& notice);

/// The launcher's end.
class NoticeBox {
 public:
  NoticeBox();

  /// For a new process.
  std::string make_socket_variable(std::uint64_t job);
  /// Readable when there is a notice.
  int fd() const noexcept { return listener_.get(); }
  std::optional<Notice> next();

 private:
  std::string name_;
  Fd listener_;
  int processes_ = 0;
};

}  // namespace collectives::detail
