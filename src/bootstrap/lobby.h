// Where the members of a job find the newcomers that wait for it.
//
// Those wait in a store, and no one store matters. The first member of each host looks into the one at the
// job's port on that host, and starts it if there is none. One member also looks at the address where the job
// began.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "bootstrap/admission.h"

namespace collectives::detail {

/// Each visit to a store has a thread, so a store that is stopped or cut off holds nothing up. One thread at
/// a time uses this.
class Lobby {
 public:
  struct Search {
    bool on_own_host = false;
    bool at_home = false;
    /// A rank that was started again, and waits for the others to start, becomes a newcomer if it is one of
    /// these.
    std::vector<int> lost_ranks{};
  };

  static Lobby& of(Job& job);

  explicit Lobby(Job& job);
  ~Lobby();

  /// The packed Applications, as the stores last listed them. It waits for `limit` at most, and only for
  /// stores that answered the last time.
  std::vector<std::string> look(const Admission& world, const Search& search, Milliseconds limit);
  /// Returns false if the newcomer or its store has gone.
  bool invite(const std::string& application, std::string_view invitation);
  /// Tells those that still wait who the members now are. It does not wait.
  void announce(const Admission& world);

 private:
  class Door;

  Job& job_;
  std::unique_ptr<Door> own_;
  std::unique_ptr<Door> home_;
};

}  // namespace collectives::detail
