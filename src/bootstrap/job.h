// A process's tie to its job. It outlasts any one set of members.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "base/config.h"
#include "base/wire.h"
#include "bootstrap/addresses.h"
#include "bootstrap/find_store.h"

namespace collectives::detail {

class Lobby;

struct JoinOptions {
  /// Its timeout bounds the whole join.
  Config config;
  /// Tells apart worlds that start at the same time.
  std::string name;
  /// Bytes for every other rank to read.
  std::string note;
  /// In words: what a newcomer must have in common with the members, besides the library's version.
  std::string settings{};
};

/// What is fixed when a job starts. Newcomers are told.
struct JobFacts {
  void write(WireWriter& writer) const;
  static JobFacts read(WireReader& reader);

  /// Random, and no secret.
  std::uint64_t id = 0;
  /// The library's version, and JoinOptions::settings.
  std::string terms{};
  /// The key and the size of the first rendezvous.
  std::string join_key{};
  int first_size = 1;
  /// The StoreClient::instance() of the store where that took place, or zero.
  std::uint64_t first_store = 0;
  std::uint8_t store_is_launchers = 0;
  std::uint8_t started_on_one_host = 0;
};

struct Job {
  Job(LaunchInfo launch_info, JoinOptions join_options, bool has_outer_store);
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  ~Job();

  /// What admits a process to the job's stores. A world of one looks for it only if it grows.
  const std::string& secret();
  Logger logger() const noexcept { return options.config.logger(self.world_rank); }
  /// Whether there is a TCP port at which newcomers could ask.
  bool has_port() const noexcept { return home.port != 0; }
  /// Notes this process's connection to a store, by which it learns its best address.
  void enter(const StoreClient& client);

  LaunchInfo launch;
  JoinOptions options;
  Interfaces interfaces;
  /// Without listeners.
  Identity self;
  JobFacts facts;
  /// Where this process looks for the job's first store.
  StoreAddress home;
  StoreHandle store;
  /// A newcomer's: where it may find a store, when it began to wait, and how many invitations it has had.
  std::vector<StoreAddress> doors;
  TimePoint waiting_since{};
  int invitations = 0;
  /// Made when a member first looks for newcomers.
  std::unique_ptr<Lobby> lobby;

 private:
  bool has_outer_store_;
  std::optional<std::string> secret_;
};

}  // namespace collectives::detail
