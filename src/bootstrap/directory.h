// What a running job posts in a store for its newcomers: their terms, and some of its members.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "bootstrap/admission.h"

namespace collectives::detail {

struct Directory {
  struct Entry {
    std::vector<std::string> addresses;
    std::uint16_t port = 0;
  };

  JobFacts facts;
  // As in Membership.
  std::string secret;
  int generation = 0;
  /// If the members listen on loopback alone, their Identity::network.
  std::string network;
  /// At most 64, spread over the world.
  std::vector<Entry> members;
};

Directory directory_of(const Admission& world);
void write_directory(StoreClient& store, std::string_view world_name, const Directory& directory,
                     TimePoint deadline);
/// Only its terms are read if another version of the library wrote it.
std::optional<Directory> read_directory(StoreClient& store, std::string_view world_name, TimePoint deadline);

enum class Pulse {
  running,       ///< A member answers.
  silent,        ///< None does, but some may be stopped or cut off.
  ended,         ///< None listens any more.
  out_of_reach,  ///< The members take no calls from where the caller is.
};

/// Calls the members, from the Identity::network `network`, for a few seconds at most.
Pulse probe(const Directory& directory, std::string_view network);

}  // namespace collectives::detail
