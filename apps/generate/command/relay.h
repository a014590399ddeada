// Prints the text of the ranks that `collectives generate --keep-going` has started.
#pragma once

#include <string_view>
#include <thread>

#include "command/output.h"

namespace collectives::tools {

/// A rank that is killed while it prints leaves no record of how far it came. So the first rank sends each
/// piece here with its offset in the text, its successor sends the text from the start, and the relay prints
/// each byte once.
class OutputRelay {
 public:
  /// The transcript counts the printed bytes, and must outlive it.
  explicit OutputRelay(Transcript& transcript);
  OutputRelay(const OutputRelay&) = delete;
  OutputRelay& operator=(const OutputRelay&) = delete;
  ~OutputRelay() { finish(); }

  /// Waits until what has been sent is printed.
  void finish();
  /// After finish(). A rank may have missed the last failure, since a successor can get the reply that its
  /// predecessor left unread.
  void check() const { output_.check(); }

  /// Child processes inherit it.
  int descriptor() const noexcept { return ranks_end_.get(); }

 private:
  void print_all();

  StandardOutput output_;
  detail::Fd own_end_;
  detail::Fd ranks_end_;
  std::thread thread_;
};

/// Returns once the relay has printed `text`, with 0 or the errno of the failure.
int send_to_relay(int descriptor, std::uint64_t offset, std::string_view text);

}  // namespace collectives::tools
