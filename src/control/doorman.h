#pragma once

#include <array>
#include <functional>
#include <list>
#include <optional>
#include <string>

#include "bootstrap/join.h"
#include "net/event_loop.h"

namespace collectives::detail {

/// What a new connection is for: the control link if `team` is 0, and otherwise a team's own use.
struct Purpose {
  std::uint64_t team = 0;
  std::uint64_t topic = 0;
};

/// Opens connections to a world's other ranks, and admits theirs. Whoever cannot show the world's
/// secret is dropped.
class Doorman {
 public:
  using Handler = std::function<void(int rank, Purpose, Fd)>;

  /// Construct it before the loop starts. `admit` runs on the loop's thread.
  Doorman(EventLoop& loop, const Admission& world, Handler admit);

  /// From any thread. `local` picks the Unix socket over TCP.
  Fd dial(int rank, bool local, Purpose purpose, TimePoint deadline) const;
  /// On the loop's thread, now and then: drops silent visitors and retries after a lack of descriptors.
  void tidy();

 private:
  struct Greeting {
    std::array<char, 64> secret{};
    std::int64_t rank = 0;
    Purpose purpose{};
  };
  struct Visitor {
    Fd socket;
    TimePoint arrived;
    std::optional<EventLoop::Watcher> watcher{};
    Greeting greeting{};
    std::size_t received = 0;
  };
  struct Door {
    int listener;
    std::optional<EventLoop::Watcher> watcher{};
    bool blocked = false;
  };

  void accept(Door& door);
  void listen_to(std::list<Visitor>::iterator visitor);

  EventLoop& loop_;
  const Admission& world_;
  Handler admit_;
  Greeting greeting_;
  std::array<Door, 2> doors_;
  std::list<Visitor> visitors_;
};

}  // namespace collectives::detail
