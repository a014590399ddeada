#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/clock.h"
#include "bootstrap/store/round.h"

namespace collectives::detail {

/// Keeps a second job that was given the same port out of the rendezvous of the job that hosts the store. No
/// variable tells such jobs apart, so the guard goes by which processes have met here before.
class JobGuard {
 public:
  /// Guards no rendezvous.
  JobGuard() = default;
  /// Guards each rendezvous whose key starts with `prefix`, unless that is empty. `host` is the
  /// Claim::process of the process that hosts the store.
  JobGuard(std::string prefix, std::uint64_t host, TimePoint settled)
      : prefix_(std::move(prefix)), host_(host), settled_(settled) {}

  /// Refuses a newcomer that claims rank 0, or a rank whose holder is still connected. While the host is in
  /// `round`, every claim is let in, and the round itself finds those that collide.
  std::optional<Error> objection(const std::string& key, const Claim& claim, const Round& round,
                                 const std::function<bool(ClientId)>& is_connected) const;
  /// For a claim whose round has failed. The holders in a large job keep no connection, so a claim to one of
  /// their ranks is first let in as a possible replacement, and is refused only now.
  std::optional<Error> late_objection(const std::string& key, const Claim& claim, const Round& round) const;
  /// A round ends no sooner, so that it sees every claim that was waiting for the store to come up.
  TimePoint earliest_end(const std::string& key, const Round& round) const;
  /// Notes who holds the ranks of a round that has succeeded. Returns whether their connections should stay.
  bool record(const std::string& key, const Round& round);

 private:
  struct Holder {
    ClientId client = 0;
    std::uint64_t process = 0;
    std::string description;
  };

  bool guards(const std::string& key) const { return !prefix_.empty() && key.starts_with(prefix_); }
  bool is_known(std::uint64_t process) const;

  std::string prefix_;
  std::uint64_t host_ = 0;
  TimePoint settled_{};
  /// By key and rank, for the host's last rendezvous under each key.
  std::map<std::string, std::vector<Holder>> holders_;
};

}  // namespace collectives::detail
